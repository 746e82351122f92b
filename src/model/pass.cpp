#include "model/pass.h"

namespace halfbyte {
namespace {

/// The logits' multiplier is applied to the head's input, by the final norm.
struct NormSpec {
  NormSpec(const Model& model, ParameterId weight) {
    const int layer = model.parameters[weight].layer;
    epsilon = layer == kNoLayer ? model.config.final_norm_epsilon : model.config.layers[layer].norm_epsilon;
    gain = layer == kNoLayer ? model.config.logit_multiplier : 1;
  }

  float epsilon;
  float gain;
};

/// Each product has its operands quantized along its own sum. The weights came so from `publish`.
void run_quantized(const BackwardPass& pass, const LinearBackward& op, Format format) {
  const Recipe& recipe = pass.model.precision.recipe();
  const Tensor x = corner(pass.d.requantized_input, op.d_y.rows, op.x.cols);
  const Tensor d_y = corner(pass.d.requantized_output, op.d_y.rows, op.d_y.cols);
  const auto requantize = [&](Requantize operand) {
    operand.offsets = op.offsets;
    operand.format = format;
    operand.hadamard = operand.down_columns && recipe.hadamard;
    pass.backend.run(operand);
  };
  const auto multiply = [&](LinearBackward product) {
    product.x = x;
    product.offsets = op.offsets;
    product.weight = op.weight;
    pass.backend.run(product);
  };
  const bool stochastic = recipe.stochastic_rounding;
  const RandomKey key = op.rounding.child(-1);

  requantize({.x = op.d_y, .stochastic = stochastic, .rounding = key.child(0), .y = d_y});
  multiply({.d_y = d_y, .d_x = op.d_x, .add_to_x = op.add_to_x, .expand = op.expand});
  if (!op.d_weight) return;

  requantize(
      {.x = op.d_y, .down_columns = true, .stochastic = stochastic, .rounding = key.child(1), .y = d_y});
  requantize({.x = op.x, .source = op.source, .down_columns = true, .y = x});
  multiply({.d_y = d_y, .d_weight = op.d_weight, .rounding = op.rounding, .int8_sum = op.int8_sum});

  if (op.d_bias) multiply({.d_y = op.d_y, .d_bias = op.d_bias});
}

/// A linear's adapters, over `rows` rows.
class Adapters {
 public:
  Adapters(const Pass& pass, ParameterId weight, Index rows, const RowMap& map)
      : pass_(pass), adapters_(pass.model.parameters.adapters_of(weight)), rows_(rows), map_(map) {}

  /// Runs the first products, and returns the second.
  LowRank forward(const Tensor& x) const {
    const Tensor& thin = pass_.activations.low_rank;
    if (!adapters_.empty())
      pass_.backend.run(Shrink{x, map_.source, map_.offsets, factors(&Adapter::a, thin)});
    return factors(&Adapter::b, thin);
  }

  /// Adds to the factors' gradients, and returns what is to be added to the input's.
  LowRank backward(const BackwardPass& pass, const Tensor& x, const Tensor& d_y) const {
    const LowRank b = forward(x);
    if (b.count == 0) return b;
    pass.backend.run(Shrink{d_y, {}, map_.offsets, factors(&Adapter::b, pass.d.low_rank)});
    const LowRank d_a = factors(&Adapter::a, pass.d.low_rank);
    const auto add_gradient = [&](ParameterId id, const Tensor& thin, const Tensor& wide,
                                  const Tensor& source) {
      pass.backend.run(LinearBackward{.d_y = thin,
                                      .x = wide,
                                      .source = source,
                                      .offsets = map_.offsets,
                                      .weight = {pass.model.precision.format(id),
                                                 pass.model.parameters[id].experts, thin.cols, wide.cols},
                                      .d_weight = pass.gradient(id),
                                      .rounding = pass.rounding.child(id)});
    };
    for (int index = 0; index < b.count; ++index) {
      const LowRank::Factor& own = b.factors[index];
      add_gradient(adapters_[index].a, d_a.factors[index].thin, x, map_.source);
      add_gradient(adapters_[index].b, own.thin, columns(d_y, own.first, own.weight.cols), {});
    }
    return d_a;
  }

 private:
  /// Their thin tensors follow one another in `room`.
  LowRank factors(ParameterId Adapter::* which, const Tensor& room) const {
    LowRank all;
    auto* next = room.row<std::byte>();
    for (const Adapter& adapter : adapters_) {
      const Tensor thin = dense(next, room.dtype, rows_, pass_.model.parameters[adapter.a].rows);
      all.factors[all.count++] = {pass_.weights.factor(adapter.*which), thin,
                                  which == &Adapter::b ? static_cast<int>(adapter.first_output) : 0,
                                  static_cast<float>(adapter.alpha / adapter.rank)};
      next += thin.bytes();
    }
    return all;
  }

