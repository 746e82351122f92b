#pragma once

// How a batch's attention is divided among blocks, and its image in device memory.
//
// Keys are taken in tiles of 64 and segments of 256, by absolute position. Each segment's softmax starts
// afresh, and segments merge from left to right. A prefill runs them in turn and a decode step side by side,
// so both give the same bits. Keys behind a window leave a softmax as it was, so their tiles may be skipped.
//
// A query is a (row, head) pair. The heads that share a KV head share its keys, so they are neighbouring
// queries: query q is head q % group of row q / group.

#include <cstddef>
#include <span>
#include <vector>

#include "backend/batch.h"
#include "backend/limits.h"

namespace halfbyte::cuda {

inline constexpr int kKeyTile = kPageTokens;
inline constexpr int kSegment = 256;
inline constexpr int kGroupRows = 64;  ///< Queries, or in backward keys, for each consumer group.
using gpu::kNarrowHeadDim;

/// Consumer groups in the kernels that run whole sequences. A wide head takes all of a thread's registers.
HB_INLINE constexpr int sequence_groups(bool hopper, int head_dim) {
  return hopper && head_dim <= kNarrowHeadDim ? 2 : 1;
}

/// Consecutive queries against positions [first_key, end_key) of a span's sequence.
struct QueryWork {
  Span span{};
  std::int32_t first_query = 0;
  std::int32_t queries = 0;
  std::int32_t first_key = 0;
  std::int32_t end_key = 0;
};

/// Backward: the keys of consecutive rows, against some of the queries that see them.
struct KeyWork {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_query = 0;
  std::int32_t end_query = 0;
  std::int32_t part = -1;  ///< Where its result waits if other work has the same keys; -1 if none has.
};

/// Backward: rows whose gradient is the sum of several parts.
struct KeySum {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t first_part = 0;
  std::int32_t parts = 0;
};

/// The part of the image whose size changes from one replay of a graph to the next.
struct Directory {
  const std::int32_t* pages = nullptr;
  const QueryWork* decode = nullptr;
  std::int32_t decode_count = 0;
  std::int32_t most_queries = 0;  ///< In any of `decode`.
  const Span* spans = nullptr;
  std::int32_t span_count = 0;
};

/// What `StagedBatch::schedule` points to. It is in host memory, and its pointers are the device's.
struct AttentionSchedule {
  const Directory* directory = nullptr;
  /// [rows + 1]: row r's segments have results [first_segment[r], first_segment[r + 1]); none unless it
  /// decodes.
  const std::int32_t* first_segment = nullptr;
  Index segments = 0;
  std::span<const QueryWork> prefill;
  std::span<const KeyWork> keys;
  std::span<const KeySum> key_sums;
  Index key_parts = 0;
  std::span<const Span> spans;  ///< In host memory.

  /// A segment's result for a head: its weighted values, its maximum and its total, padded to 16 bytes.
  HB_INLINE static int segment_floats(const AttentionShape& shape) { return shape.head_dim + 4; }
  Index decode_scratch_bytes(const AttentionShape& shape) const {
    return 4 * segments * shape.heads * segment_floats(shape);
  }
};

inline const AttentionSchedule& schedule_of(const StagedBatch& batch) {
  return *static_cast<const AttentionSchedule*>(batch.schedule);
}

/// Lays a batch out for one copy to the device.
class Stager {
 public:
  std::span<const std::byte> prepare(const Batch& batch, const AttentionShape& shape, bool hopper);
  /// Points the image at the place where it is about to be copied.
  StagedBatch bind(void* device);

  bool has_prefill() const { return !prefill_.empty(); }

 private:
  /// Where the tile starts that holds the first key that a query at `position` sees.
  int first_tile(int position) const { return shape_.first_seen(position) / kKeyTile * kKeyTile; }
  void plan_decode(const Batch& batch);
  void plan_prefill(const Batch& batch, int at_once);
  void plan_keys(const Batch& batch, int at_once);

  template <typename T>
  std::size_t append(const std::vector<T>& values);

  AttentionShape shape_;
  Index head_rows_ = 0;
  std::vector<std::int32_t> positions_, slots_, first_segment_;
  std::vector<QueryWork> decode_, prefill_;
  std::vector<KeyWork> keys_;
  std::vector<KeySum> key_sums_;
  std::vector<Span> spans_;
  std::vector<std::byte> image_;
  struct {
    std::size_t tokens, positions, slots, head_rows, first_segment, pages, decode, prefill, keys, key_sums,
        spans;
  } offsets_{};
  AttentionSchedule schedule_;
};

}  // namespace halfbyte::cuda
