#include "backend/cuda/device/read_ahead.cuh"
#include "backend/cuda/device/rows.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

__global__ void add_norm_kernel(const __grid_constant__ AddNorm op, ReadAhead ahead) {
  if (ahead.has_block()) return ahead.run();
  const Index token = blockIdx.x;
  const Index cols = op.residual.cols;
  for_own_pieces(cols, [&](int /*piece*/, int col) { prefetch_line(op.weight.row<float>() + col); });
  await_inputs();
  float squares = 0;
  for_own_pieces(cols, [&](int piece, int col) {
    prefetch_to_l1(op.weight.row<float>() + col);
    Eight sum = Eight::load(op.residual.row<Bf16>(token) + col);
    if (op.branch) {
      const Eight branch = sum_branch(op.branch, token, col);
      sum = Eight::of([&](int i) { return sum[i] + branch[i]; }).rounded();
      sum.store(op.sum.row<Bf16>(token) + col);
    }
    row_cache()[piece] = sum.bits();
    squares = sum.dot(sum, squares);
  });
  const float inverse = op.gain / sqrtf(block_reduce(squares, Add{}) / static_cast<float>(cols) + op.epsilon);
  produce_row(op.y, op.quantized, cols, [&](int piece, int col) {
    const Eight sum = Eight::from(row_cache()[piece]);
    const Eight weight = Eight::load(op.weight.row<float>() + col);
    return Eight::of([&](int i) { return sum[i] * inverse * (weight[i] + op.weight_offset); });
  });
}

/// Each block takes every gridDim-th token, and leaves its share of d_weight in a row of `shares`.
/// Shared memory holds that share and the current token's d_y, in FP32.
__global__ void norm_backward_kernel(const __grid_constant__ NormBackward op, Tensor shares) {
  await_inputs();
  const Index cols = op.sum.cols;
  float* share = reinterpret_cast<float*>(row_cache());
  float* cached_d_y = share + cols;
  for_own_pieces(cols, [&](int /*piece*/, int col) { Eight{}.store(share + col); });
  for (Index token = blockIdx.x; token < op.sum.rows; token += gridDim.x) {
    float squares = 0;
    float along = 0;
    for_own_pieces(cols, [&](int /*piece*/, int col) {
      const Eight x = Eight::load(op.sum.row<Bf16>(token) + col);
      const Eight d_y = sum_branch(op.d_y, token, col);
      const Eight weight = Eight::load(op.weight.row<float>() + col);
      d_y.store(cached_d_y + col);
      squares = x.dot(x, squares);
      along = x.dot(Eight::of([&](int i) { return d_y[i] * (weight[i] + op.weight_offset); }), along);
    });
    const float inverse = 1.0F / sqrtf(block_reduce(squares, Add{}) / static_cast<float>(cols) + op.epsilon);
    const float pull = block_reduce(along, Add{}) * inverse * inverse / static_cast<float>(cols);
    for_own_pieces(cols, [&](int /*piece*/, int col) {
      const Eight x = Eight::load(op.sum.row<Bf16>(token) + col);
      const Eight d_y = Eight::load(cached_d_y + col);
      const Eight weight = Eight::load(op.weight.row<float>() + col);
      const Eight d_sum = Eight::load(op.d_sum.row<Bf16>(token) + col);
      const Eight so_far = Eight::load(share + col);
      Eight::of([&](int i) {
        return d_sum[i] + (d_y[i] * (weight[i] + op.weight_offset) - x[i] * pull) * inverse;
      }).store(op.d_sum.row<Bf16>(token) + col);
      Eight::of([&](int i) { return fmaf(d_y[i], x[i] * inverse, so_far[i]); }).store(share + col);
    });
  }
  for_own_pieces(cols, [&](int /*piece*/, int col) {
    Eight::load(share + col).store(shares.row<float>(blockIdx.x) + col);
  });
}

/// A block for each token.
__global__ void branch_backward_kernel(const __grid_constant__ BranchBackward op) {
  await_inputs();
  const Index token = blockIdx.x;
  const auto spread = [&](const Bf16* values, Bf16* d_values, float weight, float* d_weight) {
    float dot = 0;
    for (int col = lane_index() * Eight::kSize; col < op.d_sum.cols; col += kWarp * Eight::kSize) {
      const Eight stored = Eight::load(op.d_sum.row<Bf16>(token) + col);
      const Eight d_sum = Eight::of([&](int i) { return stored[i] * op.branch.multiplier; });
      dot = d_sum.dot(Eight::load(values + col), dot);
      Eight::of([&](int i) { return d_sum[i] * weight; }).store(d_values + col);
    }
    dot = warp_reduce(dot, Add{});
    if (d_weight != nullptr && lane_index() == 0) *d_weight = dot;
  };
  const Branch& branch = op.branch;
  const Branch& d = op.d_branch;
  const int slots = static_cast<int>(branch.positions.cols);
  for (int slot = warp_index(); slot < slots + (branch.direct ? 1 : 0); slot += blockDim.x / kWarp) {
    if (slot < slots) {
      const int row = branch.positions.row<int>(token)[slot];
      spread(branch.routed.row<Bf16>(row), d.routed.row<Bf16>(row), branch.weights.row<float>(token)[slot],
             d.weights.row<float>(token) + slot);
    } else if (branch.direct_weight) {
      spread(branch.direct.row<Bf16>(token), d.direct.row<Bf16>(token),
             *branch.direct_weight.row<float>(token), d.direct_weight.row<float>(token));
    } else {
      spread(branch.direct.row<Bf16>(token), d.direct.row<Bf16>(token), 1.0F, nullptr);
    }
  }
}

}  // namespace

void enqueue(Context& context, const AddNorm& op) {
  Grid grid = row_grid(op.residual.rows, op.residual.cols);
  const ReadAhead ahead(context, op.upcoming, grid);
  context.launch(add_norm_kernel, grid, op, ahead);
}

void enqueue(Context& context, const NormBackward& op) {
  constexpr Index kBlocksPerProcessor = 6;
  Grid grid = row_grid(std::min(op.sum.rows, kBlocksPerProcessor * context.processors()), op.sum.cols);
  grid.shared_bytes *= 4;
  const Tensor shares =
      dense(context.scratch(4 * grid.blocks.x * op.sum.cols), DType::kF32, grid.blocks.x, op.sum.cols);
  context.launch(norm_backward_kernel, grid, op, shares);
  if (op.d_weight) add_column_sums(context, shares, op.d_weight.row<float>());
}

void enqueue(Context& context, const BranchBackward& op) {
  const auto warps =
      static_cast<int>(std::min<Index>(op.branch.positions.cols + (op.branch.direct ? 1 : 0), 16));
  context.launch(branch_backward_kernel, {static_cast<unsigned>(op.d_sum.rows), warps * kWarp}, op);
}

}  // namespace halfbyte::cuda
