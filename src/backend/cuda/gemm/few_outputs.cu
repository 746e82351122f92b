// A product such as a router's.

#include "backend/cuda/gemm/product.h"
#include "backend/cuda/gemm/split_sum.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = SplitSum<1>::kMostWarps;
constexpr int kOutputs = SplitSum<1>::kOutputs;

/// A lane's weights for 16 outputs, as `SplitSum` loads them.
struct WeightRuns {
  HB_DEVICE Run operator()(int square, int half) const {
    const int output = first_output + lane_index() / 4 + 8 * half;
    const std::byte* panel = square_at(weight, 0, output / kSquare, min(square, squares_across(weight) - 1));
    const auto piece = [&](int index) {
      return *reinterpret_cast<const uint4*>(panel +
                                             piece_offset(output % kSquare, lane_index() % 4 * 2 + index));
    };
    return {{piece(0), piece(1)}};
  }

  const Matrix& weight;
  int first_output;
};

template <int Eights>
HB_DEVICE void find_tokens(const Bf16* (&tokens)[Eights], const Product& product) {
  HB_UNROLL
  for (int eight = 0; eight < Eights; ++eight) {
    const int row = min((static_cast<int>(blockIdx.x) * Eights + eight) * 8 + lane_index() / 4,
                        static_cast<int>(product.y.rows) - 1);
    tokens[eight] = product.x.row<Bf16>(product.source ? product.source[row] : row);
  }
}

HB_DEVICE void store(const Product& product, int token, int output, float total) {
  if (token < product.y.rows && output < product.y.cols)
    store_value(product.y, token, output, product.bias ? total + product.bias[output] : total);
}

template <int Eights>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    few_outputs_kernel(const __grid_constant__ Product product) {
  const WeightRuns weights{product.weight, static_cast<int>(blockIdx.y) * kOutputs};
  SplitSum<Eights> sum;
  sum.load_weights(warp_index(), weights);
  await_inputs();
  const Bf16* tokens[Eights];
  find_tokens(tokens, product);
#pragma unroll 1
  for (int first = warp_index();
       (first = sum.add(first, tokens, static_cast<int>(product.x.cols))) < squares_across(product.weight);)
    sum.load_weights(first, weights);
  sum.finish([&](int token, int output, float total) {
    store(product, blockIdx.x * Eights * 8 + token, weights.first_output + output, total);
  });
}

constexpr int kManyEights = 4;
constexpr int kManyWarps = 8;

/// For many tokens. Each warp has outputs of its own, and takes the sum's parts one after another.
__global__ void __launch_bounds__(kManyWarps* kWarp, 2)
    few_outputs_in_turn_kernel(const __grid_constant__ Product product) {
  const int first_output = (blockIdx.y * kManyWarps + warp_index()) * kOutputs;
  await_inputs();
  if (first_output >= product.y.cols) return;
  const Bf16* tokens[kManyEights];
  find_tokens(tokens, product);
  float totals[kManyEights][4] = {};
#pragma unroll 1
  for (int part = 0; part < kWarps; ++part) {
    SplitSum<kManyEights> sum{kWarps};
#pragma unroll 1
    for (int first = part; first < squares_across(product.weight);
         first = sum.add(first, tokens, static_cast<int>(product.x.cols)))
      sum.load_weights(first, WeightRuns{product.weight, first_output});
    HB_UNROLL
    for (int index = 0; index < 4 * kManyEights; ++index)
      totals[index / 4][index % 4] += sum.sums[index / 4][index % 4];
  }
  HB_UNROLL
  for (int index = 0; index < 4 * kManyEights; ++index) {
    store(product, (blockIdx.x * kManyEights + index / 4) * 8 + lane_index() % 4 * 2 + index % 2,
          first_output + lane_index() / 4 + index % 4 / 2 * 8, totals[index / 4][index % 4]);
  }
}

template <int Eights>
void launch(Context& context, const Product& product) {
  context.launch(
      few_outputs_kernel<Eights>,
      {dim3(ceil_div(product.y.rows, 8 * Eights), ceil_div(product.y.cols, kOutputs)), kWarps * kWarp},
      product);
}

}  // namespace

bool has_few_outputs(const Matrix& weight) {
  return weight.format == Format::kBf16 && weight.experts == 1 && weight.rows <= 256 && weight.cols >= 1024;
}

void multiply_few_outputs(Context& context, const Product& product) {
  constexpr Index kManyTokens = 2048;
  if (product.y.rows >= kManyTokens) {
    const int warps = ceil_div(static_cast<int>(product.y.cols), kOutputs);
    return context.launch(few_outputs_in_turn_kernel,
                          {dim3(ceil_div(product.y.rows, 8 * kManyEights), ceil_div(warps, kManyWarps)),
                           std::min(warps, kManyWarps) * kWarp},
                          product);
  }
  const Index small_blocks = ceil_div(product.y.rows, 8) * ceil_div(product.y.cols, kOutputs);
  small_blocks <= context.processors() ? launch<1>(context, product) : launch<4>(context, product);
}

}  // namespace halfbyte::cuda
