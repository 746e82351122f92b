#include "core/check.h"
#include "tools/bench/bench.h"
#include "tools/bench/measure.h"

namespace halfbyte::bench {

BackwardResult backward_products(Engine& engine, const BackwardOperands& in) {
  ensure(in.experts > 0 && in.x.rows % in.experts == 0 && in.d_y.rows == in.x.rows &&
             in.weights.rows == in.experts * in.d_y.cols && in.weights.cols == in.x.cols,
         "backward_products: the operands' shapes do not agree");
  Backend& backend = engine.backend();
  const Index rows = in.x.rows;
  const Index inputs = in.x.cols;
  Tensor weights;
  Tensor x;
  LinearBackward op;
  const auto layout = [&](Arena& a) {
    weights = a.take("weights", DType::kBf16, in.weights.rows, inputs);
    x = a.take("x", DType::kBf16, rows, inputs);
    op = {.d_y = a.take("d_y", DType::kBf16, rows, in.d_y.cols),
          .offsets = in.experts > 1 ? a.take("offsets", DType::kI32, in.experts + 1, 1) : Tensor{},
          .weight = a.take_matrix("published", in.format, in.experts, in.d_y.cols, inputs),
          .d_x = a.take("d_x", DType::kBf16, rows, inputs),
          .d_weight = a.take("d_weight", DType::kF32, in.weights.rows, inputs)};
    if (!is_quantized(in.format)) return;
    op.quantized = {
        {in.format}, a.take("codes", DType::kBf16, rows, inputs), a.take("outer", DType::kF32, rows, 1)};
  };
  Arena arena;
  arena.build(backend, layout, "the operands", "use smaller ones");

  backend.upload(weights.data, in.weights.data, weights.bytes());
  backend.upload(x.data, in.x.data, x.bytes());
  backend.upload(op.d_y.data, in.d_y.data, op.d_y.bytes());
  std::vector<std::int32_t> offsets;
  for (Index row = 0; row <= rows; row += rows / in.experts)
    offsets.push_back(static_cast<std::int32_t>(row));
  if (op.offsets) upload<std::int32_t>(backend, op.offsets.data, offsets);
  backend.run(Pack{weights, {}, op.weight});
  if (op.quantized) {
    backend.run(QuantizeRows{x, op.quantized});
  } else {
    op.x = x;
  }

  BackwardResult result{.d_x = std::vector<std::uint16_t>(op.d_x.size()),
                        .d_weight = std::vector<float>(op.d_weight.size())};
  backend.zero(op.d_weight.data, op.d_weight.bytes());
  backend.run(op);
  download<std::uint16_t>(backend, result.d_x, op.d_x.data);
  download<float>(backend, result.d_weight, op.d_weight.data);
  result.seconds = median_seconds(backend, [&] { backend.run(op); });
  return result;
}

}  // namespace halfbyte::bench
