#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numeric.h"

namespace halfbyte {

enum class DType : std::uint8_t { kF32, kBf16, kI32, kU8, kF64 };

HB_INLINE constexpr Index size_of(DType dtype) {
  return dtype == DType::kU8 ? 1 : dtype == DType::kBf16 ? 2 : dtype == DType::kF64 ? 8 : 4;
}

/// A view of a row-major matrix in a back end's memory; a vector is one row or one column.
/// The default value stands for an optional operand that is absent.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kF32;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;  ///< Elements from one row to the next.

  HB_INLINE explicit operator bool() const { return data != nullptr; }
  HB_INLINE Index size() const { return rows * cols; }
  HB_INLINE Index bytes() const { return rows * stride * size_of(dtype); }

  template <typename T>
  HB_INLINE T* row(Index index = 0) const {
    return static_cast<T*>(data) + index * stride;
  }

  /// Rows [first, first + count). An absent tensor stays absent.
  HB_INLINE Tensor slice(Index first, Index count) const {
    if (data == nullptr) return {};
    return {static_cast<std::byte*>(data) + first * stride * size_of(dtype), dtype, count, cols, stride};
  }

  HB_INLINE Tensor top(Index count) const { return slice(0, count); }
};

/// Columns [first, first + count) of a tensor.
HB_INLINE Tensor columns(const Tensor& tensor, Index first, Index count) {
  return {static_cast<std::byte*>(tensor.data) + first * size_of(tensor.dtype), tensor.dtype, tensor.rows,
          count, tensor.stride};
}

/// A view whose rows follow one another with no gap.
HB_INLINE Tensor dense(void* data, DType dtype, Index rows, Index cols) {
  return {data, dtype, rows, cols, cols};
}

}  // namespace halfbyte
