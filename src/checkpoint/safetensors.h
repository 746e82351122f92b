#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/file.h"
#include "core/numeric.h"

namespace halfbyte {

/// A large tensor goes between a device and its file in pieces of about this size.
inline constexpr Index kPieceBytes = Index{1} << 24;

struct TensorInfo {
  std::string name;
  std::string dtype;  ///< As the format spells it: "F32", "BF16", "U8", ...
  std::vector<Index> shape;
  bool is_transposed = false;  ///< For a `ShardWriter`: each matrix in it is given column by column.

  Index elements() const;
  Index bytes() const;
};

std::string show_shape(const std::vector<Index>& shape);

/// `from` is [rows, cols], of elements of any size, and `to` is [cols, rows].
void transpose_values(std::span<const std::byte> from, Index rows, Index cols, std::span<std::byte> to);

struct StoredTensor : TensorInfo {
  const InputFile* file = nullptr;
  Index offset = 0;  ///< Of its first byte, in the file.

  /// `count` values from the `first` on, taking the tensor's bytes for values of type T.
  template <typename T>
  std::vector<T> read(Index first, Index count) const {
    std::vector<T> values(count);
    read_bytes(first * Index{sizeof(T)}, std::as_writable_bytes(std::span(values)));
    return values;
  }
  void read_bytes(Index first, std::span<std::byte> out) const;
  /// Shows `visit` all the bytes in order, a piece at a time, each after the place of its first byte.
  void read_pieces(const std::function<void(Index, std::span<const std::byte>)>& visit) const;
  /// Widens the elements from `first` on. Refuses types other than F64, F32, F16 and BF16.
  void read_floats(Index first, std::span<float> out) const;
};

/// A safetensors file whose header has been checked against its size.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  const std::map<std::string, StoredTensor>& tensors() const { return tensors_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  const StoredTensor& at(const std::string& name) const;

 private:
  InputFile file_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, std::string> metadata_;
};

/// Streams a safetensors file: `append` takes the tensors' bytes in the order given, in pieces of any size.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::span<const TensorInfo> tensors);

  void append(std::span<const std::byte> bytes);
  void commit();

 private:
  AtomicFile file_;
  Index remaining_ = 0;
};

}  // namespace halfbyte
