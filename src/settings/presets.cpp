#include "settings/choice.h"

namespace halfbyte {

Recipe Recipe::named(std::string_view preset) {
  choose("recipe", preset, names("nvfp4", "nvfp4-baseline", "mxfp8", "bf16", "fp32", "nvfp4-a16", "auto"));
  Recipe recipe;
  recipe.preset = preset;
  if (preset == "nvfp4-baseline") {
    recipe.four_over_six.enabled = false;
    recipe.backward = BackwardMode::kHighPrecision;
    recipe.quantize_shared_experts = true;
    recipe.keep_last_fraction = 0;
  } else if (preset == "nvfp4-a16") {
    recipe.activation_scope = ActivationScope::kNone;
  } else if (preset == "auto") {
    recipe.calibration_tokens = -1;  // The largest of its choices, which is what a memory plan should see.
  } else {
    recipe.format = choose<Format>("recipe", preset);
  }
  return recipe;
}

Algorithm Algorithm::named(std::string_view preset) {
  choose("algorithm.preset", preset, names("grpo", "dapo", "dr-grpo", "gspo", "cispo"));
  Algorithm algorithm;
  algorithm.preset = preset;
  if (preset == "dapo") {
    algorithm.averaging = Averaging::kToken;
    algorithm.dual_clip = 10;
    algorithm.refill = true;
    algorithm.length_penalty = 0.2;
  } else if (preset == "dr-grpo") {
    algorithm.divide_by_std = false;
    algorithm.averaging = Averaging::kLengthLimit;
  } else if (preset == "gspo") {
    algorithm.surrogate = Surrogate::kSequenceClip;
    algorithm.clip_low = 3e-4;
    algorithm.clip_high = 4e-4;
  } else if (preset == "cispo") {
    algorithm.surrogate = Surrogate::kCispo;
    algorithm.averaging = Averaging::kToken;
  }
  return algorithm;
}

}  // namespace halfbyte
