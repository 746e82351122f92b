// The gated delta rule. A stored state is [value head, value, key]. Backward is three scans, since a scan can
// sum only along its lines: one back for the values' gradients, then one back and one forth for the keys' and
// the queries'.

#include "backend/cuda/device/delta_scan.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = 4;

/// For rules whose lines are values': their vectors are q and k, and a line has one input.
struct ValueLines {
  static constexpr int kVectors = 2;
  static constexpr bool kHasKeyLines = false;

  struct Fetched {
    DeltaKeys::Loaded keys;
    Bf16 input;
  };

  HB_DEVICE static float2 stage(const DeltaShape& shape, const Fetched& fetched, float /*beta*/,
                                float4 (&vectors)[kVectors]) {
    const DeltaKeys keys(shape, fetched.keys);
    vectors[0] = keys.q;
    vectors[1] = keys.k;
    return {bf16_to_float(fetched.input), 0};
  }
};

struct ForwardRule : ValueLines {
  static constexpr bool kGoesBack = false;

  HB_DEVICE const DeltaRule& forward() const { return op; }

  HB_DEVICE Fetched fetch(int row, int head, int line) const {
    return {DeltaKeys::load(op, row, DeltaKeys::key_head_of(op.shape, head)),
            op.qkv.row<Bf16>(row)[2 * op.shape.key_width() + head * op.shape.value_dim + line]};
  }

  HB_DEVICE static TwoValues step(Lines& state, const Line (&vectors)[kVectors], const TwoValues& inputs,
                                  float beta, float decay) {
    const float2 errors = inputs.first - state.dot(vectors[1]) * decay;
    state.scale(decay);
    state.add(vectors[1], errors * beta);
    return {state.dot_terms(vectors[0]), Lines::as_terms(errors)};
  }

  HB_DEVICE void store(int row, int head, int line, float2 outputs) const {
    store_value(op.y, row, head * op.shape.value_dim + line, outputs.x);
    if (op.errors) op.errors.row<float>(row)[head * op.shape.value_dim + line] = outputs.y;
  }

  DeltaRule op;
};

/// A row of `work` holds the gradient of beta * error; each value head's d_q; its d_k; and its term of the
/// decay's sum.
struct Work {
  HB_DEVICE static int d_q(const DeltaShape& shape, int head) {
    return shape.value_width() + head * shape.key_dim;
  }
  HB_DEVICE static int d_k(const DeltaShape& shape, int head) { return d_q(shape, shape.value_heads + head); }
  HB_DEVICE static int decay_term(const DeltaShape& shape, int head) {
    return d_q(shape, 2 * shape.value_heads) + head;
  }
};

struct ValuesBack : ValueLines {
  static constexpr bool kGoesBack = true;

  HB_DEVICE const DeltaRule& forward() const { return op.forward; }

  HB_DEVICE Fetched fetch(int row, int head, int line) const {
    return {DeltaKeys::load(op.forward, row, DeltaKeys::key_head_of(op.forward.shape, head)),
            op.d_y.row<Bf16>(row)[head * op.forward.shape.value_dim + line]};
  }

  HB_DEVICE static TwoValues step(Lines& d_state, const Line (&vectors)[kVectors], const TwoValues& inputs,
                                  float beta, float decay) {
    d_state.add(vectors[0], inputs.first);
    const float2 d_updates = d_state.dot(vectors[1]);
    d_state.add(vectors[1], d_updates * -beta);
    d_state.scale(decay);
    return {Lines::as_terms(d_updates), {}};
  }

  HB_DEVICE void store(int row, int head, int line, float2 outputs) const {
    op.work.row<float>(row)[head * op.forward.shape.value_dim + line] = outputs.x;
  }

  DeltaRuleBackward op;
};

/// Its vectors are d_y, beta * error and d_v, and a line's inputs are its element of q and of k.
template <bool GoesBack>
struct KeyRule {
  static constexpr int kVectors = 3;
  static constexpr bool kGoesBack = GoesBack;
  static constexpr bool kHasKeyLines = true;

  HB_DEVICE const DeltaRule& forward() const { return op.forward; }

