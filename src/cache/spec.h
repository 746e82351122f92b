#pragma once

// What a sequence keeps between steps. Everything that sizes, lays out or prices the cache asks this.
//
// Attention keeps keys and values in pages, which grow with the sequence. All that does not grow is the
// sequence's state: DeltaNet's matrices and latest inputs, and a ring of pages for each layer with a sliding
// window, in which a new page replaces the oldest.

#include <algorithm>
#include <string>
#include <vector>

#include "backend/arena.h"

namespace halfbyte {

struct LayerCacheSpec {
  Index token_bytes() const { return Index{2} * kv_heads * store(true).row_bytes(); }
  /// DeltaNet's two parts of a state, each padded to 16 bytes.
  Index history_floats() const { return round_up(delta.history_floats(), 4); }
  Index recurrent_floats() const { return history_floats() + round_up(delta.state_floats(), 4); }

  /// Room for `slots` tokens, in whole pages. The trainer's, which are not `paged`, are always activations.
  KvStore take(Arena& arena, const std::string& name, Index slots, bool is_paged) const {
    KvStore kv = store(is_paged);
    kv.slots = round_up(slots, kPageTokens);
    const Index cols = kv_heads * kv.row_bytes() / size_of(kv.dtype);
    kv.keys = arena.take(name + ".keys", kv.dtype, kv.slots, cols).data;
    kv.values = arena.take(name + ".values", kv.dtype, kv.slots, cols).data;
    return kv;
  }

  KvStore store(bool is_paged) const {
    return {.dtype = is_paged && is_int8 ? DType::kU8 : dtype,
            .heads = kv_heads,
            .head_dim = head_dim,
            .is_int8 = is_int8};
  }

  DType dtype = DType::kBf16;  ///< The activations'.
  int kv_heads = 0;            ///< 0 for a layer without attention.
  int head_dim = 0;
  bool is_int8 = false;
  int window = 0;
  DeltaShape delta{};
};

struct CacheSpec {
  /// The sliding window of those layers that have one.
  int window() const;
  Index recurrent_floats() const;
  /// What a decode step reads and writes for a sequence of this length.
  double traffic(double context) const;

  std::vector<LayerCacheSpec> layers;
};

/// The work that a cache is laid out for. Other work gives the same results, at some cost in speed.
struct CacheDemand {
  bool operator==(const CacheDemand&) const = default;

  Index sequences = 0;  ///< At once; 0 for as many as a step may have.
  Index length = 1024;
};

/// How a cache's memory is divided between pages and states.
class CacheLayout {
 public:
  CacheLayout() = default;
  /// A step has at most `step_sequences` sequences and `step_rows` rows.
  CacheLayout(const CacheSpec& spec, const CacheDemand& demand, int step_sequences, int step_rows);

  /// The pages in a ring. It is 0 where sequences are too short to repay one, and windows use plain pages.
  int ring_pages() const { return ring_pages_; }
  /// The most rows of one sequence that a step may have, so that a ring holds them and their windows; or 0.
  int span_rows() const { return span_rows_; }
  bool is_in_ring(const LayerCacheSpec& layer) const { return layer.window > 0 && ring_pages_ > 0; }

  /// How many states come with so many pages: those of running sequences, and some to keep for prefix hits.
  Index states(Index pages) const;
  /// The pages that a sequence of this length takes, or the more that come with its state.
  Index pages_for(Index length) const { return std::max(ceil_div(length, kPageTokens), pages_per_state_); }
  Index bytes(Index pages) const { return pages * page_bytes_ + states(pages) * state_bytes_; }
  /// No less than what one more token adds to `bytes`, taken over many.
  Index token_bytes() const;
  /// The most by which a number of tokens can exceed that.
  Index rounding_bytes() const { return 2 * state_bytes_; }

 private:
  Index sequences_ = 0;
  int ring_pages_ = 0;
  int span_rows_ = 0;
  Index page_bytes_ = 0;
  Index state_bytes_ = 0;
  Index pages_per_state_ = 1;
};

}  // namespace halfbyte
