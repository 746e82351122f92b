#pragma once

// halfbyte.rounding, in which a calibrated model's folder keeps its `Rounding`s. It is a safetensors file
// under another suffix, since some engines load every *.safetensors as weights. halfbyte.json carries its
// version.

#include "checkpoint/fingerprint.h"
#include "model/rounding.h"

namespace halfbyte {

inline constexpr const char* kRoundingFile = "halfbyte.rounding";

/// The tensors of one parameter, in the order of a `Rounding`'s.
std::vector<TensorInfo> rounding_tensors(const Parameter& parameter);

class RoundingFile final : public RoundingSource {
 public:
  explicit RoundingFile(const std::filesystem::path& path) : file_(path) {}

  /// Null if the folder has none.
  static std::shared_ptr<const RoundingFile> in_folder(const std::filesystem::path& folder);

  bool has(const Parameter& parameter) const override;
  void read(Backend& backend, const Parameter& parameter, Index first, const Rounding& out) const override;
  void save(const std::filesystem::path& folder) const override;
  std::string fingerprint() const { return fingerprint_of(file_); }

 private:
  SafetensorsFile file_;
};

/// A model's own, or null. A damaged one is refused only when it is used, which most recipes never do.
std::shared_ptr<const RoundingSource> rounding_of_model(const std::filesystem::path& folder);

}  // namespace halfbyte