  struct Fetched {
    float4 errors;
    float4 d_update;
    uint2 d_y;
    DeltaKeys::Loaded keys;
    Bf16 q;
    Bf16 k;
  };

  HB_DEVICE Fetched fetch(int row, int head, int line) const {
    const DeltaRule& rule = op.forward;
    const int dim = rule.shape.value_dim;
    const int key_head = DeltaKeys::key_head_of(rule.shape, head);
    const Bf16* q = rule.qkv.row<Bf16>(row) + key_head * rule.shape.key_dim + line;
    return {load_wide(rule.errors, row, head * dim, dim),
            load_wide(op.work, row, head * dim, dim),
            load_narrow(op.d_y, row, head * dim, dim),
            DeltaKeys::load(rule, row, key_head),
            *q,
            q[rule.shape.key_width()]};
  }

  HB_DEVICE static float2 stage(const DeltaShape& shape, const Fetched& fetched, float beta,
                                float4 (&vectors)[kVectors]) {
    vectors[0] = widen(fetched.d_y);
    vectors[1] = fetched.errors * beta;
    vectors[2] = fetched.d_update * beta;
    const DeltaKeys keys(shape, fetched.keys);
    return {bf16_to_float(fetched.q) * keys.q_factor, bf16_to_float(fetched.k) * keys.k_factor};
  }

  /// A line's outputs are its element of d_q, and its part of d_k.
  HB_DEVICE static TwoValues step(Lines& lines, const Line (&vectors)[kVectors], const TwoValues& inputs,
                                  float /*beta*/, float decay) {
    if constexpr (GoesBack) {
      lines.add(vectors[0], inputs.first);
      const float2 d_k = lines.dot_terms(vectors[1]);
      lines.add(vectors[2], inputs.second * -1);
      lines.scale(decay);
      return {{}, d_k};
    } else {
      lines.scale(decay);
      const float2 d_k = lines.dot_terms(vectors[2]) * -1;
      lines.add(vectors[1], inputs.second);
      return {lines.dot_terms(vectors[0]), d_k};
    }
  }

  HB_DEVICE void store(int row, int head, int line, float2 outputs) const {
    float* work = op.work.row<float>(row) + line;
    float* d_k = work + Work::d_k(op.forward.shape, head);
    if constexpr (GoesBack) {
      *d_k = outputs.y;
    } else {
      atomicAdd(d_k, outputs.y);  // It has one writer, which this spares a wait for the load.
      work[Work::d_q(op.forward.shape, head)] = outputs.x;
    }
  }

  DeltaRuleBackward op;
};

/// From the scans' results to d_qkv, b's gradient and the decay's terms. A warp for each key head of each
/// row.
__global__ void gather_kernel(const __grid_constant__ DeltaRuleBackward op) {
  await_inputs();
  const DeltaRule& rule = op.forward;
  const DeltaShape& shape = rule.shape;
  const Index row = blockIdx.x;
  const int key_head = blockIdx.y * kWarps + warp_index();
  if (key_head >= shape.key_heads) return;
  const DeltaKeys keys(shape, DeltaKeys::load(rule, row, key_head));
  const int group = shape.value_heads / shape.key_heads;
  float4 d_q{};
  float4 d_k{};
  for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
    const int column = head * shape.value_dim;
    const float beta = sigmoid(DeltaGates::load(rule, row, head).x);
    const float4 d_v = load_wide(op.work, row, column, shape.value_dim) * beta;
    const float4 own_d_q = load_wide(op.work, row, Work::d_q(shape, head), shape.key_dim);
    const float4 v = widen(load_narrow(rule.qkv, row, 2 * shape.key_width() + column, shape.value_dim));
    d_q = fma4(own_d_q, 1, d_q);
    d_k = fma4(load_wide(op.work, row, Work::d_k(shape, head), shape.key_dim), 1, d_k);
    const float d_b = dot_in_warp(d_v, load_wide(rule.errors, row, column, shape.value_dim)) * (1 - beta);
    const float term = dot_in_warp(keys.q, own_d_q) - dot_in_warp(v, d_v);
    store_vector(op.d_qkv, row, 2 * shape.key_width() + column, shape.value_dim, d_v);
    if (lane_index() == 0) {
      store_value(op.d_gates, row, head, d_b);
      op.work.row<float>(row)[Work::decay_term(shape, head)] = term;
    }
  }
  d_q = fma4(keys.q, -dot_in_warp(d_q, keys.q) * static_cast<float>(shape.key_dim), d_q);
  d_k = fma4(keys.k, -dot_in_warp(d_k, keys.k), d_k);
  store_vector(op.d_qkv, row, key_head * shape.key_dim, shape.key_dim, d_q * keys.q_factor);
  store_vector(op.d_qkv, row, shape.key_width() + key_head * shape.key_dim, shape.key_dim,
               d_k * keys.k_factor);
}

