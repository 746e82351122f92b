#pragma once

// Kernels compute on FP32 row buffers, which stay in the first-level cache. These move rows in and out.

#include "backend/cpu/kernels/vector.h"
#include "backend/cpu/workers.h"

namespace halfbyte::cpu::HB_FAMILY {

/// indices[i] of an optional I32 column; without it, i.
HB_INLINE Index index_at(const Tensor& indices, Index i) {
  return indices ? *indices.row<std::int32_t>(i) : i;
}

/// A row buffer for `count` values.
HB_INLINE float* take_row(Scratch& scratch, Index count) { return scratch.take<float>(padded(count)); }

HB_INLINE void clear(float* values, Index count) { __builtin_memset(values, 0, count * sizeof(float)); }

/// Widens a row of an F32 or BF16 tensor, and pads it with zeros. Each 16 values go `panel_stride` further
/// on.
void read_row(const Tensor& tensor, Index row, float* to, Index panel_stride = kPanel);

/// Rounds a padded row to the tensor's type.
void write_row(const Tensor& tensor, Index row, const float* from);

/// Reads a norm's weights, and adds `offset` to each.
HB_INLINE void read_norm(const Tensor& weight, float offset, float* to) {
  read_row(weight, 0, to);
  for (Index i = 0; offset != 0 && i < weight.cols; ++i) to[i] += offset;
}

/// The same as `read_row` and `write_row`, for every row of a tensor, with the buffer's rows `stride` apart.
void read_rows(const Tensor& tensor, float* to, Index stride, Index panel_stride = kPanel);
void write_rows(const Tensor& tensor, const float* from, Index stride);

/// Rounds a padded row to the precision of `dtype`, in place.
void round_row(DType dtype, float* values, Index count);

/// to += from * weight, over padded rows.
HB_INLINE void add_scaled(float* to, const float* from, float weight, Index count) {
  for (Index i = 0; i < padded(count); i += kLanes)
    store(to + i, fma(load(from + i), splat(weight), load(to + i)));
}

/// to = from * factor, over padded rows.
HB_INLINE void scale_row(float* to, const float* from, float factor, Index count) {
  for (Index i = 0; i < padded(count); i += kLanes) store(to + i, load(from + i) * factor);
}

/// 1 / sqrt(mean(x^2) + epsilon), of a padded row.
HB_INLINE float inverse_rms(const float* x, Index count, float epsilon) {
  return 1.0F / __builtin_sqrtf(dot(x, x, count) / static_cast<float>(count) + epsilon);
}

/// x = x * inverse_rms(x) * weight.
void normalize(float* x, const float* weight, Index count, float epsilon);

/// Turns `d`, the gradient of `normalize`'s result, into that of its input `x`. Adds to `d_weight`.
void normalize_backward(const float* x, const float* weight, Index count, float epsilon, float* d,
                        float* d_weight);

/// to[col][row] = from[row][col]. Both sizes are multiples of 16.
void transpose(const float* from, Index from_stride, Index rows, Index cols, float* to, Index to_stride);

/// Sums over all rows of a batch, in an order that does not depend on the threads: each chunk of rows has
/// sums of its own, and those are added in turn.
class ChunkSums {
 public:
  static constexpr Index kRows = 32;

  ChunkSums(Scratch& scratch, Index rows, Index width);

  static Tensor rows_of(const Tensor& batch, Index chunk) {
    return batch.slice(chunk * kRows, lesser(kRows, batch.rows - chunk * kRows));
  }

  Index chunks() const { return chunks_; }
  /// A chunk's sums, as a padded row of zeros.
  float* start(Index chunk) const;
  void add_to(const Tensor& total) const;

 private:
  Index chunks_;
  Index width_;
  float* sums_;
};

}  // namespace halfbyte::cpu::HB_FAMILY
