// A task is one family of spans and one KV head, so it alone adds to those keys' and values' gradients. Its
// buffers are indexed by position: the parent's part stays, and each child in turn overwrites the rest.

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/product.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

class AttentionBackwardTask {
 public:
  AttentionBackwardTask(const AttentionBackward& op, Index longest, Index kv_head, float* d_sinks,
                        Scratch& scratch)
      : op_(op),
        d_sinks_(d_sinks),
        shape_(op.forward.batch.shape),
        group_(shape_, kv_head),
        stride_(odd_stride(longest + kPanel)),
        keys_(scratch.take<float>(stride_ * group_.width)),
        keys_transposed_(scratch.take<float>(stride_ * group_.width)),
        values_transposed_(scratch.take<float>(stride_ * group_.width)),
        d_keys_(scratch.take<float>(stride_ * group_.width)),
        d_values_(scratch.take<float>(stride_ * group_.width)),
        queries_(scratch.take<float>(piece_tokens(shape_) * group_.size * group_.width)),
        d_y_(scratch.take<float>(piece_tokens(shape_) * group_.size * group_.width)),
        weights_(scratch.take<float>(piece_tokens(shape_) * group_.size * stride_)),
        d_scores_(scratch.take<float>(piece_tokens(shape_) * group_.size * stride_)) {}

  /// Writes the span's query gradients, and adds to the gradients of all the keys and values that it sees.
  void add(const Span& span) const {
    const Index at = span.start * group_.width;
    fetch(op_.forward.kv.values, span, values_transposed_);
    fetch(op_.forward.kv.keys, span, keys_transposed_);
    clear(d_keys_ + at, span.rows * group_.width);
    clear(d_values_ + at, span.rows * group_.width);
    for (Index offset = 0; offset < span.rows; offset += piece_tokens(shape_)) {
      add_piece(span.first_row + offset, span.start + offset,
                lesser(piece_tokens(shape_), span.rows - offset));
    }
  }

  void write_keys_and_values(const Span& span) const {
    const Index first = shape_.query_width() + group_.kv_head * group_.dim;
    const Tensor d_qkv = op_.d_qkv.slice(span.first_row, span.rows);
    const Index at = span.start * group_.width;
    write_rows(columns(d_qkv, first, group_.dim), d_keys_ + at, group_.width);
    write_rows(columns(d_qkv, first + shape_.kv_width(), group_.dim), d_values_ + at, group_.width);
  }

 private:
  /// Leaves the span's rows of `store` in `keys_`, and their transposition in `transposed`.
  void fetch(void* store, const Span& span, float* transposed) const {
    const Tensor slots = head_of(op_.forward.kv, store, group_.kv_head);
    float* rows = keys_ + span.start * group_.width;
    read_rows(slots.slice(span.first_row, span.rows), rows, group_.width);
    clear(rows + span.rows * group_.width, (padded(span.rows) - span.rows) * group_.width);
    transpose(rows, group_.width, padded(span.rows), group_.width, transposed + span.start, stride_);
  }