/// Sums the decay's terms from each row to the end of its family. A warp for each head of each span, which
/// leaves its shares of the two parameters' gradients in `shares`: [spans, 2 * value_heads].
__global__ void decay_kernel(const __grid_constant__ DeltaRuleBackward op, const Directory* directory,
                             Tensor shares) {
  await_inputs();
  const DeltaShape& shape = op.forward.shape;
  const int head = blockIdx.y * kWarps + warp_index();
  if (head >= shape.value_heads) return;
  const Directory plan = *directory;
  const Span span = plan.spans[blockIdx.x];
  const Span last = plan.spans[end_of_family(plan, blockIdx.x) - 1];
  const auto term = [&](int row) -> double { return op.work.row<float>(row)[Work::decay_term(shape, head)]; };
  double later = 0;
  for (int row = span.first_row + span.rows + lane_index(); row < last.first_row + last.rows; row += kWarp)
    later += term(row);
  later = warp_reduce(later, Add{});
  float d_log_rate = 0;
  float d_step_bias = 0;
  for (int end = span.first_row + span.rows; end > span.first_row; end -= kWarp) {
    const int row = end - 1 - lane_index();
    const double sum = later + warp_prefix(row >= span.first_row ? term(row) : 0.0);
    later = __shfl_sync(kAllLanes, sum, kWarp - 1);
    if (row >= span.first_row) {
      const DeltaGates gates(op.forward, DeltaGates::load(op.forward, row, head), head);
      const float d_step = -static_cast<float>(sum) * gates.rate * sigmoid(gates.step);
      store_value(op.d_gates, row, shape.value_heads + head, d_step);
      d_log_rate += static_cast<float>(sum) * gates.log_decay;
      d_step_bias += d_step;
    }
  }
  d_log_rate = warp_reduce(d_log_rate, Add{});
  d_step_bias = warp_reduce(d_step_bias, Add{});
  if (lane_index() != 0) return;
  shares.row<float>(blockIdx.x)[head] = d_log_rate;
  shares.row<float>(blockIdx.x)[shape.value_heads + head] = d_step_bias;
}

}  // namespace

void enqueue(Context& context, const DeltaRule& op) { scan(context, ForwardRule{{}, op}, op); }

void enqueue(Context& context, const DeltaRuleBackward& op) {
  const AttentionSchedule& schedule = schedule_of(op.forward.batch);
  const Index heads = op.forward.shape.value_heads;
  const Index spans = std::ssize(schedule.spans);
  scan(context, ValuesBack{{}, op}, op.forward);
  scan(context, KeyRule<true>{op}, op.forward);
  scan(context, KeyRule<false>{op}, op.forward);
  context.launch(gather_kernel,
                 {dim3(op.d_y.rows, ceil_div(op.forward.shape.key_heads, kWarps)), kWarps * kWarp}, op);
  const Tensor shares = dense(context.scratch(4 * spans * 2 * heads), DType::kF32, spans, 2 * heads);
  context.launch(decay_kernel, {dim3(spans, ceil_div(heads, kWarps)), kWarps * kWarp}, op, schedule.directory,
                 shares);
  if (op.d_log_rate) add_column_sums(context, columns(shares, 0, heads), op.d_log_rate.row<float>());
  if (op.d_step_bias) add_column_sums(context, columns(shares, heads, heads), op.d_step_bias.row<float>());
}

}  // namespace halfbyte::cuda
