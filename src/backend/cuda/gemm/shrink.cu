// The first product of low-rank adapters. The second is part of the linear's own kernel.

#include <algorithm>

#include "backend/cuda/gemm/split_sum.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

struct Rows {
  int expert;
  int first;
  int end;
};

/// Expert e's blocks start at offsets[e] / `size` + e, which leaves each room for its rows with no prefix
/// sum.
HB_DEVICE Rows rows_of_block(const Shrink& op, int size) {
  const int block = static_cast<int>(blockIdx.x);
  if (!op.offsets) return {0, block * size, static_cast<int>(op.factors.factors[0].thin.rows)};
  const int* offsets = op.offsets.row<int>();
  const int experts = static_cast<int>(op.offsets.rows) - 1;
  int expert = -1;
  for (int first = 0; first < experts; first += blockDim.x) {
    const int own = first + static_cast<int>(threadIdx.x);
    expert += __syncthreads_count(own < experts && offsets[own] / size + own <= block);
  }
  return {expert, offsets[expert] + (block - offsets[expert] / size - expert) * size, offsets[expert + 1]};
}

template <int Eights>
__global__ void __launch_bounds__(SplitSum<Eights>::kMostWarps* kWarp)
    shrink_kernel(const __grid_constant__ Shrink op) {
  const LowRank::Factor& factor = op.factors.factors[blockIdx.z];
  const auto rank = static_cast<int>(factor.thin.cols);
  const auto width = static_cast<int>(factor.weight.cols);
  const int first_output = blockIdx.y * SplitSum<Eights>::kOutputs;
  const int outputs = min(rank - first_output, SplitSum<Eights>::kOutputs);
  if (!op.offsets && blockIdx.x == 0 && static_cast<int>(threadIdx.x) < outputs)
    prefetch_to_l2(factor.weight.row<Bf16>(first_output + threadIdx.x), 2 * width);
  await_inputs();
  const Rows rows = rows_of_block(op, 8 * Eights);
  if (outputs <= 0 || rows.first >= rows.end) return;
  const Bf16* upper = factor.weight.row<Bf16>(rows.expert * rank + first_output + lane_index() / 4);
  const Bf16* lower = upper + (outputs > 8 ? 8 * width : 0);
  const Bf16* tokens[Eights];
  HB_UNROLL
  for (int eight = 0; eight < Eights; ++eight) {
    const int row = min(rows.first + 8 * eight + lane_index() / 4, rows.end - 1);
    tokens[eight] = op.x.row<Bf16>(op.source ? op.source.row<int>()[row] : row) + factor.first;
  }
  SplitSum<Eights> sum;
#pragma unroll(Eights == 1 ? 4 : 2)
  for (int square = warp_index(); square < ceil_div(width, kSquare); square += blockDim.x / kWarp) {
    const Run upper_run = Run::load(upper, width, square);
    const Run lower_run = Run::load(lower, width, square);
    HB_UNROLL
    for (int eight = 0; eight < Eights; ++eight)
      sum.add(eight, upper_run, lower_run, Run::load(tokens[eight], width, square));
  }
  sum.finish([&](int token, int output, float total) {
    if (rows.first + token < rows.end && output < outputs)
      factor.thin.row<Bf16>(rows.first + token)[first_output + output] = narrow(total * factor.multiplier);
  });
}

}  // namespace

void enqueue(Context& context, const Shrink& op) {
  constexpr Index kWarpTerms = 256;
  Index rank = 0;
  Index width = 0;
  for (const LowRank::Factor& factor : op.factors) {
    rank = std::max(rank, factor.thin.cols);
    width = std::max(width, factor.weight.cols);
  }
  const Index rows = op.factors.factors[0].thin.rows;
  if (rows == 0) return;
  const Index experts = op.offsets ? op.offsets.rows - 1 : 1;
  const bool is_large = rows > (op.offsets ? 32 * experts : 512);
  const Index size = is_large ? 32 : 8;
  const Index blocks = op.offsets ? rows / size + experts : ceil_div(rows, size);
  const auto warps = static_cast<int>(std::min<Index>(ceil_div(width, kWarpTerms), SplitSum<1>::kMostWarps));
  context.launch(is_large ? shrink_kernel<4> : shrink_kernel<1>,
                 {dim3(blocks, ceil_div(rank, SplitSum<1>::kOutputs), op.factors.count), warps * kWarp}, op);
}

}  // namespace halfbyte::cuda
