#include <algorithm>

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/device/fp4_operands.h"
#include "backend/cuda/gemm/product.h"
#include "backend/cuda/ops.h"
#include "core/check.h"

namespace halfbyte::cuda {
namespace {

/// Backward decodes quantized weights into scratch memory, this much at a time.
constexpr Index kWidenedBytes = Index{1} << 28;

void check_types(const Matrix& weight, const Tensor& x) {
  ensure(weight.format != Format::kFp32 && x.dtype == DType::kBf16, "the GPU has no FP32 products");
}

__global__ void apply_outer_scales(QuantizedRows x, Tensor y) {
  await_inputs();
  const Index across = y.cols / Eight::kSize;
  for (Index index = thread_in_grid(); index < y.rows * across; index += threads_in_grid()) {
    const Index row = index / across;
    const Index col = index % across * Eight::kSize;
    const fp4::Row codes(x.values, row);
    const Eight values = x.holds_codes ? Eight::of([&](int i) { return codes[static_cast<int>(col) + i]; })
                                       : Eight::load(x.values.row<Bf16>(row) + col);
    const float scale = *x.outer.row<float>(row);
    Eight::of([&](int i) { return values[i] * scale; }).store(y.row<Bf16>(row) + col);
  }
}

Tensor decoded_input(Context& context, const LinearBackward& op) {
  if (!op.quantized) return op.x;
  const Tensor& values = op.quantized.values;
  if (op.quantized.quantizer.format == Format::kMxfp8) return values;
  const Tensor decoded = dense(context.scratch(2 * values.size()), DType::kBf16, values.rows, values.cols);
  context.launch(apply_outer_scales, context.strided(values.size() / Eight::kSize), op.quantized, decoded);
  return decoded;
}

void input_gradient(Context& context, const LinearBackward& op) {
  const Matrix& weight = op.weight;
  Product product{.x = op.d_y,
                  .offsets = op.offsets.row<std::int32_t>(),
                  .weight = weight,
                  .y = op.d_x,
                  .add_to_y = op.add_to_x,
                  .rows_per_expert = ceil_div(op.d_y.rows, weight.experts),
                  .expand = op.expand};
  if (!is_quantized(weight.format)) return multiply_transposed(context, product);
  product.weight = {Format::kBf16, 1, weight.rows, weight.cols};
  const Index rounds = ceil_div(weight.experts * product.weight.expert_bytes(), kWidenedBytes);
  const Index at_once = ceil_div(weight.experts, rounds);
  product.weight.data = context.scratch(at_once * product.weight.expert_bytes());
  for (Index first = 0; first < weight.experts; first += at_once) {
    product.weight.experts = std::min(at_once, weight.experts - first);
    if (op.offsets) product.offsets = op.offsets.row<std::int32_t>() + first;
    for (int index = 0; index < op.expand.count; ++index) {
      const LowRank::Factor& factor = op.expand.factors[index];
      product.expand.factors[index].weight =
          factor.weight.slice(first * factor.thin.cols, product.weight.experts * factor.thin.cols);
    }
    widen_weights(context, weight.slice(first, product.weight.experts), product.weight);
    multiply_transposed(context, product);
  }
}

}  // namespace

void enqueue(Context& context, const Linear& op) {
  if (op.y.rows == 0) return;
  const bool has_scales = op.quantized && op.weight.format == Format::kNvfp4;
  const Product product{.x = op.quantized ? op.quantized.values : op.x,
                        .x_scales = has_scales ? op.quantized.outer.row<float>() : nullptr,
                        .source = op.source.row<std::int32_t>(),
                        .offsets = op.offsets.row<std::int32_t>(),
                        .weight = op.weight,
                        .bias = op.bias.row<float>(),
                        .y = op.y,
                        .rows_per_expert = ceil_div(op.y.rows, op.weight.experts),
                        .expand = op.expand};
  check_types(op.weight, product.x);
  if (has_scales && op.quantized.holds_codes) return multiply_codes(context, product);
  if (op.weight.format == Format::kNvfp4) return multiply_nvfp4(context, product);
  if (op.weight.format == Format::kMxfp8) return multiply_mxfp8(context, product);
  if (has_few_outputs(op.weight) && !op.offsets && op.expand.count == 0)
    return multiply_few_outputs(context, product);
  multiply_bf16(context, product);
}

void enqueue(Context& context, const LinearBackward& op) {
  if (op.d_y.rows == 0) return;
  check_types(op.weight, op.d_y);
  if (op.d_x) input_gradient(context, op);
  if (op.d_weight) {
    enqueue(context, WeightGradient{op.d_y, decoded_input(context, op), op.source.row<std::int32_t>(),
                                    op.offsets.row<std::int32_t>(), op.weight.experts, op.d_weight,
                                    static_cast<std::uint32_t>(op.rounding.bits()),
                                    static_cast<bool>(op.quantized), op.int8_sum});
  }
  if (op.d_bias) add_column_sums(context, op.d_y, op.d_bias.row<float>());
}

}  // namespace halfbyte::cuda
