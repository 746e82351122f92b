// The first product of low-rank adapters. The second is part of the linear's own kernel.

#include <algorithm>

#include "backend/cuda/gemm/split_sum.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

/// A block's rows and outputs, at most. Lanes beyond them repeat the last.
struct Share {
  int rows;
  int outputs;
};

struct Rows {
  int expert;
  int first;
  int end;
};

/// Expert e's blocks start at offsets[e] / `size` + e, which leaves each room for its rows with no prefix
/// sum.
HB_DEVICE Rows rows_of_block(const Shrink& op, int size) {
  const int block = static_cast<int>(blockIdx.x);
  if (!op.offsets)
    return {0, block * size, min((block + 1) * size, static_cast<int>(op.factors.factors[0].thin.rows))};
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
__global__ void __launch_bounds__(SplitSum<Eights>::kMostWarps* kWarp, 1)
    shrink_kernel(const __grid_constant__ Shrink op, Share share) {
  const LowRank::Factor& factor = op.factors.factors[blockIdx.z];
  const auto rank = static_cast<int>(factor.thin.cols);
  const auto width = static_cast<int>(factor.weight.cols);
  const int first_output = blockIdx.y * share.outputs;
  const int outputs = min(rank - first_output, share.outputs);
  if (!op.offsets && blockIdx.x == 0 && static_cast<int>(threadIdx.x) < outputs)
    prefetch_to_l2(factor.weight.row<Bf16>(first_output + threadIdx.x), 2 * width);
  await_then_admit();
  const Rows rows = rows_of_block(op, share.rows);
  if (outputs <= 0 || rows.first >= rows.end) return;
  const auto weights_of = [&](int output) {
    return factor.weight.row<Bf16>(rows.expert * rank + first_output + min(output, outputs - 1));
  };
  const Bf16* upper = weights_of(lane_index() / 4);
  const Bf16* lower = weights_of(lane_index() / 4 + 8);
  const Bf16* tokens[Eights];
  HB_UNROLL
  for (int eight = 0; eight < Eights; ++eight) {
    const int row = min(rows.first + 8 * eight + lane_index() / 4, rows.end - 1);
    tokens[eight] = op.x.row<Bf16>(op.source ? op.source.row<int>()[row] : row) + factor.first;
  }
  SplitSum<Eights> sum;
#pragma unroll 1
  for (int first = warp_index(); first < ceil_div(width, kSquare); first = sum.add(first, tokens, width))
    sum.load_weights(
        first, [&](int square, int half) { return Run::load(half == 0 ? upper : lower, width, square); });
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
  // A few blocks would each have a wide input's worth to read, and crowd out the product beside them.
  const bool is_few = !op.offsets && rows <= 16;
  const Share share = is_few ? Share{4, 4} : Share{is_large ? 32 : 8, SplitSum<1>::kOutputs};
  const Index blocks = op.offsets ? rows / share.rows + experts : ceil_div(rows, share.rows);
  const auto warps = static_cast<int>(std::min<Index>(ceil_div(width, kWarpTerms), SplitSum<1>::kMostWarps));
  context.launch(is_large ? shrink_kernel<4> : shrink_kernel<1>,
                 {dim3(blocks, ceil_div(rank, share.outputs), op.factors.count), warps * kWarp}, op, share);
  context.mark_shrink();
}

}  // namespace halfbyte::cuda