  const Pass& pass_;
  std::span<const Adapter> adapters_;
  Index rows_;
  RowMap map_;
};

}  // namespace

LinearInput Pass::fit(const LinearInput& input, Index rows, Index cols,
                      std::initializer_list<LinearIds> readers) const {
  LinearInput fitted{corner(input.plain, rows, cols), {}};
  for (const LinearIds& reader : readers) {
    if (!model.precision.quantizes_input(reader.weight)) continue;
    fitted.quantized = input.quantized.top(rows);
    fitted.quantized.quantizer = model.precision.activation_quantizer(model.precision.format(reader.weight));
    fitted.quantized.values.cols = cols;
  }
  return fitted;
}

void Pass::quantize(const LinearInput& input) const {
  if (input.quantized) backend.run(QuantizeRows{input.plain, input.quantized});
}

void Pass::add_norm(const Tensor& residual, const Branch& branch, const Tensor& sum, ParameterId weight,
                    const LinearInput& output, ParameterId reader) const {
  const NormSpec norm(model, weight);
  produce(AddNorm{.residual = residual.top(tokens()),
                  .branch = branch,
                  .weight = weights.vector(weight),
                  .epsilon = norm.epsilon,
                  .sum = sum.top(tokens()),
                  .gain = norm.gain,
                  .weight_offset = model.config.norm_offset(),
                  .upcoming = reader == kAbsent ? Matrix{} : weights.matrix(reader)},
          output);
}

Branch Pass::branch(const LayerSpec& layer, const Tensor& output, ParameterId norm) const {
  if (norm == kAbsent) return {.direct = output, .multiplier = layer.residual_multiplier};
  const Tensor normed = activations.normed_branch.top(tokens());
  add_norm(output, {}, {}, norm, {normed, {}});
  return {.direct = normed, .multiplier = layer.residual_multiplier};
}

Tensor BackwardPass::d_branch(const LayerSpec& layer, const Tensor& output, ParameterId norm) const {
  const Tensor scaled = d.branch.top(tokens());
  if (norm != kAbsent) {
    backend.zero(scaled.data, scaled.bytes());
    norm_backward({.direct = d_residual, .multiplier = layer.residual_multiplier}, output, norm, scaled);
    return scaled;
  }
  if (layer.residual_multiplier == 1) return d_residual;
  backend.run(BranchBackward{
      d_residual, {.direct = d_residual, .multiplier = layer.residual_multiplier}, {.direct = scaled}});
  return scaled;
}

void BackwardPass::norm_backward(Branch d_y, const Tensor& sum, ParameterId weight,
                                 const Tensor& d_sum) const {
  const NormSpec norm(model, weight);
  d_y.multiplier *= norm.gain;
  backend.run(NormBackward{.d_y = d_y,
                           .sum = sum.top(tokens()),
                           .weight = weights.vector(weight),
                           .epsilon = norm.epsilon,
                           .d_sum = d_sum ? d_sum : d_residual,
                           .d_weight = gradient(weight),
                           .weight_offset = model.config.norm_offset()});
}

void Pass::linear(const LinearIds& ids, const LinearInput& x, const Tensor& y, const RowMap& map) const {
  const bool quantized = model.precision.quantizes_input(ids.weight);
  const Tensor plain = filter == nullptr ? x.plain : (*filter)(ids.weight, x.plain);
  backend.run(Linear{.x = quantized ? Tensor{} : plain,
                     .quantized = quantized ? x.quantized : QuantizedRows{},
                     .source = map.source,
                     .offsets = map.offsets,
                     .weight = weights.matrix(ids.weight),
                     .bias = map.offsets ? Tensor{} : weights.vector(ids.bias),
                     .y = y,
                     .expand = Adapters(*this, ids.weight, y.rows, map).forward(x.plain)});
  if (map.offsets && ids.bias != kAbsent)
    backend.run(AddExpertBias{map.offsets, weights.vector(ids.bias), y});
}

void BackwardPass::linear_backward(const LinearIds& ids, const LinearInput& x, const Tensor& d_y,
                                   const Tensor& d_x, const RowMap& map, bool add_to_x) const {
  const BackwardMode mode = model.precision.backward(ids.weight);
  const bool quantized = model.precision.quantizes_input(ids.weight) && mode == BackwardMode::kDequantized;
  const LinearBackward op{.d_y = d_y,
                          .x = quantized ? Tensor{} : x.plain,
                          .quantized = quantized ? x.quantized : QuantizedRows{},
                          .source = map.source,
                          .offsets = map.offsets,
                          .weight = weights.backward_matrix(ids.weight),
                          .d_x = d_x,
                          .add_to_x = add_to_x,
                          .d_weight = gradient(ids.weight),
                          .d_bias = map.offsets ? Tensor{} : gradient(ids.bias),
                          .rounding = rounding.child(ids.weight),
                          .expand = Adapters(*this, ids.weight, d_y.rows, map).backward(*this, x.plain, d_y),
                          .int8_sum = int8_sums.empty() ? Int8Gradient{} : int8_sums[ids.weight]};
  mode == BackwardMode::kQuantized ? run_quantized(*this, op, model.precision.format(ids.weight))
                                   : backend.run(op);
  if (map.offsets && gradient(ids.bias))
    backend.run(ExpertBiasBackward{map.offsets, d_y, gradient(ids.bias)});
}

}  // namespace halfbyte
