#pragma once

#include "backend/cpu/kernels/rows.h"
#include "backend/cpu/staging.h"

namespace halfbyte::cpu::HB_FAMILY {

/// The query heads that share one KV head. Their queries for a run of tokens form one matrix, with a row for
/// each (token, head).
struct HeadGroup {
  HeadGroup(const AttentionShape& shape, Index index)
      : kv_head(index),
        size(shape.heads / shape.kv_heads),
        dim(shape.head_dim),
        width(padded(dim)),
        scale(1.0F / shape.score_divisor()) {}

  Tensor columns_of(const Tensor& tensor, Index member) const {
    return columns(tensor, (kv_head * size + member) * dim, dim);
  }

  void read(const Tensor& tensor, Index first_token, Index tokens, float* matrix) const {
    for (Index member = 0; member < size; ++member) {
      read_rows(columns_of(tensor, member).slice(first_token, tokens), matrix + member * width, size * width);
    }
  }

  void write(const Tensor& tensor, Index first_token, Index tokens, const float* matrix) const {
    for (Index member = 0; member < size; ++member) {
      write_rows(columns_of(tensor, member).slice(first_token, tokens), matrix + member * width,
                 size * width);
    }
  }

  Index kv_head;
  Index size;
  Index dim;
  Index width;  ///< The stride of a matrix's rows.
  float scale;
};

/// Where the tile starts that holds the first key that a query at `position` sees.
HB_INLINE Index first_tile(const AttentionShape& shape, Index position) {
  return shape.first_seen(static_cast<int>(position)) / kPageTokens * kPageTokens;
}

/// Sets the scores of positions from `first` on that are behind a query's window to -infinity.
HB_INLINE void hide_old_keys(const AttentionShape& shape, Index position, Index first, float* scores) {
  for (Index key = first; key < shape.first_seen(static_cast<int>(position)); ++key)
    scores[key - first] = -kInfinity;
}

}  // namespace halfbyte::cpu::HB_FAMILY
