#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "checkpoint/stored_matrix.h"
#include "model/spec.h"

namespace halfbyte {

/// Where a checkpoint, which has no model files, keeps them.
inline constexpr const char* kCarriedFile = "halfbyte.carried";

/// Tensors that go from a model's folder to those saved from it: a vision tower, or layers for multi-token
/// prediction. Quantized ones become BF16, since the saved config no longer describes them, and the rest go
/// byte for byte. It holds their files open, so the folder may since have been removed.
class CarriedTensors {
 public:
  static bool is_one(const std::string& tensor, const TensorNames& names);
  /// Null if it has none, or if its shards have not all been downloaded.
  static std::shared_ptr<const CarriedTensors> in_folder(const std::filesystem::path& folder,
                                                         const TensorNames& names);

  /// As they are saved.
  const std::vector<TensorInfo>& tensors() const { return tensors_; }
  /// Gives `sink` their bytes, in that order.
  void read(const std::function<void(std::span<const std::byte>)>& sink) const;
  void save(const std::filesystem::path& checkpoint) const;

 private:
  void list(const std::filesystem::path& folder);

  std::vector<std::unique_ptr<SafetensorsFile>> files_;
  std::map<std::string, const StoredTensor*> stored_;
  std::map<std::string, StoredMatrix> quantized_;  ///< By the name that each is saved under.
  std::vector<TensorInfo> tensors_;
};

}  // namespace halfbyte
