#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/carried_tensors.h"

namespace halfbyte {

/// Streams a model's tensors into model.safetensors or, past `shard_bytes`, into shards and their index.
class ShardWriter {
 public:
  /// Any `carried` tensors follow the others by themselves.
  ShardWriter(std::filesystem::path folder, std::span<const TensorInfo> tensors, Index shard_bytes,
              const CarriedTensors* carried = nullptr);

  /// Takes the tensors' bytes in the order given, in pieces of any size.
  void append(std::span<const std::byte> bytes);
  /// The same for a dense tensor in the back end's memory. With `narrow`, it is F32 and is rounded to BF16.
  void append(Backend& backend, const Tensor& tensor, bool narrow = false);
  /// Also removes the weights of any earlier save, which readers would take for these.
  void commit();

 private:
  struct Shard {
    std::string name;
    std::vector<TensorInfo> tensors;
    Index bytes = 0;
  };

  void write(std::span<const std::byte> bytes);
  void write_index() const;

  std::filesystem::path folder_;
  const CarriedTensors* carried_;
  std::vector<TensorInfo> tensors_;
  std::size_t tensor_ = 0;         ///< The one being given.
  Index given_ = 0;                ///< Of its bytes.
  std::vector<std::byte> matrix_;  ///< The latest of those, until they can be transposed.
  std::vector<Shard> shards_;
  std::size_t current_ = 0;
  Index written_ = 0;  ///< To the current shard.
  std::optional<SafetensorsWriter> file_;
};

}  // namespace halfbyte
