// A task is one piece of a span and one KV head. It holds each query's whole row of scores, so there is no
// running maximum. A score is summed in the order of the head's elements, a row's total in 16 partial sums by
// position, and an output in the order of positions: none of which depends on the piece or on the slots.

#include "backend/cpu/kernels/attention.h"

#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/product.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kKeyTile = kPageTokens;

/// The keys or values that a piece sees in the tile from position `first`. In decoding, most of the time
/// would go to waiting for them.
Upcoming tile_at(const Attention& op, const AttentionSchedule::Piece& piece, Index kv_head, void* store,
                 Index first) {
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const Span& span = schedule.spans[piece.span];
  const Index slot = slot_of(span, schedule.pages, static_cast<std::int32_t>(first));
  const Index count = lesser(kKeyTile, span.start + piece.offset + piece.rows - first);
  const Tensor tile = head_of(op.kv, store, kv_head).slice(slot, count);
  return {tile.data, tile.bytes()};
}

/// Widens rows of INT8 codes and scales, into rows of `dim` floats.
void widen_rows(const Tensor& rows, Index dim, float* __restrict to) {
  for (Index row = 0; row < rows.rows; ++row) {
    const std::int8_t* __restrict codes = rows.row<std::int8_t>(row);
    for (Index first = 0; first < dim; first += int8::kBlock, to += int8::kBlock) {
      const std::uint32_t scale = rows.row<std::uint8_t>(row)[dim + first / int8::kBlock];
      for (int i = 0; i < int8::kBlock; ++i) to[i] = int8::decode(codes[first + i], scale);
    }
  }
}

class AttentionTask {
 public:
  AttentionTask(const Attention& op, const AttentionSchedule::Piece& piece, Index kv_head, Scratch& scratch)
      : op_(op),
        piece_(piece),
        span_(schedule_of(op.batch).spans[piece.span]),
        group_(op.batch.shape, kv_head),
        first_row_(span_.first_row + piece.offset),
        start_(span_.start + piece.offset),
        tokens_(piece.rows),
        rows_(tokens_ * group_.size),
        context_(start_ + tokens_),
        oldest_(first_tile(op.batch.shape, start_)),
        stride_(odd_stride(context_ - oldest_)),
        matrix_(scratch.take<float>(rows_ * group_.width)),
        scores_(scratch.take<float>(rows_ * stride_)),
        totals_(scratch.take<float>(rows_)),
        tile_(scratch.take<float>(kKeyTile * group_.width)),
        transposed_(scratch.take<float>(group_.width * odd_stride(kKeyTile))) {}

  void run(const Upcoming& afterwards) const {
    group_.read(op_.queries, first_row_, tokens_, matrix_);
    for (Index first = oldest_, end = first + kKeyTile; first < context_; first = end, end += kKeyTile) {
      score(first, lesser(end, context_) - first,
            end < context_ ? upcoming(op_.kv.keys, end) : upcoming(op_.kv.values, oldest_));
    }
    weigh();
    clear(matrix_, rows_ * group_.width);
    for (Index first = oldest_, end = first + kKeyTile; first < context_; first = end, end += kKeyTile)
      mix(first, lesser(end, context_) - first, end < context_ ? upcoming(op_.kv.values, end) : afterwards);
    for (Index row = 0; row < rows_; ++row) {
      scale_row(matrix_ + row * group_.width, matrix_ + row * group_.width, 1.0F / totals_[row], group_.dim);
    }
    group_.write(op_.y, first_row_, tokens_, matrix_);
  }

 private:
  Upcoming upcoming(void* store, Index first) const {
    return tile_at(op_, piece_, group_.kv_head, store, first);
  }

  /// A tile's slots are consecutive, except where a packed span takes over from its parent.
  void fetch(void* store, Index first, Index count) const {
    const Tensor slots = head_of(op_.kv, store, group_.kv_head);
    const auto fetch_run = [&](Index from, Index to) {
      if (from == to) return;
      const Index slot =
          slot_of(span_, schedule_of(op_.batch).pages, static_cast<std::int32_t>(first + from));
      if (op_.kv.dtype == DType::kU8)
        return widen_rows(slots.slice(slot, to - from), group_.dim, tile_ + from * group_.width);
      read_rows(slots.slice(slot, to - from), tile_ + from * group_.width, group_.width);
    };
    const Index earlier = greater(0, lesser(count, span_.start - first));
    fetch_run(0, earlier);
    fetch_run(earlier, count);
  }

