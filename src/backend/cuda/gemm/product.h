#pragma once

#include "backend/cuda/context.h"
#include "backend/limits.h"

namespace halfbyte::cuda {

using gpu::kMaxExperts;

/// Rows of BF16 times each one's expert's weights: `Linear`, or the gradient of its input.
struct Product {
  Tensor x{};
  const float* x_scales = nullptr;  ///< NVFP4's outer scale for each row of x.
  const std::int32_t* source = nullptr;
  const std::int32_t* offsets = nullptr;
  Matrix weight{};
  const float* bias = nullptr;
  Tensor y{};
  bool add_to_y = false;
  Index rows_per_expert = 0;  ///< What to expect on average; it picks the tile, and cannot change the result.
  LowRank expand{};
};

bool has_few_outputs(const Matrix& weight);
void multiply_few_outputs(Context& context, const Product& product);
void multiply_bf16(Context& context, const Product& product);
/// Sums along the rows of a BF16 weight, rather than along its columns.
void multiply_transposed(Context& context, const Product& product);
void multiply_nvfp4(Context& context, const Product& product);
/// NVFP4 weights, and an `x` whose rows are each an `fp4::Row`.
void multiply_codes(Context& context, const Product& product);
void multiply_mxfp8(Context& context, const Product& product);

/// d_weight[expert] += d_y^T * x[source], over each expert's rows.
struct WeightGradient {
  Tensor d_y{};
  Tensor x{};
  const std::int32_t* source = nullptr;
  const std::int32_t* offsets = nullptr;
  Index experts = 1;  ///< Without `offsets` they take equal shares of the rows.
  Tensor d_weight{};
  std::uint32_t seed = 0;     ///< Of the rounding, for BF16 and INT8.
  bool uses_scratch = false;  ///< Whether `x` may lie there.
  Int8Gradient int8_sum{};    ///< If given, it takes the place of `d_weight`, which is left alone.
};

void enqueue(Context& context, const WeightGradient& op);

}  // namespace halfbyte::cuda
