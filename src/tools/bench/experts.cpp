#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "model/layers/blocks.h"
#include "tools/bench/bench.h"
#include "tools/bench/measure.h"

namespace halfbyte::bench {
namespace {

constexpr double kMostError = 0.01;

std::vector<float> download_row(Backend& backend, const Tensor& tensor, Index row) {
  std::vector<std::uint16_t> bits(tensor.cols);
  download<std::uint16_t>(backend, bits, tensor.row<std::uint16_t>(row));
  std::vector<float> values;
  for (const std::uint16_t value : bits) values.push_back(bf16_to_float(value));
  return values;
}

/// Rounds a row as the recipe says, with the formats' scalar definitions.
void round_row(std::vector<float>& row, const Quantizer& quantizer) {
  const auto amax_of = [](std::span<const float> values) {
    return std::abs(std::ranges::max(values, {}, [](float value) { return magnitude(value); }));
  };
  const nvfp4::OuterScale outer = nvfp4::outer_scale(amax_of(row), quantizer.four_over_six);
  const int size = block_size(quantizer.format);
  for (std::size_t first = 0; first < row.size(); first += size) {
    const std::span<float> block = std::span(row).subspan(first, size);
    if (quantizer.format == Format::kNvfp4) {
      const nvfp4::BlockScale scale = nvfp4::choose_scale(block.data(), outer, quantizer.four_over_six);
      for (float& value : block) value = nvfp4::decode(nvfp4::encode(value, scale), scale.byte, outer.decode);
    } else {
      const std::uint32_t scale = mxfp8::scale_byte(amax_of(block));
      for (float& value : block) value = mxfp8::decode(mxfp8::encode(value, scale), scale);
    }
  }
}

/// The relative error of one row of a product, against double precision.
double product_error(const Pass& pass, ParameterId id, Index expert, std::vector<float> x,
                     const std::vector<float>& y) {
  if (pass.model.precision.quantizes_input(id))
    round_row(x, pass.model.precision.activation_quantizer(pass.model.precision.format(id)));
  const Matrix matrix = pass.weights.matrix(id).slice(expert, 1);
  Tensor unpacked;
  Arena arena;
  arena.build(
      pass.backend, [&](Arena& a) { unpacked = a.take("expert", DType::kF32, matrix.rows, matrix.cols); },
      "one expert", "free some memory");
  pass.backend.run(Unpack{matrix, unpacked});
  std::vector<float> weights(unpacked.size());
  download<float>(pass.backend, weights, unpacked.data);
  double error = 0;
  double size = 0;
  for (Index row = 0; row < matrix.rows; ++row) {
    const double expected = std::inner_product(x.begin(), x.end(), weights.begin() + row * matrix.cols, 0.0);
    error = std::hypot(error, y[row] - expected);
    size = std::hypot(size, expected);
  }
  return error / size;
}

/// Checks both products at the first, the middle and the last sorted row.
double check_products(const Pass& pass, int layer, const std::vector<std::int32_t>& offsets) {
  const LayerActivations& buffers = pass.activations.layers[layer];
  const MlpIds& ids = pass.model.parameters.layers[layer].routed;
  const auto row_of = [&](const Tensor& tensor, Index row) {
    return download_row(pass.backend, tensor, row);
  };
  double worst = 0;
  for (const Index row : {0, offsets.back() / 2, offsets.back() - 1}) {
    const Index expert = std::ranges::upper_bound(offsets, row) - offsets.begin() - 1;
    std::int32_t token = 0;
    pass.backend.download(&token, buffers.dispatch.tokens.row<std::int32_t>(row), sizeof token);
    for (const double error :
         {product_error(pass, ids.gate_up.weight, expert, row_of(buffers.mlp_input.plain, token),
                        row_of(buffers.routed.gate_up, row)),
          product_error(pass, ids.down.weight, expert, row_of(buffers.routed.hidden.plain, row),
                        row_of(buffers.routed.output, row))}) {
      ensure(error < kMostError, "an expert's product is wrong: its relative error is ", error);
      worst = std::max(worst, error);
    }
  }
  return worst;
}

void run_products(const Pass& pass, int layer) {
  const LayerActivations& buffers = pass.activations.layers[layer];
  const MlpIds& ids = pass.model.parameters.layers[layer].routed;
  const Dispatch& dispatch = buffers.dispatch;
  pass.linear(ids.gate_up, buffers.mlp_input, buffers.routed.gate_up, {dispatch.tokens, dispatch.offsets});
  pass.linear(ids.down, buffers.routed.hidden, buffers.routed.output, {.offsets = dispatch.offsets});
}

}  // namespace

ExpertsResult experts(Engine& engine, int tokens) {
  const Model& model = engine.model();
  const int layers = model.config.depth();
  require(std::ranges::all_of(model.config.layers, &MlpSpec::is_sparse, &LayerSpec::mlp),
          "this benchmark needs a model whose layers all have experts");
  require(model.precision.activation_type() == DType::kBf16 &&
              model.precision.recipe().activation_scope != ActivationScope::kTensor,
          "this benchmark needs BF16 activations and per-token scales");
  Backend& backend = engine.backend();
  Activations activations;
  Arena arena;
  arena.build(
      backend,
      [&](Arena& a) { activations = Activations(a, model, {.rows = tokens, .keep = Keep::kEverything}); },
      "the activations", "use fewer tokens");
  const Pass pass{
      backend, model, engine.weights(), activations, {.tokens = dense(nullptr, DType::kI32, tokens, 1)}};
  for (int layer = 0; layer < layers; ++layer) {
    backend.run(FillNormal{.key = RandomKey(layer), .y = activations.layers[layer].input});
  }
  // Each layer starts by combining the experts' outputs of the one before it.
  Branch pending = mlp_forward(pass, layers - 1, {});
  const auto run_layers = [&] {
    for (int layer = 0; layer < layers; ++layer) pending = mlp_forward(pass, layer, pending);
  };
  const double layer_seconds = replayed_seconds(backend, run_layers) / layers;

  ExpertsResult result;
  double hit = 0;
  for (const LayerActivations& layer : activations.layers) {
    std::vector<std::int32_t>& offsets = result.offsets.emplace_back(layer.dispatch.offsets.rows);
    download<std::int32_t>(backend, offsets, layer.dispatch.offsets.data);
    hit += std::inner_product(offsets.begin() + 1, offsets.end(), offsets.begin(), 0.0, std::plus(),
                              std::greater()) /
           layers;
  }
  const double error = check_products(pass, layers - 1, result.offsets.back());
  const double product_seconds = replayed_seconds(backend, [&] {
    for (int layer = 0; layer < layers; ++layer) run_products(pass, layer);
  });
  const MlpIds& ids = model.parameters.layers.front().routed;
  const Index expert_bytes = engine.weights().matrix(ids.gate_up.weight).expert_bytes() +
                             engine.weights().matrix(ids.down.weight).expert_bytes();
  result.figures = {{"tokens", tokens},
                    {"experts_hit", hit},
                    {"relative_error", error},
                    {"weight_bytes", hit * static_cast<double>(expert_bytes)},
                    {"gemm_seconds", product_seconds / layers},
                    {"layer_seconds", layer_seconds}};
  return result;
}

}  // namespace halfbyte::bench
