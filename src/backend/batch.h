#pragma once

// The one description of a forward pass's rows, for the sampler and the trainer alike.

#include <cmath>
#include <cstdint>
#include <vector>

#include "core/tensor.h"

namespace halfbyte {

inline constexpr int kPageTokens = 64;

/// Consecutive tokens of one sequence, in consecutive rows. It finds earlier positions in one of two ways:
/// - paged (the sampler): every position, its own included, lives where its page table says;
/// - packed (the trainer): a row's KV slot is the row itself, and positions before `start` are the rows of
///   the parent span, which starts at position 0, has exactly `start` rows, and is followed at once by
///   its children.
struct Span {
  std::int32_t first_row = 0;
  std::int32_t rows = 0;
  std::int32_t start = 0;        ///< The position of the first row.
  std::int32_t page_table = -1;  ///< Where its pages begin in `Batch::pages`; -1 when packed.
  std::int32_t parent_row = -1;  ///< The parent span's first row; -1 for none.
  std::int32_t state = -1;       ///< When paged: which of the cache's states is its sequence's; -1 for none.
  std::int32_t drafted = 0;      ///< Its last rows that may yet be rejected, and so stay out of that state.
};

/// The KV slot that holds `position` of the span's sequence.
HB_INLINE std::int32_t slot_of(const Span& span, const std::int32_t* pages, std::int32_t position) {
  if (span.page_table >= 0) {
    return pages[span.page_table + position / kPageTokens] * kPageTokens + position % kPageTokens;
  }
  return position < span.start ? span.parent_row + position : span.first_row + (position - span.start);
}

/// A batch in host memory. Its spans cover the rows in order, and are all paged or all packed.
struct Batch {
  std::vector<std::int32_t> tokens;
  std::vector<Span> spans;
  std::vector<std::int32_t> pages;
  std::vector<std::int32_t> head_rows;  ///< The rows whose logits are wanted, ascending; one may repeat.
  /// Stands in for `pages` in layers with a sliding window, unless it is empty.
  std::vector<std::int32_t> window_pages{};

  Batch for_window() const { return {tokens, spans, window_pages.empty() ? pages : window_pages, head_rows}; }

  void clear() {
    tokens.clear();
    spans.clear();
    pages.clear();
    head_rows.clear();
    window_pages.clear();
  }
};

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float multiplier = 0;  ///< Of the scores; 0 for 1 / sqrt(head_dim).
  int window = 0;        ///< How many keys a query sees, its own included; 0 for all.

  /// The first position that a query at `position` sees.
  HB_INLINE int first_seen(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  AttentionShape without_window() const { return {heads, kv_heads, head_dim, multiplier}; }
  HB_INLINE float score_divisor() const {
    return multiplier > 0 ? 1.0F / multiplier : sqrtf(static_cast<float>(head_dim));
  }
  HB_INLINE int query_width() const { return heads * head_dim; }
  HB_INLINE int kv_width() const { return kv_heads * head_dim; }
  HB_INLINE int qkv_width() const { return query_width() + 2 * kv_width(); }
};

/// A batch in a back end's memory, valid until its next `stage`. The tensors are I32 columns.
struct StagedBatch {
  AttentionShape shape{};
  Tensor tokens{};
  Tensor positions{};
  Tensor slots{};
  Tensor head_rows{};
  const void* schedule = nullptr;  ///< The back end's own division of the attention work.
  Tensor window_slots{};           ///< The same for layers with the window that it was staged for, if any.
  const void* window_schedule = nullptr;

  /// For a layer's attention, whose heads are those that it was staged for, with that window or none.
  StagedBatch for_layer(const AttentionShape& own) const {
    const bool slides = own.window > 0;
    return {own,       tokens,
            positions, slides ? window_slots : slots,
            head_rows, slides ? window_schedule : schedule};
  }
};

/// The first `tokens` slots of one KV page go to another, whose other slots are then as if never written.
/// More tokens than a page has run on through the pages that follow.
struct PageCopy {
  std::int32_t from = 0;
  std::int32_t to = 0;
  int tokens = 0;
};

}  // namespace halfbyte
