// The gated delta rule. A task is one family of spans and one head. A state is [key_dim, value_dim]: lanes
// hold separate values, and each sum over the keys is one chain in their order.

#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/staging.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

HB_INLINE float exp_of(float x) { return exp(splat(x))[0]; }
HB_INLINE float sigmoid_of(float x) { return sigmoid(splat(x))[0]; }

/// log(1 + e^x), as max(x, 0) + 2 atanh(z) with z at most 1 / 3. Unlike the C library's, it is the same on
/// every machine.
HB_INLINE float softplus(float x) {
  const float small = exp_of(-magnitude(x));
  const float z = small / (2 + small);
  float series = 0;
  for (int odd = 15; odd > 0; odd -= 2) series = series * z * z + 1.0F / static_cast<float>(odd);
  return at_least(x, 0) + 2 * z * series;
}

/// One value head's inputs for one token at a time.
class DeltaHead {
 public:
  DeltaHead(const DeltaRule& op, Scratch& scratch)
      : keys(op.shape.key_dim),
        values(op.shape.value_dim),
        width(padded(values)),
        q(take_row(scratch, keys)),
        k(take_row(scratch, keys)),
        v(take_row(scratch, values)),
        op_(op) {}

  Index key_column() const { return index / (op_.shape.value_heads / op_.shape.key_heads) * keys; }
  Tensor own(const Tensor& tensor, Index first = 0) const {
    return columns(tensor, first + index * values, values);
  }
  float* take_state(Scratch& scratch) const { return scratch.take<float>(keys * width); }
  void copy_state(float* to, const float* from) const { scale_row(to, from, 1.0F, keys * width); }

  void read(Index row) {
    read_row(columns(op_.qkv, key_column(), keys), row, q);
    read_row(columns(op_.qkv, op_.shape.key_width() + key_column(), keys), row, k);
    read_row(own(op_.qkv, 2 * op_.shape.key_width()), row, v);
    q_factor = 1.0F / __builtin_sqrtf((dot(q, q, keys) + DeltaRule::kEpsilon) * static_cast<float>(keys));
    k_factor = 1.0F / __builtin_sqrtf(dot(k, k, keys) + DeltaRule::kEpsilon);
    scale_row(q, q, q_factor, keys);
    scale_row(k, k, k_factor, keys);
    const float* gates = op_.gates.row<float>(row) + index;
    beta = sigmoid_of(gates[0]);
    rate = exp_of(op_.log_rate.row<float>()[index]);
    step = gates[op_.shape.value_heads] + op_.step_bias.row<float>()[index];
    log_decay = -rate * softplus(step);
    decay = exp_of(log_decay);
  }

  Index keys;
  Index values;
  Index width;  ///< The stride of a state's rows.
  Index index = 0;
  float* q;
  float* k;
  float* v;
  float q_factor = 0, k_factor = 0, beta = 0, rate = 0, step = 0, log_decay = 0, decay = 0;

 private:
  const DeltaRule& op_;
};

/// One token's step for `Count` vectors of values from `first` on.
template <int Count>
HB_INLINE void apply_rule(const DeltaHead& head, Index first, float* state, float* errors, float* y) {
  const float decay = head.decay;
  Floats sums[Count] = {};
  Floats updates[Count];
  for (Index i = 0; i < head.keys; ++i) {
    const float* row = state + i * head.width + first;
    for (int v = 0; v < Count; ++v) sums[v] = fma(load(row + v * kLanes), splat(head.k[i]), sums[v]);
  }
  for (int v = 0; v < Count; ++v) {
    const Floats error = load(head.v + first + v * kLanes) - sums[v] * decay;
    store(errors + first + v * kLanes, error);
    updates[v] = error * head.beta;
    sums[v] = Floats{};
  }
  for (Index i = 0; i < head.keys; ++i) {
    float* row = state + i * head.width + first;
    const Floats k = splat(head.k[i]);
    const Floats q = splat(head.q[i]);
    for (int v = 0; v < Count; ++v) {
      const Floats next = fma(k, updates[v], load(row + v * kLanes) * decay);
      store(row + v * kLanes, next);
      sums[v] = fma(next, q, sums[v]);
    }
  }
  for (int v = 0; v < Count; ++v) store(y + first + v * kLanes, sums[v]);
}

/// The gradients of one key head and of the value heads that it serves, for one family.
class DeltaBackwardTask {
 public:
  DeltaBackwardTask(const DeltaRuleBackward& op, const Span* parent, const Span* end, Scratch& scratch)
      : op_(op),
        shape_(op.forward.shape),
        parent_(parent),
        end_(end),
        head_(op.forward, scratch),
        trunk_(head_.take_state(scratch)),
        branch_(head_.take_state(scratch)),
        d_y_(take_row(scratch, head_.values)),
        update_(take_row(scratch, head_.values)),
        d_v_(take_row(scratch, head_.values)),
        d_key_(take_row(scratch, head_.keys)),
        term_(take_row(scratch, head_.keys)) {}

