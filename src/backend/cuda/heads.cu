// Ops on one head at a time, which a warp takes: gating, and rotation in the shapes that rotary.cu lacks.

#include <algorithm>

#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/ops.h"
#include "core/check.h"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = 8;
static_assert(kWarp * Eight::kSize == gpu::kMaxHeadDim);

/// Calls `f(row, head)` for each that this warp has.
HB_DEVICE void for_own_heads(Index rows, int heads, auto f) {
  for (Index index = thread_in_grid() / kWarp; index < rows * heads; index += threads_in_grid() / kWarp)
    f(index / heads, static_cast<int>(index % heads));
}

Grid head_grid(const Context& context, Index heads) {
  constexpr Index kBlocksPerProcessor = 8;
  return {
      static_cast<unsigned>(std::min(ceil_div(heads, kWarps), kBlocksPerProcessor * context.processors())),
      kWarps * kWarp};
}

/// A row for each warp's share of a norm's gradient.
Tensor take_shares(Context& context, const Grid& grid, Index dim) {
  const Index warps = Index{grid.blocks.x} * kWarps;
  return dense(context.scratch(4 * warps * dim), DType::kF32, warps, dim);
}

HB_DEVICE int own_column() { return lane_index() * Eight::kSize; }

/// A lane's eight values of a head, which are zeros beyond its end.
template <typename T>
HB_DEVICE Eight load_head(const T* head, int dim) {
  return own_column() < dim ? Eight::load(head + own_column()) : Eight{};
}

template <typename T>
HB_DEVICE void store_head(T* head, int dim, const Eight& values) {
  if (own_column() < dim) values.store(head + own_column());
}

HB_DEVICE float mean_product(const Eight& a, const Eight& b, int dim) {
  return warp_reduce(a.dot(b, 0), Add{}) / static_cast<float>(dim);
}

/// An RMS norm over a head, or nothing if there are no weights.
class HeadNorm {
 public:
  HB_DEVICE HeadNorm(const Tensor& weight, float offset, float epsilon, int dim)
      : is_present_(static_cast<bool>(weight)), epsilon_(epsilon), dim_(dim) {
    const Eight stored = is_present_ ? load_head(weight.row<float>(), dim) : Eight{};
    weight_ = Eight::of([&](int i) { return stored[i] + offset; });
  }

  HB_DEVICE Eight forward(const Eight& x) const {
    if (!is_present_) return x;
    const float inverse = inverse_of(x);
    return Eight::of([&](int i) { return x[i] * inverse * weight_[i]; });
  }

  /// Returns the gradient of x, and adds to `share` of the weights'.
  HB_DEVICE Eight backward(const Eight& x, const Eight& d_y, Eight& share) const {
    if (!is_present_) return d_y;
    const float inverse = inverse_of(x);
    share = Eight::of([&](int i) { return fmaf(d_y[i], x[i] * inverse, share[i]); });
    const Eight d = Eight::of([&](int i) { return d_y[i] * weight_[i]; });
    const float pull = mean_product(d, x, dim_) * inverse * inverse;
    return Eight::of([&](int i) { return (d[i] - x[i] * pull) * inverse; });
  }

 private:
  HB_DEVICE float inverse_of(const Eight& x) const {
    return 1.0F / sqrtf(mean_product(x, x, dim_) + epsilon_);
  }

  bool is_present_;
  float epsilon_;
  int dim_;
  Eight weight_;
};

/// Lanes find their values' partners through shared memory. A `direction` of -1 is the backward of +1.
HB_DEVICE Eight rotated(const Eight& x, const Tensor& rotary, Index row, float direction) {
  __shared__ __align__(16) float of_warp[kWarps][gpu::kMaxHeadDim];
  float* head = of_warp[warp_index()];
  const float* factors = rotary.row<float>(row);
  const int pairs = static_cast<int>(rotary.cols) / 2;
  __syncwarp();
  x.store(head + own_column());
  __syncwarp();
  return Eight::of([&](int i) {
    const int col = own_column() + i;
    if (col >= 2 * pairs) return x[i];
    const int pair = col < pairs ? col : col - pairs;
    const float partner = col < pairs ? -head[col + pairs] : head[pair];
    return x[i] * factors[pair] + partner * (direction * factors[pairs + pair]);
  });
}

__global__ void rotate_any_kernel(const __grid_constant__ RotateAndStore op) {
  await_inputs();
  const AttentionShape& shape = op.batch.shape;
  const int dim = shape.head_dim;
  for_own_heads(op.qkv.rows, shape.heads + 2 * shape.kv_heads, [&](Index row, int head) {
    const int kv_head = head - shape.heads;
    const bool is_value = kv_head >= shape.kv_heads;
    const int slot = *op.batch.slots.row<int>(row);
    Eight x = load_head(op.qkv.row<Bf16>(row) + op.column_of(head), dim);
    if (!is_value) {
      const HeadNorm norm(kv_head < 0 ? op.query_norm : op.key_norm, op.norm_offset, op.epsilon, dim);
      x = rotated(norm.forward(x), op.rotary, row, 1);
    }
    store_head(kv_head < 0 ? op.queries.row<Bf16>(row) + head * dim
               : is_value  ? kv_row(op.kv.values, op.kv, kv_head - shape.kv_heads, slot)
                           : kv_row(op.kv.keys, op.kv, kv_head, slot),
               dim, x);
  });
}