  void add_piece(Index first_row, Index start, Index tokens) const {
    const Index rows = tokens * group_.size;
    const Index oldest = first_tile(shape_, start);
    const Index context = start + tokens - oldest;
    const Index width = group_.width;
    const auto against_positions = [&](const float* a, const float* transposed, float* c) {
      multiply({.rows = rows,
                .cols = padded(context),
                .depth = group_.dim,
                .a = a,
                .a_stride = width,
                .b = transposed + oldest,
                .b_stride = stride_,
                .c = c,
                .c_stride = stride_});
    };
    const auto add_to_positions = [&](const float* a, const float* b, float* c) {
      multiply({.rows = context,
                .cols = width,
                .depth = rows,
                .a = a,
                .a_stride = 1,
                .a_step = stride_,
                .b = b,
                .b_stride = width,
                .c = c + oldest * width,
                .c_stride = width,
                .resume = true});
    };
    group_.read(op_.forward.queries, first_row, tokens, queries_);
    group_.read(op_.d_y, first_row, tokens, d_y_);
    against_positions(queries_, keys_transposed_, weights_);
    against_positions(d_y_, values_transposed_, d_scores_);
    for (Index token = 0, row = 0; token < tokens; ++token) {
      const float* log_sums =
          op_.forward.log_sum.row<float>(first_row + token) + group_.kv_head * group_.size;
      for (Index member = 0; member < group_.size; ++member, ++row) {
        hide_old_keys(shape_, start + token, oldest, weights_ + row * stride_);
        const float mean = softmax_backward(row, start + token + 1 - oldest, context, log_sums[member]);
        if (!op_.d_sinks) continue;
        const Index head = group_.kv_head * group_.size + member;
        d_sinks_[head] -= exp(splat(op_.forward.sinks.row<float>()[head] - log_sums[member]))[0] * mean;
      }
    }
    add_to_positions(weights_, d_y_, d_values_);
    add_to_positions(d_scores_, queries_, d_keys_);
    multiply({.rows = rows,
              .cols = width,
              .depth = context,
              .a = d_scores_,
              .a_stride = stride_,
              .b = keys_ + oldest * width,
              .b_stride = width,
              .c = queries_,
              .c_stride = width});
    group_.write(op_.d_qkv, first_row, tokens, queries_);
  }

  /// From scores and the probabilities' gradient to probabilities and the scores' gradient, in place. Returns
  /// the mean of that first gradient under the probabilities.
  float softmax_backward(Index row, Index seen, Index context, float log_sum) const {
    float* weights = weights_ + row * stride_;
    float* d = d_scores_ + row * stride_;
    const float scale = group_.scale;
    const float mean = sum_over(context, [=](Floats sum, Index i) {
      const Ints is_seen = lanes_before(seen, i);
      const Floats weight = is_seen ? exp(load(weights + i) * scale - log_sum) : Floats{};
      store(weights + i, weight);
      return is_seen ? fma(weight, load(d + i), sum) : sum;
    });
    for (Index i = 0; i < context; i += kLanes)
      store(d + i, load(weights + i) * (load(d + i) - mean) * scale);
    return mean;
  }

  const AttentionBackward& op_;
  float* d_sinks_;  ///< [heads]: this family's share.
  const AttentionShape& shape_;
  HeadGroup group_;
  Index stride_;            ///< Positions, with room for a span's padding.
  float* keys_;             ///< [positions, width], as are their gradients.
  float* keys_transposed_;  ///< [width, positions].
  float* values_transposed_;
  float* d_keys_;
  float* d_values_;
  float* queries_;  ///< [rows, width], as is `d_y_`.
  float* d_y_;
  float* weights_;  ///< [rows, positions], as is `d_scores_`.
  float* d_scores_;
};

}  // namespace

void run(Workers& workers, const AttentionBackward& op) {
  const AttentionSchedule& schedule = schedule_of(op.forward.batch);
  const AttentionShape& shape = op.forward.batch.shape;
  const Index cost = (schedule.pairs + 8 * op.d_y.rows) * shape.query_width();
  float* d_sinks = workers.fresh_scratch().take<float>(schedule.family_count * shape.heads);
  clear(d_sinks, schedule.family_count * shape.heads);
  workers.for_each(schedule.family_count * shape.kv_heads, cost, [&](Index index, Scratch& scratch) {
    const Span* parent = schedule.spans + schedule.families[index / shape.kv_heads];
    const Span* end = schedule.spans + schedule.families[index / shape.kv_heads + 1];
    Index longest = 0;
    for (const Span* span = parent; span != end; ++span) longest = greater(longest, span->start + span->rows);
    const AttentionBackwardTask task(op, longest, index % shape.kv_heads,
                                     d_sinks + index / shape.kv_heads * shape.heads, scratch);
    task.add(*parent);
    for (const Span* child = parent + 1; child != end; ++child) {
      task.add(*child);
      task.write_keys_and_values(*child);
    }
    task.write_keys_and_values(*parent);
  });
  for (Index index = 0; op.d_sinks && index < schedule.family_count * shape.heads; ++index)
    op.d_sinks.row<float>()[index % shape.heads] += d_sinks[index];
}

}  // namespace halfbyte::cpu::HB_FAMILY