  void score(Index first, Index count, const Upcoming& next) const {
    fetch(op_.kv.keys, first, count);
    clear(tile_ + count * group_.width, (padded(count) - count) * group_.width);
    transpose(tile_, group_.width, padded(count), group_.width, transposed_, odd_stride(kKeyTile));
    multiply({.rows = rows_,
              .cols = padded(count),
              .depth = group_.dim,
              .a = matrix_,
              .a_stride = group_.width,
              .b = transposed_,
              .b_stride = odd_stride(kKeyTile),
              .c = scores_ + (first - oldest_),
              .c_stride = stride_,
              .next = next});
  }

  /// Turns scores into unnormalized probabilities. `log_sum` is in the units of scaled scores.
  void weigh() const {
    for (Index token = 0, row = 0; token < tokens_; ++token) {
      const Index seen = start_ + token + 1 - oldest_;
      for (Index member = 0; member < group_.size; ++member, ++row) {
        float* scores = scores_ + row * stride_;
        scale_row(scores, scores, group_.scale, seen);
        hide_old_keys(op_.batch.shape, start_ + token, oldest_, scores);
        const Index head = group_.kv_head * group_.size + member;
        const float sink = op_.sinks ? op_.sinks.row<float>()[head] : -kInfinity;
        const float peak = at_least(peak_of(scores, seen), sink);
        totals_[row] = exponentiate(scores, seen, peak, scores);
        if (op_.sinks) totals_[row] += exp(splat(sink - peak))[0];
        if (op_.log_sum)
          op_.log_sum.row<float>(first_row_ + token)[head] = peak + __builtin_logf(totals_[row]);
      }
    }
  }

  /// Each token stops at its own position: a later value times a zero weight might still be a NaN.
  void mix(Index first, Index count, const Upcoming& next) const {
    fetch(op_.kv.values, first, count);
    const auto add = [&](Index row, Index rows, Index from, Index to) {
      if (from >= to) return;
      multiply({.rows = rows,
                .cols = group_.width,
                .depth = to - from,
                .a = scores_ + row * stride_ + (first - oldest_) + from,
                .a_stride = stride_,
                .b = tile_ + from * group_.width,
                .b_stride = group_.width,
                .c = matrix_ + row * group_.width,
                .c_stride = group_.width,
                .resume = true,
                .next = row == 0 ? next : Upcoming{}});
    };
    const Index seen_by_all = greater(0, lesser(count, start_ + 1 - first));
    add(0, rows_, 0, seen_by_all);
    for (Index token = 1; token < tokens_ && seen_by_all < count; ++token) {
      add(token * group_.size, group_.size, seen_by_all, lesser(count, start_ + token + 1 - first));
    }
  }

  const Attention& op_;
  const AttentionSchedule::Piece& piece_;
  const Span& span_;
  HeadGroup group_;
  Index first_row_;
  Index start_;  ///< The first token's position.
  Index tokens_;
  Index rows_;
  Index context_;
  Index oldest_;  ///< The position of the first score.
  Index stride_;
  float* matrix_;      ///< [rows, width]: the queries, and later the outputs.
  float* scores_;      ///< [rows, stride].
  float* totals_;      ///< [rows].
  float* tile_;        ///< [kKeyTile, width]: keys or values.
  float* transposed_;  ///< [width, kKeyTile]: keys.
};

}  // namespace

void run(Workers& workers, const Attention& op) {
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const AttentionShape& shape = op.batch.shape;
  const Index cost = (schedule.pairs / 2 + 4 * op.queries.rows) * shape.query_width();
  // From the last piece, since a span's later pieces are its longer ones.
  const auto piece_of = [&](Index task) {
    return schedule.pieces + schedule.piece_count - 1 - task / shape.kv_heads;
  };
  const auto first_keys = [&](Index task) {
    const AttentionSchedule::Piece& piece = *piece_of(task);
    return tile_at(op, piece, task % shape.kv_heads, op.kv.keys,
                   first_tile(shape, schedule.spans[piece.span].start + piece.offset));
  };
  const Index tasks = schedule.piece_count * shape.kv_heads;
  workers.for_ranges(tasks, ceil_div(cost, greater(tasks, 1)), [&](Index first, Index end, Scratch& scratch) {
    for (Index task = first; task < end; ++task) {
      scratch.reset();
      AttentionTask(op, *piece_of(task), task % shape.kv_heads, scratch)
          .run(task + 1 < end ? first_keys(task + 1) : Upcoming{});
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
