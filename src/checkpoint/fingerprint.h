#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "checkpoint/safetensors.h"

namespace halfbyte {

/// Tells one set of tensors from another, however they are sharded. It reads all of a small model, and of a
/// large one the start of each tensor.
std::string fingerprint_of(std::span<const SafetensorsFile* const> files);

inline std::string fingerprint_of(const SafetensorsFile& file) {
  const SafetensorsFile* const only = &file;
  return fingerprint_of(std::span(&only, 1));
}

/// Of the weights in a Hugging Face folder or a checkpoint. Empty if they are not there.
std::string fingerprint_of_weights(const std::filesystem::path& folder);

}  // namespace halfbyte
