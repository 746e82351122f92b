#pragma once

// Writes a policy for other engines, and measures how far their ways of running it stray from it.

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/quantized_folder.h"
#include "engine/engine.h"

namespace halfbyte {

struct ExportOptions {
  std::filesystem::path out;
  std::optional<QuantizedLayout> layout{};  ///< Without one, the master weights.
  Index shard_bytes = kShardBytes;
  /// Each is sampled twice: once to calibrate on, and once to measure on. With none, neither is done.
  std::vector<Tokens> prompts{};
  int vocabulary = 0;  ///< With `end_tokens`, as in `Sampler::set_vocabulary`; 0 for the model's own.
  Tokens end_tokens{};
  bool as_adapter = false;  ///< PEFT's files. Otherwise an adapter is merged into its base.
  Token first_token = 0;    ///< With no prompts, an adapter is measured on what it writes from here on.
};

/// KL(trained policy || a way of serving it), in nats a token, estimated on the policy's own samples.
struct Drift {
  std::string serving;  ///< "merged", "per-token", "static", "weight-only" or "bf16".
  double kl = 0;
  double standard_error = 0;  ///< Over completions; NaN for a single one.
};

struct ExportReport {
  bool declares_activations = false;  ///< Whether the folder tells engines to quantize activations.
  Index measured_tokens = 0;
  std::vector<Drift> drifts;
  std::vector<std::string> warnings;
};

/// Holds one set of weights at a time: first the recipe's, then BF16 ones to compare with.
ExportReport export_model(const Origin& origin, const Settings& settings, const ExportOptions& options);

}  // namespace halfbyte
