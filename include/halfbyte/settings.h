#pragma once

// Every setting of the engine, with its default. docs/settings.md describes them under the same names.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "halfbyte/quantizer.h"

namespace halfbyte {

/// Which activations share an outer scale. kTensor gives up the promise; kNone leaves them in BF16.
enum class ActivationScope : std::uint8_t { kToken, kTensor, kNone };

/// The shape of NVFP4's blocks in a weight. Square ones serve both forward and a quantized backward.
enum class WeightBlocks : std::uint8_t { k1x16, k16x16 };

/// The operands of the backward products: those that forward really used, the unquantized ones, or all of
/// them, gradients too, quantized along each product's sum.
enum class BackwardMode : std::uint8_t { kDequantized, kHighPrecision, kQuantized };

/// A trainer whose format is not the sampler's gives up the promise.
enum class TrainerFormat : std::uint8_t { kSame, kBf16, kMxfp8, kNvfp4 };

/// How keys and values are rounded, in the sampler's cache and in the trainer alike.
enum class KvFormat : std::uint8_t { kBf16, kInt8 };

/// What is quantized, and how. The defaults are the `nvfp4` preset.
struct Recipe {
  /// "nvfp4", "nvfp4-a16", "nvfp4-baseline", "mxfp8", "bf16", "fp32", or "auto", which is chosen by measuring
  /// the model as it loads.
  static Recipe named(std::string_view preset);

  std::string preset = "nvfp4";  ///< Where the other fields started from.
  Format format = Format::kNvfp4;
  bool quantize_experts = true;  ///< Routed experts, and dense MLPs.
  bool quantize_shared_experts = false;
  bool quantize_attention = false;  ///< The four projections.
  ActivationScope activation_scope = ActivationScope::kToken;
  WeightBlocks weight_blocks = WeightBlocks::k1x16;
  FourOverSix four_over_six{};
  BackwardMode backward = BackwardMode::kDequantized;
  bool hadamard = true;  ///< In a quantized NVFP4 backward: rotates the operands of the weights' gradient.
  bool stochastic_rounding = true;                      ///< In the same: of the gradients.
  TrainerFormat trainer_format = TrainerFormat::kSame;  ///< Takes the place of `format` in the trainer.
  int keep_first_layers = 0;                            ///< Layers kept in BF16.
  int keep_last_layers = -1;                            ///< -1: as `keep_last_fraction` says.
  double keep_last_fraction = 0.15;                     ///< Rounded to nearest, halves up.
  std::vector<std::string> keep{};  ///< Shell patterns for the names of modules kept in BF16.
  /// How many tokens the rounding of NVFP4 weights is fitted to. 0 rounds plainly, and -1 takes as many as
  /// the model's shape calls for.
  int calibration_tokens = 0;
  KvFormat kv_format = KvFormat::kBf16;
  /// Shell patterns for linear modules in MXFP8, whatever else a quantized recipe would make of them.
  std::vector<std::string> eight_bit{};
};

struct SamplingSettings {
  int max_tokens = 1024;
  double temperature = 1.0;  ///< 0 is greedy, and reports log-probs at temperature 1.
  double top_p = 1.0;
  int top_k = 0;  ///< 0 for no limit.
  bool ignore_eos = false;
  /// A turn ends with the token that completes one of these. Strings need the Python front's tokenizer.
  std::vector<std::string> stop{};
  std::vector<std::int32_t> stop_token_ids{};
};

enum class Toggle : std::uint8_t { kAuto, kOn, kOff };
enum class OptimizerKind : std::uint8_t { kAdamW, kSgd };
enum class Decay : std::uint8_t { kNone, kLinear, kCosine };

struct OptimizerSettings {
  OptimizerKind kind = OptimizerKind::kAdamW;
  double lr = 1e-6;
  double beta1 = 0.9;
  double beta2 = 0.98;
  double epsilon = 1e-8;
  double weight_decay = 0.0;  ///< Of matrices that are not quantized.
  double clip_norm = 1.0;     ///< 0 for no clipping.
  int warmup_steps = 0;
  Decay decay = Decay::kNone;
  double final_lr_fraction = 0.0;  ///< Where decay ends.

  // Leaner state for the experts. Under kAuto the memory plan takes as few of them as it can.
  Toggle lean_gradients = Toggle::kAuto;      ///< BF16.
  Toggle lean_first_moment = Toggle::kAuto;   ///< MXFP8.
  Toggle lean_masters = Toggle::kAuto;        ///< 24 bits.
  Toggle lean_second_moment = Toggle::kAuto;  ///< Factored.
  Toggle leaner_gradients = Toggle::kAuto;    ///< INT8. It takes the first and the last of those.
};

enum class Surrogate : std::uint8_t { kTokenClip, kSequenceClip, kCispo };
enum class Averaging : std::uint8_t { kResponse, kToken, kLengthLimit };
enum class Importance : std::uint8_t { kNone, kTruncate, kMask, kOdds, kAuto };

/// How rewards become a loss. The defaults are the `grpo` preset.
struct Algorithm {
  /// "grpo", "dapo", "dr-grpo", "gspo" or "cispo".
  static Algorithm named(std::string_view preset);

