#pragma once

// Quantized model folders, in the layouts that vLLM and SGLang load.

#include <cstdint>
#include <filesystem>
#include <span>

#include "checkpoint/model_folder.h"

namespace halfbyte {

enum class QuantizedLayout : std::uint8_t { kModelOpt, kCompressedTensors };

struct QuantizedFolder {
  QuantizedLayout layout = QuantizedLayout::kModelOpt;
  /// By ParameterId: the largest input that calibration saw. Without it, ModelOpt's NVFP4 gets input scales
  /// of 1, and that of compressed-tensors is declared weight-only.
  std::span<const float> input_amax{};
  Index shard_bytes = kShardBytes;

  /// Whether the folder tells engines to quantize activations.
  bool declares_activations(const Recipe& recipe) const;
};

/// A folder has one quantized format, the recipe's. `recipe.eight_bit`'s modules go as BF16, which holds
/// their values exactly.
inline bool is_exported_as_codes(const Model& model, ParameterId id) {
  return is_quantized(model.precision.format(id)) &&
         model.precision.format(id) == model.precision.recipe().format;
}

/// Writes published weights as they are: as codes, or as BF16.
void write_quantized_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                            const Weights& weights, const QuantizedFolder& options);

/// Writes the configs, with the list of the linears that stay in BF16.
void write_quantized_description(const std::filesystem::path& folder, const Model& model,
                                 const QuantizedFolder& options);

}  // namespace halfbyte
