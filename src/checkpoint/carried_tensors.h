#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "checkpoint/safetensors.h"
#include "model/spec.h"

namespace halfbyte {

/// Where a checkpoint, which has no model files, keeps them.
inline constexpr const char* kCarriedFile = "halfbyte.carried";

/// Tensors that go from a model's folder to those saved from it, byte for byte: a vision tower, or layers for
/// multi-token prediction. It holds their files open, so the folder may since have been removed.
class CarriedTensors {
 public:
  static bool is_one(const std::string& tensor, const TensorNames& names);
  /// Null if it has none. A shard that has not been downloaded is passed over.
  static std::shared_ptr<const CarriedTensors> in_folder(const std::filesystem::path& folder,
                                                         const TensorNames& names);

  const std::vector<const StoredTensor*>& tensors() const { return tensors_; }
  void save(const std::filesystem::path& checkpoint) const;

 private:
  std::vector<std::unique_ptr<SafetensorsFile>> files_;
  std::vector<const StoredTensor*> tensors_;
};

}  // namespace halfbyte
