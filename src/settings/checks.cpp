#include "settings/checks.h"

#include <algorithm>
#include <iomanip>

#include "core/check.h"
#include "formats/format.h"
#include "settings/choice.h"

namespace halfbyte {
namespace {

constexpr double kLeastTemperature = 1e-6;

struct RangeCheck {
  void operator()(std::string_view /*key*/, const auto& /*value*/) const {}
  void operator()(std::string_view key, auto value, Range range) const {
    check_range(key, static_cast<double>(value), range);
  }
};

void check_weight_replay(const Settings& settings) {
  const Algorithm& algorithm = settings.algorithm;
  const Recipe& recipe = settings.recipe;
  require(algorithm.updates_per_batch == 1,
          "under algorithm.replay_weights a batch's later updates would not see "
          "its first; set algorithm.updates_per_batch to 1");
  require(
      !algorithm.replay_routes,
      "algorithm.replay_weights already gives each token its own routes; turn algorithm.replay_routes off");
  require(matches_sampler(recipe),
          "algorithm.replay_weights needs a trainer that computes what the sampler does; "
          "unset recipe.trainer_format, and scale activations by token");
  require(!is_quantized(recipe.format) || recipe.backward == BackwardMode::kDequantized,
          "algorithm.replay_weights keeps only the weights that sampled; set recipe.backward to dequantized");
}

}  // namespace

void check_range(std::string_view key, double value, Range range) {
  require(value >= range.low && value <= range.high, std::setprecision(12), key, " is ", value,
          "; it must be from ", range.low, " to ", range.high);
}

void check(const FourOverSix& options) {
  require(options.bound == 256 || options.bound == 448, "the 4/6 bound is ", options.bound,
          "; it must be 256 or 448");
}

void check(const SamplingSettings& sampling) {
  for_each_sampling_field(sampling, RangeCheck{});
  require(std::ranges::none_of(sampling.stop, [](const std::string& stop) { return stop.empty(); }),
          "sampling.stop holds an empty string; remove it");
  require(sampling.top_p > 0, "sampling.top_p is 0, which leaves no token; use 1 for no limit");
  require(sampling.temperature == 0 || sampling.temperature >= kLeastTemperature, "sampling.temperature is ",
          sampling.temperature, "; use 0 for greedy sampling, or at least ", kLeastTemperature);
}

void Settings::check() const {
  for_each_field(*this, RangeCheck{});
  halfbyte::check(recipe.four_over_six);
  halfbyte::check(sampling);
  require(recipe.format != Format::kFp32 || engine.device != Device::kCuda,
          "the fp32 recipe runs on the CPU only; use --device cpu, or the bf16 recipe");
  require(recipe.format != Format::kFp32 || optimizer.lean_gradients != Toggle::kOn,
          "the fp32 recipe keeps its gradients in FP32; turn optimizer.lean_gradients off, or use the bf16 "
          "recipe");
  require(recipe.format != Format::kFp32 || recipe.trainer_format == TrainerFormat::kSame,
          "the fp32 recipe has no other format for its trainer; unset recipe.trainer_format, or use the bf16 "
          "recipe");
  require(recipe.calibration_tokens == 0 || !is_quantized(recipe.format) ||
              (recipe.format == Format::kNvfp4 && recipe.weight_blocks == WeightBlocks::k1x16),
          "calibration fits NVFP4 weights in blocks of 1x16 only; set recipe.calibration_tokens to 0");
  require(recipe.preset != "auto" || recipe.format == Format::kNvfp4,
          "the recipe auto chooses among NVFP4 recipes; unset recipe.format, or name another recipe");
  require(optimizer.leaner_gradients != Toggle::kOn ||
              (optimizer.kind == OptimizerKind::kAdamW && recipe.format != Format::kFp32 &&
               optimizer.lean_gradients != Toggle::kOff && optimizer.lean_second_moment != Toggle::kOff),
          "optimizer.leaner_gradients needs AdamW, optimizer.lean_gradients and "
          "optimizer.lean_second_moment, and a recipe other than fp32");
  require(rl.sync_every <= rl.max_staleness + 1, "rl.sync_every is ", rl.sync_every,
          ", so tokens would be up to ", rl.sync_every - 1,
          " versions old; raise rl.max_staleness to at least that");
  require(algorithm.updates_per_batch <= rl.prompts, "algorithm.updates_per_batch is ",
          algorithm.updates_per_batch, ", but each update needs one of the ", rl.prompts,
          " groups in rl.prompts");
  require(algorithm.dual_clip == 0 || algorithm.dual_clip > 1, "algorithm.dual_clip is ", algorithm.dual_clip,
          "; use 0 for no cap, or a ratio above 1");
  require(algorithm.importance != Importance::kOdds || algorithm.surrogate != Surrogate::kSequenceClip,
          "algorithm.importance = \"odds\" is for losses of single tokens; use \"truncate\", or another "
          "surrogate");
  if (algorithm.replay_weights) check_weight_replay(*this);
  require(!algorithm.refill || rl.group > 1,
          "algorithm.refill would replace every group of one; raise rl.group");
}

Recipe trainer_recipe(Recipe recipe) {
  if (recipe.trainer_format != TrainerFormat::kSame)
    recipe.format = choose<Format>("recipe", name_of(recipe.trainer_format));
  return recipe;
}

bool matches_sampler(const Recipe& recipe) {
  const bool depends_on_batch =
      recipe.format == Format::kNvfp4 && recipe.activation_scope == ActivationScope::kTensor;
  return trainer_recipe(recipe).format == recipe.format && !depends_on_batch;
}

Importance importance_of(const Settings& settings) {
  const Algorithm& algorithm = settings.algorithm;
  if (algorithm.importance != Importance::kAuto) return algorithm.importance;
  const Recipe& recipe = settings.recipe;
  const bool is_noisy = recipe.format == Format::kNvfp4 &&
                        recipe.activation_scope == ActivationScope::kToken && matches_sampler(recipe);
  return is_noisy && algorithm.surrogate != Surrogate::kSequenceClip ? Importance::kOdds
                                                                     : Importance::kTruncate;
}

int replayed_versions(const Settings& settings) {
  return settings.algorithm.replay_weights ? settings.rl.max_staleness : 0;
}

KvOnUpdate kv_on_update_of(const Settings& settings) {
  return settings.algorithm.replay_weights ? KvOnUpdate::kRecompute : settings.rl.kv_on_update;
}

std::vector<std::string> training_warnings(const Settings& settings) {
  std::vector<std::string> warnings;
  if (settings.sampling.top_p < 1 || settings.sampling.top_k > 0) {
    warnings.emplace_back(
        "top-p and top-k restrict the draw but not the log-probs, which biases the gradient");
  }
  if (settings.sampling.temperature == 0) {
    warnings.emplace_back(
        "at temperature 0 a group's rollouts are all alike, so there is nothing to learn from");
  }
  if (settings.rl.group == 1) {
    warnings.emplace_back("a group of one has no advantage, so there is nothing to learn from");
  }
  const Recipe& recipe = settings.recipe;
  const Format trainer = trainer_recipe(recipe).format;
  if (trainer != recipe.format) {
    warnings.push_back(concat("recipe.trainer_format trains in ", name_of(trainer), " what was sampled in ",
                              name_of(recipe.format),
                              ", so the sampler's and the trainer's log-probs will differ"));
  }
  if (recipe.format == Format::kNvfp4 && recipe.activation_scope == ActivationScope::kTensor) {
    warnings.emplace_back(
        "recipe.activation_scope = \"tensor\" lets batch mates change a token, so the sampler's and the "
        "trainer's log-probs will differ");
  }
  return warnings;
}

}  // namespace halfbyte
