#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace halfbyte {

/// Named buffers in one allocation. Its owner describes them in a `Layout` function, which runs twice: to
/// measure, then to hand out addresses. `measure` runs the same function with no device, so a memory plan
/// cannot drift from what is allocated.
class Arena {
 public:
  using Layout = std::function<void(Arena&)>;

  struct Buffer {
    std::string name;
    Tensor tensor;
  };

  static Index measure(const Layout& layout);

  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { clear(); }

  /// Frees what it held, then allocates `layout`. `purpose` and `mend` go into the error if it cannot fit.
  void build(Backend& backend, const Layout& layout, const std::string& purpose, const std::string& mend);
  /// As `build`, for two arenas that one function lays out. The second is in host memory.
  static void build_pair(Backend& backend, Arena& device, Arena& host,
                         const std::function<void(Arena&, Arena&)>& layout, const std::string& purpose,
                         const std::string& mend);
  /// As `build`, in memory that something else owns and that is large enough.
  void place(std::span<std::byte> memory, const Layout& layout);
  void clear();

  Tensor take(std::string name, DType dtype, Index rows, Index cols);
  /// As `take`, with each row starting on a 16-byte boundary.
  Tensor take_rows(std::string name, DType dtype, Index rows, Index cols);
  Matrix take_matrix(const std::string& name, Format format, Index experts, Index rows, Index cols);

  template <typename T>
  T* take_array(std::string name, Index count) {
    return static_cast<T*>(take(std::move(name), DType::kU8, count, sizeof(T)).data);
  }

  /// Lays out phases that are never live together over the same bytes.
  void overlay(std::initializer_list<std::function<void()>> phases);

  void* data() const { return base_; }
  Index bytes() const { return used_; }
  const std::vector<Buffer>& buffers() const { return buffers_; }

 private:
  Backend* backend_ = nullptr;  ///< Null unless the memory is its own.
  std::byte* base_ = nullptr;
  Index used_ = 0;
  std::vector<Buffer> buffers_;
};

/// Such as "1.5 GiB".
std::string show_bytes(Index bytes);

}  // namespace halfbyte
