// Sums and maxima over whole tensors.

#include <algorithm>

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;

/// A block for each 32 columns, whose warps take turns at the rows.
__global__ void column_sums_kernel(Tensor x, float* total) {
  __shared__ float of_warp[kWarp][kWarp + 1];
  await_inputs();
  const Index first = Index{blockIdx.x} * kWarp;
  float sum = 0;
  if (first + lane_index() < x.cols) {
#pragma unroll 8
    for (Index row = warp_index(); row < x.rows; row += kWarp)
      sum += load_value(x, row, first + lane_index());
  }
  of_warp[warp_index()][lane_index()] = sum;
  __syncthreads();
  sum = warp_reduce(of_warp[lane_index()][warp_index()], Add{});
  if (lane_index() == 0 && first + warp_index() < x.cols) total[first + warp_index()] += sum;
}

/// Magnitudes sort as their bits do, so an integer maximum serves, in any order.
__global__ void amax_kernel(Tensor x, Index rows_each, float* amax) {
  await_inputs();
  float largest = 0;
  for (Index row = Index{blockIdx.y} * (kThreads / kWarp) + warp_index(); row < rows_each;
       row += gridDim.y * (kThreads / kWarp)) {
#pragma unroll 4
    for (Index col = lane_index() * Eight::kSize; col < x.cols; col += kWarp * Eight::kSize) {
      largest = Eight::load_ragged(x, blockIdx.x * rows_each + row, col).amax(largest);
    }
  }
  largest = block_reduce(largest, MaxOrNan{});
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<std::uint32_t*>(amax + blockIdx.x), to_bits(largest));
}

__global__ void squares_kernel(Tensor x, double* of_block) {
  await_inputs();
  const Tensor flat{x.data, x.dtype, 1, x.size(), 0};
  double total = 0;
  for (Index col = thread_in_grid() * Eight::kSize; col < flat.cols;
       col += threads_in_grid() * Eight::kSize) {
    const Eight values = Eight::load_ragged(flat, 0, col);
    HB_UNROLL
    for (const double value : values.v) total = fma(value, value, total);
  }
  total = block_reduce(total, Add{});
  if (threadIdx.x == 0) of_block[blockIdx.x] = total;
}

__global__ void add_up_kernel(const double* values, int count, double* total) {
  await_inputs();
  const double sum = block_reduce(threadIdx.x < count ? values[threadIdx.x] : 0.0, Add{});
  if (threadIdx.x == 0) *total += sum;
}

/// A block for each row of x; the first of a run does the whole run's work.
__global__ void scatter_add_kernel(const __grid_constant__ ScatterAdd op) {
  await_inputs();
  const int* targets = op.targets.row<int>();
  const Index first = blockIdx.x;
  const int target = targets[first];
  if (first > 0 && targets[first - 1] == target) return;
  Index end = first + 1;
  while (end < op.targets.rows && targets[end] == target) ++end;
  const Index col = Index{blockIdx.y} * blockDim.x + threadIdx.x;
  if (col >= op.x.cols) return;
  float sum = 0;
#pragma unroll 4
  for (Index index = first; index < end; ++index)
    sum += load_value(op.x, op.order ? *op.order.row<int>(index) : index, col);
  store_value(op.y, target, col, load_value(op.y, target, col) + sum * op.multiplier);
}

}  // namespace

void add_column_sums(Context& context, const Tensor& x, float* total) {
  context.launch(column_sums_kernel, {static_cast<unsigned>(ceil_div(x.cols, kWarp)), kWarp * kWarp}, x,
                 total);
}

void find_amax(Context& context, const Tensor& x, Index rows_each, float* amax) {
  constexpr Index kMostBlocks = 4096;
  const Index count = x.rows / rows_each;
  check(cudaMemsetAsync(amax, 0, count * sizeof(float), context.stream()), "clear memory");
  const Index blocks_each = std::min(ceil_div(rows_each, kThreads / kWarp), ceil_div(kMostBlocks, count));
  context.launch(amax_kernel, {dim3(count, blocks_each), kThreads}, x, rows_each, amax);
}

void enqueue(Context& context, const SumSquares& op) {
  constexpr int kMostBlocks = 1024;
  const auto blocks =
      static_cast<int>(std::min<Index>(ceil_div(op.x.size(), kThreads * Eight::kSize), kMostBlocks));
  auto* of_block = static_cast<double*>(context.scratch(blocks * sizeof(double)));
  context.launch(squares_kernel, {static_cast<unsigned>(blocks), kThreads}, op.x, of_block);
  context.launch(add_up_kernel, {1, kMostBlocks}, of_block, blocks, op.total.row<double>());
}

void enqueue(Context& context, const ScatterAdd& op) {
  context.launch(scatter_add_kernel, {dim3(op.targets.rows, ceil_div(op.x.cols, kThreads)), kThreads}, op);
}

}  // namespace halfbyte::cuda
