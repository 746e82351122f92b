#include "tools/audit/errors.h"

#include <bit>
#include <cmath>
#include <limits>

#include "engine/quantize.h"

namespace halfbyte::audit {
namespace {

using layerwise::Corpus;
using layerwise::Layer;

constexpr double kNone = std::numeric_limits<double>::quiet_NaN();

struct Squares {
  void add(std::span<const float> exact, std::span<const float> rounded) {
    for (std::size_t at = 0; at < exact.size(); ++at) {
      const double value = exact[at];
      error += (rounded[at] - value) * (rounded[at] - value);
      total += value * value;
    }
  }

  double relative_rms() const { return total > 0 ? std::sqrt(error / total) : kNone; }

  double error = 0;
  double total = 0;
};

double weight_error(Backend& backend, const Layer& plain, const Layer& quantized) {
  const Model& model = quantized.model();
  Squares squares;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (parameter.layer != plain.index() || !is_quantized(model.precision.format(id))) continue;
    Arena arena;
    Tensor decoded;
    arena.build(
        backend, [&](Arena& a) { decoded = a.take("decoded", DType::kF32, parameter.rows, parameter.cols); },
        "one decoded matrix", "audit on a larger device");
    std::vector<float> exact(decoded.size());
    std::vector<float> rounded(decoded.size());
    for (Index expert = 0; expert < parameter.experts; ++expert) {
      backend.run(Unpack{plain.weights().matrix(id).slice(expert, 1), decoded});
      download<float>(backend, exact, decoded.data);
      backend.run(Unpack{quantized.weights().matrix(id).slice(expert, 1), decoded});
      download<float>(backend, rounded, decoded.data);
      squares.add(exact, rounded);
    }
  }
  return squares.relative_rms();
}

/// The inputs, among a BF16 layer's activations, that `model` would quantize.
std::vector<Tensor> quantized_inputs(const Model& model, const Layer& plain, Index tokens) {
  const LayerIds& ids = model.parameters.layers[plain.index()];
  const LayerActivations& activations = plain.activations();
  std::vector<Tensor> inputs;
  const auto add = [&](const LinearIds& reader, const LinearInput& input, Index rows) {
    const bool wanted = model.precision.quantizes_input(reader.weight);
    if (wanted) inputs.push_back(corner(input.plain, rows, model.parameters[reader.weight].cols));
    return wanted;
  };
  add(ids.qkv, activations.attention_input, tokens);
  add(ids.output, activations.attended, tokens);
  if (!add(ids.routed.gate_up, activations.mlp_input, tokens)) {
    add(ids.direct.gate_up, activations.mlp_input, tokens);
  }
  add(ids.routed.down, activations.routed.hidden, tokens * activations.chosen.cols);
  add(ids.direct.down, activations.direct.hidden, tokens);
  return inputs;
}

std::vector<float> fetch(Backend& backend, const Tensor& activation) {
  std::vector<std::uint16_t> bits(activation.rows * activation.stride);
  download<std::uint16_t>(backend, bits, activation.data);
  std::vector<float> values;
  values.reserve(activation.size());
  for (Index row = 0; row < activation.rows; ++row) {
    for (const std::uint32_t half : std::span(bits).subspan(row * activation.stride, activation.cols)) {
      values.push_back(std::bit_cast<float>(half << 16));
    }
  }
  return values;
}

/// Each row is scaled to unit length, or the few tokens with huge activations would be all that counts.
double activation_error(Backend& backend, const Corpus& corpus, Layer& plain, const Tensor& stream,
                        const Model& model) {
  Squares rows;
  for (std::size_t batch = 0; batch < corpus.batches.size(); ++batch) {
    const Index tokens = plain.forward(batch, stream).rows;
    for (const Tensor& input : quantized_inputs(model, plain, tokens)) {
      const std::vector<float> exact = fetch(backend, input);
      const std::vector<float> rounded = dequantize(quantize(
          backend, exact, input.rows, model.precision.activation_quantizer(model.precision.recipe().format)));
      for (Index at = 0; at < input.size(); at += input.cols) {
        Squares row;
        row.add(std::span(exact).subspan(at, input.cols), std::span(rounded).subspan(at, input.cols));
        rows.error += row.total > 0 ? row.error / row.total : 0;
        rows.total += 1;
      }
    }
  }
  return rows.relative_rms();
}

}  // namespace

Metrics quantization_errors(Backend& backend, const Corpus& corpus, Layer& plain, const Tensor& stream,
                            Recipe recipe) {
  Metrics errors;
  for (const bool enabled : {false, true}) {
    const std::string suffix = enabled ? "_four_over_six" : "";
    double& weights = errors["weight_error" + suffix] = kNone;
    double& activations = errors["activation_error" + suffix] = kNone;
    if (enabled && recipe.format != Format::kNvfp4) continue;
    recipe.four_over_six.enabled = enabled;
    const Model model(plain.model().config, recipe);
    const Layer quantized(plain, model);
    weights = weight_error(backend, plain, quantized);
    activations = activation_error(backend, corpus, plain, stream, model);
  }
  return errors;
}

}  // namespace halfbyte::audit
