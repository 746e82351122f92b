// The gated delta rule. A stored state is [value head, value, key]. Backward is three scans, since a scan can
// sum only along its lines: one back for the values' gradients, then one back and one forth for the keys' and
// the queries'.

#include "backend/cuda/device/delta_scan.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = 4;

struct ForwardRule {
  static constexpr int kVectors = 2;
  static constexpr bool kGoesBack = false;
  static constexpr bool kHasKeyLines = false;

  HB_DEVICE const DeltaRule& forward() const { return op; }

  HB_DEVICE float2 stage(int row, int head, int line, float /*beta*/, float4 (&vectors)[kVectors]) const {
    const float v = load_value(op.qkv, row, 2 * op.shape.key_width() + head * op.shape.value_dim + line);
    const DeltaKeys keys(op, row, DeltaKeys::key_head_of(op.shape, head));
    vectors[0] = keys.q;
    vectors[1] = keys.k;
    return {v, 0};
  }

  HB_DEVICE static float2 step(Line& state, const Line (&vectors)[kVectors], float2 inputs, float beta,
                               float decay) {
    const float error = inputs.x - state.dot(vectors[1]) * decay;
    state.scale(decay);
    state.add(vectors[1], beta * error);
    return {state.dot(vectors[0]), error};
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

struct ValuesBack {
  static constexpr int kVectors = 2;
  static constexpr bool kGoesBack = true;
  static constexpr bool kHasKeyLines = false;

  HB_DEVICE const DeltaRule& forward() const { return op.forward; }

  HB_DEVICE float2 stage(int row, int head, int line, float /*beta*/, float4 (&vectors)[kVectors]) const {
    const float d_y = load_value(op.d_y, row, head * op.forward.shape.value_dim + line);
    const DeltaKeys keys(op.forward, row, DeltaKeys::key_head_of(op.forward.shape, head));
    vectors[0] = keys.q;
    vectors[1] = keys.k;
    return {d_y, 0};
  }

  HB_DEVICE static float2 step(Line& d_state, const Line (&vectors)[kVectors], float2 inputs, float beta,
                               float decay) {
    d_state.add(vectors[0], inputs.x);
    const float d_update = d_state.dot(vectors[1]);
    d_state.add(vectors[1], -beta * d_update);
    d_state.scale(decay);
    return {d_update, 0};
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

  HB_DEVICE float2 stage(int row, int head, int line, float beta, float4 (&vectors)[kVectors]) const {
    const DeltaRule& rule = op.forward;
    const int dim = rule.shape.value_dim;
    vectors[0] = load_vector(op.d_y, row, head * dim, dim);
    vectors[1] = load_vector(rule.errors, row, head * dim, dim) * beta;
    vectors[2] = load_vector(op.work, row, head * dim, dim) * beta;
    const DeltaKeys keys(rule, row, DeltaKeys::key_head_of(rule.shape, head));
    return {load_value(rule.qkv, row, keys.q_column + line) * keys.q_factor,
            load_value(rule.qkv, row, keys.k_column + line) * keys.k_factor};
  }

  /// Returns the line's element of d_q, and its part of d_k.
  HB_DEVICE static float2 step(Line& line, const Line (&vectors)[kVectors], float2 inputs, float /*beta*/,
                               float decay) {
    if constexpr (GoesBack) {
      line.add(vectors[0], inputs.x);
      const float d_k = line.dot(vectors[1]);
      line.add(vectors[2], -inputs.y);
      line.scale(decay);
      return {0, d_k};
    } else {
      line.scale(decay);
      const float d_k = -line.dot(vectors[2]);
      line.add(vectors[1], inputs.y);
      return {line.dot(vectors[0]), d_k};
    }
  }

  HB_DEVICE void store(int row, int head, int line, float2 outputs) const {
    float* work = op.work.row<float>(row) + line;
    float& d_k = work[Work::d_k(op.forward.shape, head)];
    d_k = GoesBack ? outputs.y : d_k + outputs.y;
    if constexpr (!GoesBack) work[Work::d_q(op.forward.shape, head)] = outputs.x;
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
  const DeltaKeys keys(rule, row, key_head);
  const int group = shape.value_heads / shape.key_heads;
  float4 d_q{};
  float4 d_k{};
  for (int head = key_head * group; head < (key_head + 1) * group; ++head) {
    const int column = head * shape.value_dim;
    const float beta = DeltaGates(rule, row, head).beta;
    const float4 d_v = load_vector(op.work, row, column, shape.value_dim) * beta;
    const float4 own_d_q = load_vector(op.work, row, Work::d_q(shape, head), shape.key_dim);
    const float4 v = load_vector(rule.qkv, row, 2 * shape.key_width() + column, shape.value_dim);
    d_q = fma4(own_d_q, 1, d_q);
    d_k = fma4(load_vector(op.work, row, Work::d_k(shape, head), shape.key_dim), 1, d_k);
    const float d_b = dot_in_warp(d_v, load_vector(rule.errors, row, column, shape.value_dim)) * (1 - beta);
    const float term = dot_in_warp(keys.q, own_d_q) - dot_in_warp(v, d_v);
    store_vector(op.d_qkv, row, 2 * shape.key_width() + column, shape.value_dim, d_v);
    if (lane_index() == 0) {
      store_value(op.d_gates, row, head, d_b);
      op.work.row<float>(row)[Work::decay_term(shape, head)] = term;
    }
  }
  d_q = fma4(keys.q, -dot_in_warp(d_q, keys.q) * static_cast<float>(shape.key_dim), d_q);
  d_k = fma4(keys.k, -dot_in_warp(d_k, keys.k), d_k);
  store_vector(op.d_qkv, row, keys.q_column, shape.key_dim, d_q * keys.q_factor);
  store_vector(op.d_qkv, row, keys.k_column, shape.key_dim, d_k * keys.k_factor);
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
      const DeltaGates gates(op.forward, row, head);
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

void enqueue(Context& context, const DeltaRule& op) { scan(context, ForwardRule{op}, op); }

void enqueue(Context& context, const DeltaRuleBackward& op) {
  const AttentionSchedule& schedule = schedule_of(op.forward.batch);
  const Index heads = op.forward.shape.value_heads;
  const Index spans = std::ssize(schedule.spans);
  scan(context, ValuesBack{op}, op.forward);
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