  /// `shares` are this family's of the gradients of `log_rate` and of `step_bias`: [2, value_heads].
  void run(Index key_head, float* shares) {
    const Index group = shape_.value_heads / shape_.key_heads;
    const Index size = head_.keys * head_.width;
    for (Index member = 0; member < group; ++member) {
      head_.index = key_head * group + member;
      clear(trunk_, size);
      for (const Span* child = parent_ + 1; child != end_; ++child) {
        clear(branch_, size);
        scan_back(*child, branch_);
        add_scaled(trunk_, branch_, 1.0F, size);
      }
      scan_back(*parent_, trunk_);

      clear(trunk_, size);
      scan_forth(*parent_, trunk_);
      double from_children = 0;
      for (const Span* child = parent_ + 1; child != end_; ++child) {
        head_.copy_state(branch_, trunk_);
        scan_forth(*child, branch_);
        from_children += decay_gradients(*child, 0, shares);
      }
      decay_gradients(*parent_, from_children, shares);
    }
    for (Index row = parent_->first_row; row < end_[-1].first_row + end_[-1].rows; ++row) {
      head_.read(row);
      unit_backward(row, 0, head_.q, head_.q_factor, static_cast<float>(head_.keys));
      unit_backward(row, 1, head_.k, head_.k_factor, 1);
    }
  }

 private:
  /// A row of `work` holds d_v, then each value head's d_q, its d_k, and its term of the decay's sum.
  Tensor key_gradient(Index is_key, Index value_head) const {
    return columns(op_.work, shape_.value_width() + (is_key * shape_.value_heads + value_head) * head_.keys,
                   head_.keys);
  }

  float& decay_term(Index row) const {
    return op_.work.row<float>(row)[shape_.value_width() + 2 * shape_.value_heads * head_.keys + head_.index];
  }

  void write_gate_gradient(Index row, Index column, float value) const {
    term_[0] = value;
    write_row(columns(op_.d_gates, column, 1), row, term_);
  }

  void read(Index row) {
    head_.read(row);
    read_row(head_.own(op_.d_y), row, d_y_);
    read_row(head_.own(op_.forward.errors), row, update_);
    scale_row(update_, update_, head_.beta, head_.values);
  }

  /// `d_state` goes from the gradient of the state after the span to that of the one before it.
  void scan_back(const Span& span, float* d_state) {
    const Index values = head_.values;
    for (Index row = span.first_row + span.rows - 1; row >= span.first_row; --row) {
      read(row);
      clear(d_v_, head_.width);
      for (Index i = 0; i < head_.keys; ++i) {
        float* line = d_state + i * head_.width;
        add_scaled(line, d_y_, head_.q[i], values);
        add_scaled(d_v_, line, head_.k[i], values);
        d_key_[i] = dot(line, update_, values);
      }
      write_row(key_gradient(1, head_.index), row, d_key_);
      write_gate_gradient(row, head_.index, dot(d_v_, update_, values) * (1 - head_.beta));
      scale_row(d_v_, d_v_, head_.beta, values);
      write_row(head_.own(op_.work), row, d_v_);
      write_row(head_.own(op_.d_qkv, 2 * shape_.key_width()), row, d_v_);
      for (Index i = 0; i < head_.keys; ++i) add_scaled(d_state + i * head_.width, d_v_, -head_.k[i], values);
      scale_row(d_state, d_state, head_.decay, head_.keys * head_.width);
    }
  }

  void scan_forth(const Span& span, float* state) {
    const Index values = head_.values;
    for (Index row = span.first_row; row < span.first_row + span.rows; ++row) {
      read(row);
      read_row(head_.own(op_.work), row, d_v_);
      read_row(key_gradient(1, head_.index), row, d_key_);
      clear(term_, padded(head_.keys));
      for (Index i = 0; i < head_.keys; ++i) {
        float* line = state + i * head_.width;
        scale_row(line, line, head_.decay, values);
        d_key_[i] -= dot(line, d_v_, values);
        add_scaled(line, update_, head_.k[i], values);
        term_[i] = dot(line, d_y_, values);
      }
      write_row(key_gradient(0, head_.index), row, term_);
      write_row(key_gradient(1, head_.index), row, d_key_);
      decay_term(row) = dot(head_.q, term_, head_.keys) - dot(head_.v, d_v_, values);
    }
  }

