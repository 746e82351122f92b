#pragma once

// The one table of settings: their names in files, and the values that each may take.

#include <array>
#include <string_view>

#include "halfbyte/settings.h"

namespace halfbyte {

/// The names of an enumeration's values, in order.
template <typename... Names>
constexpr auto names(Names... all) {
  return std::array<std::string_view, sizeof...(all)>{all...};
}

constexpr auto names_of(Format /*tag*/) { return names("fp32", "bf16", "mxfp8", "nvfp4"); }
constexpr auto names_of(Scope /*tag*/) { return names("tensor", "row", "tile16"); }
constexpr auto names_of(ErrorMetric /*tag*/) { return names("mse", "mae"); }
constexpr auto names_of(ErrorPath /*tag*/) { return names("strict", "fp16"); }
constexpr auto names_of(ActivationScope /*tag*/) { return names("token", "tensor", "none"); }
constexpr auto names_of(BackwardMode /*tag*/) { return names("dequantized", "high-precision", "quantized"); }
constexpr auto names_of(WeightBlocks /*tag*/) { return names("1x16", "16x16"); }
constexpr auto names_of(TrainerFormat /*tag*/) { return names("same", "bf16", "mxfp8", "nvfp4"); }
constexpr auto names_of(KvFormat /*tag*/) { return names("bf16", "int8"); }
constexpr auto names_of(OptimizerKind /*tag*/) { return names("adamw", "sgd"); }
constexpr auto names_of(Decay /*tag*/) { return names("none", "linear", "cosine"); }
constexpr auto names_of(Surrogate /*tag*/) { return names("token-clip", "sequence-clip", "cispo"); }
constexpr auto names_of(Averaging /*tag*/) { return names("response", "token", "length-limit"); }
constexpr auto names_of(Importance /*tag*/) { return names("none", "truncate", "mask", "odds", "auto"); }
constexpr auto names_of(KvOnUpdate /*tag*/) { return names("keep", "recompute"); }
constexpr auto names_of(AtBound /*tag*/) { return names("wait", "drop"); }
constexpr auto names_of(Device /*tag*/) { return names("auto", "cpu", "cuda"); }
constexpr auto names_of(GpuKernels /*tag*/) {
  return names("auto", "hopper", "portable", "fp4", "fp4-emulated");
}
constexpr auto names_of(Recompute /*tag*/) { return names("auto", "on", "off", "inputs"); }
constexpr auto names_of(Toggle /*tag*/) { return names("auto", "on", "off"); }

template <typename Enum>
constexpr std::string_view name_of(Enum value) {
  return names_of(value)[static_cast<std::size_t>(value)];
}

/// Both ends are allowed.
struct Range {
  double low = 0;
  double high = 0;
};

inline constexpr Range kShare{0, 1};
inline constexpr Range kMagnitude{0, 1e9};
inline constexpr Range kCount{0, 1 << 30};
inline constexpr Range kPositiveCount{1, 1 << 30};

// Each function calls `field(key, value)`, or `field(key, value, range)` for a number.

void for_each_recipe_field(auto& recipe, auto&& field) {
  field("recipe.preset", recipe.preset);
  field("recipe.format", recipe.format);
  field("recipe.quantize_experts", recipe.quantize_experts);
  field("recipe.quantize_shared_experts", recipe.quantize_shared_experts);
  field("recipe.quantize_attention", recipe.quantize_attention);
  field("recipe.activation_scope", recipe.activation_scope);
  field("recipe.weight_blocks", recipe.weight_blocks);
  field("recipe.four_over_six", recipe.four_over_six.enabled);
  field("recipe.bound", recipe.four_over_six.bound, Range{256, 448});
  field("recipe.error", recipe.four_over_six.error);
  field("recipe.error_path", recipe.four_over_six.error_path);
  field("recipe.backward", recipe.backward);
  field("recipe.hadamard", recipe.hadamard);
  field("recipe.stochastic_rounding", recipe.stochastic_rounding);
  field("recipe.trainer_format", recipe.trainer_format);
  field("recipe.keep_first_layers", recipe.keep_first_layers, kCount);
  field("recipe.keep_last_layers", recipe.keep_last_layers, Range{-1, kCount.high});
  field("recipe.keep_last_fraction", recipe.keep_last_fraction, kShare);
  field("recipe.keep", recipe.keep);
  field("recipe.eight_bit", recipe.eight_bit);
  field("recipe.kv_format", recipe.kv_format);
  field("recipe.calibration_tokens", recipe.calibration_tokens, Range{-1, 1 << 24});
}

void for_each_sampling_field(auto& sampling, auto&& field) {
  field("sampling.max_tokens", sampling.max_tokens, kPositiveCount);
  field("sampling.temperature", sampling.temperature, Range{0, 1e6});
  field("sampling.top_p", sampling.top_p, kShare);
  field("sampling.top_k", sampling.top_k, kCount);
  field("sampling.ignore_eos", sampling.ignore_eos);
  field("sampling.stop", sampling.stop);
  field("sampling.stop_token_ids", sampling.stop_token_ids);
}

void for_each_optimizer_field(auto& optimizer, auto&& field) {
  field("optimizer.kind", optimizer.kind);
  field("optimizer.lr", optimizer.lr, Range{0, 1e3});
  field("optimizer.beta1", optimizer.beta1, Range{0, 0.999999});
  field("optimizer.beta2", optimizer.beta2, Range{0, 0.999999});
  field("optimizer.epsilon", optimizer.epsilon, Range{1e-30, 1});
  field("optimizer.weight_decay", optimizer.weight_decay, Range{0, 1e3});
  field("optimizer.clip_norm", optimizer.clip_norm, kMagnitude);
  field("optimizer.warmup_steps", optimizer.warmup_steps, kCount);
  field("optimizer.decay", optimizer.decay);
  field("optimizer.final_lr_fraction", optimizer.final_lr_fraction, kShare);
  field("optimizer.lean_gradients", optimizer.lean_gradients);
  field("optimizer.lean_first_moment", optimizer.lean_first_moment);
  field("optimizer.lean_masters", optimizer.lean_masters);
  field("optimizer.lean_second_moment", optimizer.lean_second_moment);
  field("optimizer.leaner_gradients", optimizer.leaner_gradients);
}

void for_each_algorithm_field(auto& algorithm, auto&& field) {
  field("algorithm.preset", algorithm.preset);
  field("algorithm.divide_by_std", algorithm.divide_by_std);
  field("algorithm.surrogate", algorithm.surrogate);
  field("algorithm.averaging", algorithm.averaging);
  field("algorithm.clip_low", algorithm.clip_low, kShare);
  field("algorithm.clip_high", algorithm.clip_high, kMagnitude);
  field("algorithm.dual_clip", algorithm.dual_clip, kMagnitude);
  field("algorithm.cispo_cap", algorithm.cispo_cap, Range{1, kMagnitude.high});
  field("algorithm.importance", algorithm.importance);
  field("algorithm.importance_low", algorithm.importance_low, kShare);
  field("algorithm.importance_high", algorithm.importance_high, Range{1, kMagnitude.high});
  field("algorithm.kl_beta", algorithm.kl_beta, kMagnitude);
  field("algorithm.log_kl", algorithm.log_kl);
  field("algorithm.refill", algorithm.refill);
  field("algorithm.max_refills", algorithm.max_refills, Range{1, 1e4});
  field("algorithm.length_penalty", algorithm.length_penalty, kShare);
  field("algorithm.mask_truncated", algorithm.mask_truncated);
  field("algorithm.updates_per_batch", algorithm.updates_per_batch, kPositiveCount);
  field("algorithm.replay_routes", algorithm.replay_routes);
  field("algorithm.replay_weights", algorithm.replay_weights);
}

void for_each_rl_field(auto& rl, auto&& field) {
  field("rl.steps", rl.steps, kPositiveCount);
  field("rl.prompts", rl.prompts, Range{1, 1 << 16});
  field("rl.group", rl.group, Range{1, 1 << 12});
  field("rl.seed", rl.seed, Range{-0x1p63, 0x1p63});
  field("rl.shuffle", rl.shuffle);
  field("rl.max_staleness", rl.max_staleness, Range{0, 1 << 12});
  field("rl.sync_every", rl.sync_every, kPositiveCount);
  field("rl.kv_on_update", rl.kv_on_update);
  field("rl.at_bound", rl.at_bound);
  field("rl.probe_every", rl.probe_every, kCount);
}

void for_each_engine_field(auto& engine, auto&& field) {
  field("engine.device", engine.device);
  field("engine.gpu_kernels", engine.gpu_kernels);
  field("engine.threads", engine.threads, Range{0, 1024});
  field("engine.max_sequences", engine.max_sequences, Range{1, 1 << 14});
  field("engine.prefill_tokens", engine.prefill_tokens, Range{0, 1 << 18});
  field("engine.kv_tokens", engine.kv_tokens, kCount);
  field("engine.prefix_cache", engine.prefix_cache);
  field("engine.draft_tokens", engine.draft_tokens, Range{0, 15});
  field("engine.micro_batch_tokens", engine.micro_batch_tokens, Range{0, 1 << 20});
  field("engine.recompute", engine.recompute);
  field("engine.offload", engine.offload);
  field("engine.device_memory_gib", engine.device_memory_gib, Range{0, 1e6});
  field("engine.host_memory_gib", engine.host_memory_gib, Range{0, 1e6});
}

void for_each_lora_field(auto& lora, auto&& field) {
  field("lora.rank", lora.rank, Range{0, 1024});
  field("lora.alpha", lora.alpha, Range{0, 1e6});
  field("lora.targets", lora.targets);
  field("lora.adapter", lora.adapter);
}

void for_each_field(auto& settings, auto&& field) {
  for_each_recipe_field(settings.recipe, field);
  for_each_sampling_field(settings.sampling, field);
  for_each_optimizer_field(settings.optimizer, field);
  for_each_algorithm_field(settings.algorithm, field);
  for_each_rl_field(settings.rl, field);
  for_each_engine_field(settings.engine, field);
  for_each_lora_field(settings.lora, field);
}

}  // namespace halfbyte
