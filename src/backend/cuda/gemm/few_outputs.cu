// A product such as a router's.

#include "backend/cuda/gemm/product.h"
#include "backend/cuda/gemm/split_sum.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kWarps = SplitSum<1>::kMostWarps;
constexpr int kOutputs = SplitSum<1>::kOutputs;

HB_DEVICE Run load_weights(const Matrix& weight, int output, int square) {
  const std::byte* panel = square_at(weight, 0, output / kSquare, square);
  const auto piece = [&](int half) {
    return *reinterpret_cast<const uint4*>(panel +
                                           piece_offset(output % kSquare, lane_index() % 4 * 2 + half));
  };
  return {{piece(0), piece(1)}};
}

template <int Eights>
__global__ void __launch_bounds__(kWarps* kWarp, 1)
    few_outputs_kernel(const __grid_constant__ Product product) {
  const int first_output = blockIdx.y * kOutputs;
  const int first_token = blockIdx.x * Eights * 8;
  const int squares = squares_across(product.weight);
  const auto weights = [&](int square, int half) {
    return load_weights(product.weight, first_output + lane_index() / 4 + 8 * half, min(square, squares - 1));
  };
  SplitSum<Eights> sum;
  sum.load_weights(warp_index(), weights);
  await_inputs();
  const Bf16* tokens[Eights];
  HB_UNROLL
  for (int eight = 0; eight < Eights; ++eight) {
    const int row = min(first_token + 8 * eight + lane_index() / 4, static_cast<int>(product.y.rows) - 1);
    tokens[eight] = product.x.row<Bf16>(product.source ? product.source[row] : row);
  }
#pragma unroll 1
  for (int first = warp_index();
       (first = sum.add(first, tokens, static_cast<int>(product.x.cols))) < squares;)
    sum.load_weights(first, weights);
  sum.finish([&](int token, int output, float total) {
    token += first_token;
    output += first_output;
    if (token < product.y.rows && output < product.y.cols)
      store_value(product.y, token, output, product.bias ? total + product.bias[output] : total);
  });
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
  const Index small_blocks = ceil_div(product.y.rows, 8) * ceil_div(product.y.cols, kOutputs);
  small_blocks <= context.processors() ? launch<1>(context, product) : launch<4>(context, product);
}

}  // namespace halfbyte::cuda