  /// Takes the log decay's gradient after the span's last row, and returns that of its first.
  double decay_gradients(const Span& span, double sum, float* shares) {
    for (Index row = span.first_row + span.rows - 1; row >= span.first_row; --row) {
      head_.read(row);
      sum += decay_term(row);
      const float d_step = -static_cast<float>(sum) * head_.rate * sigmoid_of(head_.step);
      write_gate_gradient(row, shape_.value_heads + head_.index, d_step);
      shares[head_.index] += static_cast<float>(sum) * head_.log_decay;
      shares[shape_.value_heads + head_.index] += d_step;
    }
    return sum;
  }

  /// Sums the value heads' gradients of `unit`, which is `factor` times its input and of squared length
  /// 1 / `shrinkage`, and takes them back to that input.
  void unit_backward(Index row, Index is_key, const float* unit, float factor, float shrinkage) const {
    const Index group = shape_.value_heads / shape_.key_heads;
    clear(d_key_, padded(head_.keys));
    for (Index member = 0; member < group; ++member) {
      read_row(key_gradient(is_key, head_.index / group * group + member), row, term_);
      add_scaled(d_key_, term_, factor, head_.keys);
    }
    add_scaled(d_key_, unit, -shrinkage * dot(d_key_, unit, head_.keys), head_.keys);
    write_row(columns(op_.d_qkv, is_key * shape_.key_width() + head_.key_column(), head_.keys), row, d_key_);
  }

  const DeltaRuleBackward& op_;
  const DeltaShape& shape_;
  const Span* parent_;
  const Span* end_;
  DeltaHead head_;
  float* trunk_;   ///< The parent's state, or its gradient.
  float* branch_;  ///< A child's.
  float* d_y_;
  float* update_;  ///< beta * error.
  float* d_v_;
  float* d_key_;
  float* term_;
};

}  // namespace

void run(Workers& workers, const DeltaRule& op) {
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const Index heads = op.shape.value_heads;
  workers.for_each(
      schedule.family_count * heads, op.y.rows * op.shape.state_floats() / 2,
      [&](Index task, Scratch& scratch) {
        const Span* parent = schedule.spans + schedule.families[task / heads];
        const Span* end = schedule.spans + schedule.families[task / heads + 1];
        const bool is_paged = parent->page_table >= 0;
        if (is_paged && parent->state < 0) return;
        DeltaHead head(op, scratch);
        head.index = task % heads;
        float* trunk = head.take_state(scratch);
        float* branch = head.take_state(scratch);
        float* errors = take_row(scratch, head.values);
        float* y = take_row(scratch, head.values);
        const Tensor stored =
            !is_paged ? Tensor{}
                      : dense(op.states.row<float>(parent->state) + head.index * head.keys * head.values,
                              DType::kF32, head.keys, head.values);
        parent->start == 0 ? clear(trunk, head.keys * head.width) : read_rows(stored, trunk, head.width);
        for (const Span* span = parent; span != end; ++span) {
          float* state = span == parent ? trunk : branch;
          if (span != parent) head.copy_state(branch, trunk);
          for (Index row = 0; row < span->rows; ++row) {
            head.read(span->first_row + row);
            Index first = 0;
            for (; first + 4 * kLanes <= head.width; first += 4 * kLanes)
              apply_rule<4>(head, first, state, errors, y);
            for (; first < head.width; first += kLanes) apply_rule<1>(head, first, state, errors, y);
            write_row(head.own(op.y), span->first_row + row, y);
            if (op.errors) write_row(head.own(op.errors), span->first_row + row, errors);
            if (is_paged && row + 1 == span->rows - span->drafted) write_rows(stored, state, head.width);
          }
        }
      });
}

void run(Workers& workers, const DeltaRuleBackward& op) {
  const AttentionSchedule& schedule = schedule_of(op.forward.batch);
  const DeltaShape& shape = op.forward.shape;
  const Index heads = shape.value_heads;
  float* shares = workers.fresh_scratch().take<float>(schedule.family_count * 2 * heads);
  clear(shares, schedule.family_count * 2 * heads);
  workers.for_each(schedule.family_count * shape.key_heads, 2 * op.d_y.rows * shape.state_floats(),
                   [&](Index task, Scratch& scratch) {
                     const Index family = task / shape.key_heads;
                     DeltaBackwardTask(op, schedule.spans + schedule.families[family],
                                       schedule.spans + schedule.families[family + 1], scratch)
                         .run(task % shape.key_heads, shares + family * 2 * heads);
                   });
  for (Index index = 0; index < schedule.family_count * 2 * heads; ++index) {
    const Tensor& total = index / heads % 2 == 0 ? op.d_log_rate : op.d_step_bias;
    if (total) total.row<float>()[index % heads] += shares[index];
  }
}

}  // namespace halfbyte::cpu::HB_FAMILY