  std::string preset = "grpo";
  bool divide_by_std = true;
  Surrogate surrogate = Surrogate::kTokenClip;
  Averaging averaging = Averaging::kResponse;
  double clip_low = 0.2;
  double clip_high = 0.28;
  double dual_clip = 0.0;  ///< Caps the ratio under a negative advantage; 0 for no cap.
  double cispo_cap = 5.0;
  /// Corrects for stale tokens; fresh ones weigh exactly 1. kAuto is kOdds under 4-bit activations, where a
  /// ratio of probabilities is mostly rounding noise, and else kTruncate.
  Importance importance = Importance::kAuto;
  double importance_low = 0.5;
  double importance_high = 2.0;
  double kl_beta = 0.0;
  bool log_kl = false;          ///< Measures KL to the starting model even when `kl_beta` is 0.
  bool refill = false;          ///< Replaces groups whose rewards are all equal.
  int max_refills = 20;         ///< In batches' worth of groups, for one step.
  double length_penalty = 0.0;  ///< The share of the length limit over which reward falls by 1.
  bool mask_truncated = false;  ///< Leaves responses that the length limit cut out of the loss.
  int updates_per_batch = 1;
  bool replay_routes = false;   ///< Trains with the experts that the sampler chose.
  bool replay_weights = false;  ///< Trains each token through the weights that drew it.
};

enum class KvOnUpdate : std::uint8_t { kKeep, kRecompute };
enum class AtBound : std::uint8_t { kWait, kDrop };

struct RlSettings {
  int steps = 100;
  int prompts = 32;  ///< Groups in a step.
  int group = 8;     ///< Rollouts of one prompt.
  std::int64_t seed = 0;
  bool shuffle = true;
  int max_staleness = 0;
  int sync_every = 1;
  KvOnUpdate kv_on_update = KvOnUpdate::kKeep;
  AtBound at_bound = AtBound::kWait;
  int probe_every = 4;  ///< Steps between probes of the promise, in asynchronous runs; 0 for none.
};

enum class Device : std::uint8_t { kAuto, kCpu, kCuda };

/// Hopper's kernels and their portable twins widen NVFP4 to BF16. kFp4 is the portable ones with NVFP4
/// products on the FP4 tensor cores of sm_120 and sm_121, which kFp4Emulated imitates slowly on any card.
enum class GpuKernels : std::uint8_t { kAuto, kHopper, kPortable, kFp4, kFp4Emulated };

/// What backward computes again, rather than keep: whole layers, nothing, or the inputs of the MLPs'
/// products.
enum class Recompute : std::uint8_t { kAuto, kLayers, kNothing, kInputs };

/// These trade memory against speed. None of them changes a log-prob on a given device and kernels.
struct EngineSettings {
  Device device = Device::kAuto;
  int threads = 0;  ///< 0 for every core that the process may use.
  int max_sequences = 256;
  int prefill_tokens = 0;      ///< Rows in one sampler step; 0 for the device's default.
  std::int64_t kv_tokens = 0;  ///< 0 for as many as the work needs and memory allows.
  bool prefix_cache = true;
  int micro_batch_tokens = 0;  ///< 0 for the device's default. A longer sequence gets a batch to itself.
  Recompute recompute = Recompute::kAuto;
  Toggle offload = Toggle::kAuto;  ///< Keeps masters and moments in host memory.
  double device_memory_gib = 0;    ///< A cap; 0 for all that is free, as for the next.
  double host_memory_gib = 0;      ///< For what is offloaded.
  int draft_tokens = 6;  ///< The most that speculative decoding guesses for a sequence in a step; 0 for none.
  GpuKernels gpu_kernels = GpuKernels::kAuto;
};

/// Low-rank adapters (Hu et al.), which train while every other weight is frozen.
struct LoraSettings {
  bool is_on() const { return rank > 0 || !adapter.empty(); }

  int rank = 0;      ///< 0 trains every weight, unless there is an `adapter`.
  double alpha = 0;  ///< An adapter's output is multiplied by alpha / rank. 0 is 32 for a new one.
  /// Shell patterns for the modules that get one. Empty for every linear but the routers and the head.
  std::vector<std::string> targets{};
  std::string adapter{};  ///< A folder to start from, which then decides all of the above.
};

struct Settings {
  /// Reads {"section": {"key": value}}: presets first, then the other keys. Refuses an unknown key, a wrong
  /// type or a value out of range.
  static Settings from_json(std::string_view text);
  std::string to_json() const;
  /// Refuses a value that is out of range, or at odds with another.
  void check() const;

  Recipe recipe{};
  SamplingSettings sampling{};
  OptimizerSettings optimizer{};
  Algorithm algorithm{};
  RlSettings rl{};
  EngineSettings engine{};
  LoraSettings lora{};
};

}  // namespace halfbyte
