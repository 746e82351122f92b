#pragma once

// The online softmax of every forward kernel. They give the same bits because they all go through it.

#include "backend/cuda/attention/tiles.cuh"

namespace halfbyte::cuda {

/// A softmax over some keys, before it is normalized: sum exp2(score - peak).
struct Softmax {
  float peak = -1e30F;
  float total = 0;
};

/// What a query's softmax starts from: nothing, or its head's sink.
HB_DEVICE Softmax first_softmax(const Attention& op, const Query& query) {
  return op.sinks ? Softmax{op.sinks.row<float>()[query.head] * kLog2e, 1} : Softmax{};
}

/// Appends a segment to those before it. Prefill and decode both go through this, and nothing else.
struct Merge {
  HB_DEVICE Merge(Softmax& whole, const Softmax& segment) {
    const float peak = fmaxf(whole.peak, segment.peak);
    earlier = exp2_fast(whole.peak - peak);
    later = exp2_fast(segment.peak - peak);
    whole = {peak, (*this)(whole.total, segment.total)};
  }

  HB_DEVICE float operator()(float whole, float segment) const {
    return fmaf(whole, earlier, segment * later);
  }

  float earlier;
  float later;
};

/// Calls `f(row)` with the place of a query's output, in y's own type.
HB_DEVICE void with_output(const Attention& op, const Query& query, auto f) {
  const int width = op.batch.shape.head_dim;
  op.y.dtype == DType::kF32 ? f(query.in<float>(op.y, width)) : f(query.in<Bf16>(op.y, width));
}

HB_DEVICE void store_log_sum(const Attention& op, const Query& query, const Softmax& softmax) {
  if (op.log_sum) *query.in<float>(op.log_sum, 1) = softmax.peak + log2f(softmax.total);
}

/// The results of decode rows' segments.
struct SegmentStore {
  HB_DEVICE float* find(const AttentionShape& shape, const Query& query, int segment) const {
    return data + (Index{first_segment[query.row] + segment} * shape.heads + query.head) *
                      AttentionSchedule::segment_floats(shape);
  }

  const std::int32_t* first_segment;
  float* data;
};

/// A thread's share of two queries' sums of values, weighted by a softmax that is not yet normalized. A key
/// that a query cannot see leaves its sums as they were.
template <int Dim>
struct Weighted {
  /// Turns a tile's scores into weights, and rescales the sums so far to match.
  HB_DEVICE void exponentiate(float (&scores)[kKeyTile / 2], float scale, bool has_second_half = true) {
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && !has_second_half) break;
      const auto own = [&](int index) -> float& { return scores[index / 2 * 4 + 2 * half + index % 2]; };
      float largest = own(0);
      HB_UNROLL
      for (int index = 1; index < kKeyTile / 4; ++index) largest = fmaxf(largest, own(index));
      const float peak = fmaxf(rows[half].peak, warp_reduce<4>(largest, Max{}) * scale);
      const float shrink = exp2_fast(rows[half].peak - peak);
      float total = rows[half].total * shrink;
      HB_UNROLL
      for (int index = 0; index < kKeyTile / 4; ++index)
        total += own(index) = exp2_fast(fmaf(own(index), scale, -peak));
      rows[half] = {peak, total};
      HB_UNROLL
      for (int index = 0; index < Dim / 4; ++index) sums[index / 2 * 4 + 2 * half + index % 2] *= shrink;
    }
  }

  HB_DEVICE void end_segment() {
    HB_UNROLL
    for (Softmax& row : rows) row.total = warp_reduce<4>(row.total, Add{});
  }

  HB_DEVICE void append(const Weighted& segment) {
    const Merge merges[] = {{rows[0], segment.rows[0]}, {rows[1], segment.rows[1]}};
    HB_UNROLL
    for (int index = 0; index < Dim / 2; ++index)
      sums[index] = merges[index / 2 % 2](sums[index], segment.sums[index]);
  }

  /// Calls `f(col, a, b)` as `for_own_pairs` does. If `IsInterleaved`, each 16 columns' sums are the even
  /// ones' and then the odd ones'.
  template <bool IsInterleaved>
  HB_DEVICE void for_pairs(int half, int cols, auto f) const {
    if constexpr (IsInterleaved) {
      HB_UNROLL
      for (int pair = 0; pair < Dim / 8; ++pair) {
        const float* own = sums + pair / 2 * 8 + 2 * half + pair % 2;
        f(pair / 2 * 16 + lane_index() % 4 * 4 + pair % 2 * 2, own[0], own[4]);
      }
    } else {
      for_own_pairs(sums, half, cols, f);
    }
  }

  template <bool IsInterleaved = false>
  HB_DEVICE void store_outputs(const Attention& op, const OwnQueries& own, int first_column = 0) const {
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!own.is_real[half]) continue;
      const float inverse = 1.0F / rows[half].total;
      with_output(op, own.queries[half], [&](auto* row) {
        for_pairs<IsInterleaved>(half, op.batch.shape.head_dim - first_column,
                                 [&](int col, float a, float b) {
                                   store_pair(row + first_column + col, a * inverse, b * inverse);
                                 });
      });
      if (lane_index() % 4 == 0) store_log_sum(op, own.queries[half], rows[half]);
    }
  }

  /// `results` are the two queries' places in a `SegmentStore`.
  template <bool IsInterleaved = false>
  HB_DEVICE void store_segment(float* const (&results)[2], const OwnQueries& own, int head_dim) const {
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!own.is_real[half]) continue;
      for_pairs<IsInterleaved>(half, head_dim,
                               [&](int col, float a, float b) { store_pair(results[half] + col, a, b); });
      if (lane_index() % 4 == 0) store_pair(results[half] + head_dim, rows[half].peak, rows[half].total);
    }
  }

  Softmax rows[2];
  float sums[Dim / 2] = {};
};

/// The prefill's outputs, and the decode rows' segments, from a cache of INT8 codes.
void attend_to_int8(Context& context, const Attention& op, const SegmentStore& store);
/// The decode rows' segments from a cache in BF16, if that kernel suits them; it returns whether it did.
bool decode_by_warps(Context& context, const Attention& op, const SegmentStore& store);

}  // namespace halfbyte::cuda
