#pragma once

// What a quantized checkpoint says of itself, in config.json or in ModelOpt's hf_quant_config.json.

#include <filesystem>
#include <optional>

#include "checkpoint/stored_matrix.h"
#include "halfbyte/settings.h"

namespace halfbyte {

inline constexpr const char* kModelOptConfigFile = "hf_quant_config.json";

struct QuantizationConfig {
  /// Nothing for a plain checkpoint. Refuses a method whose tensors would be misread.
  static std::optional<QuantizationConfig> read(const std::filesystem::path& folder);

  bool is_mxfp8 = false;
  bool is_mxfp4 = false;  ///< As `TransposedExperts`, which run as NVFP4.
  bool is_weight_only = false;
  Fp8Block fp8_block = {128, 128};
};

/// For an NVFP4, MXFP4 or MXFP8 checkpoint, the recipe that quantizes just what it holds quantized. That is
/// told by the names of its tensors, since every engine reads an ignore list in a way of its own.
std::optional<Recipe> stored_recipe(const std::filesystem::path& folder);

/// The recipe that a folder records, or else that of its quantized tensors.
std::optional<Recipe> default_recipe(const std::filesystem::path& folder);

}  // namespace halfbyte