/// For `heads` heads of each row, from `first_head` on.
__global__ void rotate_any_backward_kernel(const __grid_constant__ RotateBackward op, int first_head,
                                           int heads, Tensor weight, Tensor shares) {
  await_inputs();
  const RotateAndStore& forward = op.forward;
  const AttentionShape& shape = forward.batch.shape;
  const int dim = shape.head_dim;
  const HeadNorm norm(weight, forward.norm_offset, forward.epsilon, dim);
  Eight share{};
  for_own_heads(op.d_qkv.rows, heads, [&](Index row, int member) {
    const int head = first_head + member;
    Eight d = load_head(op.d_qkv.row<Bf16>(row) + head * dim, dim);
    if (head < shape.heads + shape.kv_heads) {
      d = norm.backward(load_head(forward.qkv.row<Bf16>(row) + forward.column_of(head), dim),
                        rotated(d, forward.rotary, row, -1), share);
    }
    store_head((forward.has_gates ? op.d_gated : op.d_qkv).row<Bf16>(row) + forward.column_of(head), dim, d);
  });
  store_head(shares.row<float>(thread_in_grid() / kWarp), dim, share);
}

__global__ void gate_kernel(const __grid_constant__ GateHeads op) {
  await_inputs();
  const int dim = op.head_dim;
  const HeadNorm norm(op.norm, kNoOffset, op.epsilon, dim);
  for_own_heads(op.x.rows, static_cast<int>(op.x.cols) / dim, [&](Index row, int head) {
    const Eight gate = load_head(op.gate.row<Bf16>(row) + head * op.gate_stride, dim);
    const Eight x = norm.forward(load_head(op.x.row<Bf16>(row) + head * dim, dim));
    store_head(op.y.row<Bf16>(row) + head * dim, dim, Eight::of([&](int i) {
                 return x[i] * (op.norm ? gate[i] * sigmoid(gate[i]) : sigmoid(gate[i]));
               }));
  });
}

__global__ void gate_backward_kernel(const __grid_constant__ GateHeadsBackward op, Tensor shares) {
  await_inputs();
  const GateHeads& forward = op.forward;
  const int dim = forward.head_dim;
  const HeadNorm norm(forward.norm, kNoOffset, forward.epsilon, dim);
  Eight share{};
  for_own_heads(op.d_y.rows, static_cast<int>(op.d_y.cols) / dim, [&](Index row, int head) {
    const Eight gate = load_head(forward.gate.row<Bf16>(row) + head * forward.gate_stride, dim);
    const Eight x = load_head(forward.x.row<Bf16>(row) + head * dim, dim);
    const Eight d_y = load_head(op.d_y.row<Bf16>(row) + head * dim, dim);
    const Eight normed = norm.forward(x);
    const Eight open = Eight::of([&](int i) { return sigmoid(gate[i]); });
    store_head(op.d_gate.row<Bf16>(row) + head * forward.gate_stride, dim, Eight::of([&](int i) {
                 return d_y[i] * normed[i] * (forward.norm ? silu_slope(gate[i]) : open[i] * (1 - open[i]));
               }));
    const Eight d_normed =
        Eight::of([&](int i) { return d_y[i] * (forward.norm ? gate[i] * open[i] : open[i]); });
    store_head(op.d_y.row<Bf16>(row) + head * dim, dim, norm.backward(x, d_normed, share));
  });
  store_head(shares.row<float>(thread_in_grid() / kWarp), dim, share);
}

}  // namespace

void rotate_any(Context& context, const RotateAndStore& op) {
  const AttentionShape& shape = op.batch.shape;
  require(!op.kv.is_int8, "on a GPU, INT8 keys and values need plain heads of at most ", kNarrowHeadDim,
          " values; set recipe.kv_format to bf16");
  context.launch(rotate_any_kernel, head_grid(context, op.qkv.rows * (shape.heads + 2 * shape.kv_heads)), op);
}

void rotate_any(Context& context, const RotateBackward& op) {
  const AttentionShape& shape = op.forward.batch.shape;
  const auto run = [&](int first_head, int heads, const Tensor& norm, const Tensor& d_norm) {
    const Grid grid = head_grid(context, op.d_qkv.rows * heads);
    const Tensor shares = take_shares(context, grid, shape.head_dim);
    context.launch(rotate_any_backward_kernel, grid, op, first_head, heads, norm, shares);
    if (d_norm) add_column_sums(context, shares, d_norm.row<float>());
  };
  run(0, shape.heads, op.forward.query_norm, op.d_query_norm);
  run(shape.heads, 2 * shape.kv_heads, op.forward.key_norm, op.d_key_norm);
}

void enqueue(Context& context, const GateHeads& op) {
  context.launch(gate_kernel, head_grid(context, op.x.size() / op.head_dim), op);
}

void enqueue(Context& context, const GateHeadsBackward& op) {
  const Grid grid = head_grid(context, op.d_y.size() / op.forward.head_dim);
  const Tensor shares = take_shares(context, grid, op.forward.head_dim);
  context.launch(gate_backward_kernel, grid, op, shares);
  if (op.d_norm) add_column_sums(context, shares, op.d_norm.row<float>());
}

}  // namespace halfbyte::cuda
