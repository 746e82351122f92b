// These read and write host memory where it lies: the link is full in both directions, with no staging.

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

__global__ void convert_kernel(const __grid_constant__ Convert op) {
  await_inputs();
  for (Index index = thread_in_grid(); index < op.from.values.size() / 4; index += threads_in_grid()) {
    op.to.store(index, op.from.load(index));
  }
}

__global__ void lean_update_kernel(const __grid_constant__ LeanUpdate op) {
  await_inputs();
  const Index fours = op.gradient.size() / 4;
  for (Index index = thread_in_grid(); index < round_up(fours, kWarp); index += threads_in_grid()) {
    const Four<float> first = index < fours ? op.advance(index) : Four<float>{};
    const float own = fmaxf(fmaxf(fabsf(first[0]), fabsf(first[1])), fmaxf(fabsf(first[2]), fabsf(first[3])));
    const float amax = warp_reduce<LeanUpdate::kFoursInBlock>(own, Max{});
    __syncwarp();  // The block's old scale has been read.
    if (index < fours) op.keep_first(index, first, amax);
  }
}

__global__ void widen_int8_kernel(const __grid_constant__ WidenInt8 op) {
  await_inputs();
  for (Index index = thread_in_grid(); index < op.y.size() / 4; index += threads_in_grid()) op.widen(index);
}

HB_DEVICE Four<float> squares_at(const UpdateFactors& op, Index row, Index four) {
  Four<float> values = Floats{op.gradient}.load(row * (op.gradient.cols / 4) + four);
  HB_UNROLL
  for (float& value : values.values)
    value = (value * op.rule.gradient_scale) * (value * op.rule.gradient_scale);
  return values;
}

/// A warp for each row.
__global__ void row_factors_kernel(const __grid_constant__ UpdateFactors op) {
  await_inputs();
  for (Index row = thread_in_grid() / kWarp; row < op.gradient.rows; row += threads_in_grid() / kWarp) {
    float sum = 0;
#pragma unroll 4
    for (Index four = lane_index(); four < op.gradient.cols / 4; four += kWarp) {
      const Four<float> squares = squares_at(op, row, four);
      sum += (squares[0] + squares[1]) + (squares[2] + squares[3]);
    }
    sum = warp_reduce(sum, Add{});
    float& running = op.factors.rows.row<float>()[row];
    if (lane_index() == 0) running = op.blend(running, sum, op.gradient.cols);
  }
}

/// A block for each 128 columns of each expert, whose warps take turns at the rows. The first also takes the
/// mean of the rows' factors.
__global__ void __launch_bounds__(kWarp* kWarp)
    column_factors_kernel(const __grid_constant__ UpdateFactors op) {
  __shared__ Four<float> of_warp[kWarp][kWarp];
  await_inputs();
  const Factors& factors = op.factors;
  const Index expert = blockIdx.y;
  const Index rows = factors.rows.cols;
  const Index four = Index{blockIdx.x} * kWarp + lane_index();
  Four<float> sums{};
#pragma unroll 4
  for (Index row = warp_index(); row < rows && four < op.gradient.cols / 4; row += kWarp) {
    const Four<float> squares = squares_at(op, expert * rows + row, four);
    sums = {{sums[0] + squares[0], sums[1] + squares[1], sums[2] + squares[2], sums[3] + squares[3]}};
  }
  of_warp[warp_index()][lane_index()] = sums;
  __syncthreads();
  if (const Index col = Index{blockIdx.x} * 4 * kWarp + threadIdx.x;
      threadIdx.x < 4 * kWarp && col < op.gradient.cols) {
    float sum = 0;
    for (const auto& fours : of_warp) sum += fours[threadIdx.x / 4][threadIdx.x % 4];
    float& running = factors.columns.row<float>(expert)[col];
    running = op.blend(running, sum, rows);
  }
  if (blockIdx.x > 0) return;
  float total = 0;
  for (Index row = threadIdx.x; row < rows; row += blockDim.x) total += factors.rows.row<float>(expert)[row];
  *factors.means.row<float>(expert) = block_reduce(total, Add{}) / static_cast<float>(rows);
}

}  // namespace

void enqueue(Context& context, const Convert& op) {
  context.launch(convert_kernel, context.strided(op.from.values.size() / 4), op);
}

void enqueue(Context& context, const LeanUpdate& op) {
  context.launch(lean_update_kernel, context.strided(op.gradient.size() / 4), op);
}

void enqueue(Context& context, const WidenInt8& op) {
  context.launch(widen_int8_kernel, context.strided(op.y.size() / 4), op);
}

void enqueue(Context& context, const UpdateFactors& op) {
  context.launch(row_factors_kernel, context.strided(op.gradient.rows * kWarp), op);
  context.launch(column_factors_kernel,
                 {dim3(ceil_div(op.gradient.cols, 4 * kWarp), op.factors.rows.rows), kWarp * kWarp}, op);
}

}  // namespace halfbyte::cuda
