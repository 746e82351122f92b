#include "model/activations.h"

#include <algorithm>
#include <span>

#include "core/check.h"

namespace halfbyte {
namespace {

/// The most that any of these layers needs of each size.
MlpSpec largest_mlp(std::span<const LayerSpec> layers) {
  MlpSpec largest;
  for (const LayerSpec& layer : layers) {
    for (const auto size : {&MlpSpec::width, &MlpSpec::experts, &MlpSpec::top_k, &MlpSpec::expert_width}) {
      largest.*size = std::max(largest.*size, layer.mlp.*size);
    }
  }
  return largest;
}

/// Takes one set of buffers that serves each of `count` layers from `first` on.
class LayerLayout {
 public:
  LayerLayout(Arena& arena, const Model& model, int first, int count, std::string prefix)
      : arena_(arena),
        model_(model),
        first_(first),
        users_(std::span(model.parameters.layers).subspan(first, count)),
        mlp_(largest_mlp(std::span(model.config.layers).subspan(first, count))),
        prefix_(std::move(prefix)) {}

  /// The inputs of the MLPs' products, in an otherwise empty layer.
  LayerActivations take_mlp_inputs(Index rows) {
    LayerActivations layer;
    layer.mlp_input = input(
        "mlp_input", rows, model_.config.hidden, [](auto& ids) { return ids.routed.gate_up; },
        [](auto& ids) { return ids.direct.gate_up; });
    if (mlp_.width > 0) {
      layer.direct.hidden =
          input("direct.hidden", rows, mlp_.width, [](auto& ids) { return ids.direct.down; });
    }
    if (mlp_.is_sparse()) {
      layer.routed.hidden = input("routed.hidden", rows * mlp_.top_k, mlp_.expert_width,
                                  [](auto& ids) { return ids.routed.down; });
    }
    return layer;
  }

  /// Adds everything else.
  LayerActivations take(const Activations::Sizes& sizes, LayerActivations layer) {
    const ModelConfig& config = model_.config;
    const AttentionShape& shape = config.attention_shape();
    const Index rows = sizes.rows;
    layer.input = activation("input", rows, config.hidden);
    layer.attention_input = input("attention_input", rows, config.hidden, [](auto& ids) { return ids.qkv; });
    layer.qkv = activation("qkv", rows, shape.qkv_width());
    layer.queries = activation("queries", rows, shape.query_width());
    if (sizes.cache_slots == 0)
      layer.kv = model_.cache.layers[first_].take(arena_, prefix_ + "kv", rows, false);
    if (sizes.keep != Keep::kNothing) layer.log_sum = table("log_sum", DType::kF32, rows, shape.heads);
    layer.attended = input("attended", rows, shape.query_width(), [](auto& ids) { return ids.output; });
    layer.projected = activation("projected", rows, config.hidden);
    layer.middle = activation("middle", rows, config.hidden);
    if (mlp_.width > 0) add_outputs(layer.direct, "direct", rows, mlp_.width);
    if (mlp_.is_sparse()) {
      add_outputs(layer.routed, "routed", rows * mlp_.top_k, mlp_.expert_width);
      layer.router_logits =
          arena_.take_rows(prefix_ + "router_logits", DType::kF32, rows, mlp_.router_width());
      layer.route_weights = table("route_weights", DType::kF32, rows, mlp_.top_k);
      if (mlp_.has_shared_expert()) layer.shared_weight = table("shared_weight", DType::kF32, rows, 1);
      layer.dispatch = {table("offsets", DType::kI32, mlp_.experts + 1, 1),
                        table("sorted_tokens", DType::kI32, rows * mlp_.top_k, 1),
                        table("positions", DType::kI32, rows, mlp_.top_k)};
    }
    return layer;
  }

 private:
  DType type() const { return model_.precision.activation_type(); }

  Tensor activation(const std::string& name, Index rows, Index cols) {
    return arena_.take_rows(prefix_ + name, type(), rows, cols);
  }

  Tensor table(const std::string& name, DType dtype, Index rows, Index cols) {
    return arena_.take(prefix_ + name, dtype, rows, cols);
  }

  template <typename... Readers>
  LinearInput input(const std::string& name, Index rows, Index cols, Readers... readers) {
    LinearInput result{activation(name, rows, cols), {}};
    const auto wants_quantized = [&](const LayerIds& ids) {
      return (model_.precision.quantizes_input(readers(ids).weight) || ...);
    };
    if (std::ranges::any_of(users_, wants_quantized)) {
      result.quantized = {
          {}, activation(name + ".quantized", rows, cols), table(name + ".outer", DType::kF32, rows, 1)};
    }
    return result;
  }

  void add_outputs(MlpActivations& mlp, const std::string& name, Index rows, Index width) {
    mlp.gate_up = activation(name + ".gate_up", rows, 2 * width);
    mlp.output = activation(name + ".output", rows, model_.config.hidden);
  }

  Arena& arena_;
  const Model& model_;
  int first_;
  std::span<const LayerIds> users_;
  MlpSpec mlp_;
  std::string prefix_;
};

/// Room for the thin products of any one linear's adapters.
Tensor take_low_rank(Arena& arena, const std::string& name, const Model& model, Index rows) {
  const ParameterTable& table = model.parameters;
  Index most = 0;
  for (const Adapter& adapter : table.adapters) {
    Index values = 0;
    for (const Adapter& each : table.adapters_of(adapter.weight))
      values += table[each.a].rows * table[each.a].active_experts;
    most = std::max(most, values);
  }
  return most == 0 ? Tensor{} : arena.take(name, model.precision.activation_type(), rows, most);
}

}  // namespace

Activations::Activations(Arena& arena, const Model& model, const Sizes& wanted) : sizes(wanted) {
  const ModelConfig& config = model.config;
  const DType type = model.precision.activation_type();
  for (const RotarySpec& spec : config.rotaries) {
    rotaries.push_back(arena.take_rows(concat("rotary.", rotaries.size()), DType::kF32, sizes.rows,
                                       2 * std::ssize(spec.frequencies)));
  }
  output = arena.take_rows("output", type, sizes.rows, config.hidden);
  normed = arena.take_rows("normed", type, sizes.rows, config.hidden);
  low_rank = take_low_rank(arena, "low_rank", model, sizes.rows);

  LayerLayout common(arena, model, 0, config.depth(), "layer.");
  LayerActivations shared;
  if (sizes.keep < Keep::kEverything) shared = common.take_mlp_inputs(sizes.rows);
  if (sizes.keep < Keep::kOutputs) shared = common.take(sizes, shared);
  layers.resize(config.depth());
  for (int index = 0; index < config.depth(); ++index) {
    if (sizes.only_layer.value_or(index) != index) continue;
    const std::string prefix = concat("layers.", index, ".");
    LayerLayout own(arena, model, index, 1, prefix);
    LayerActivations& layer = layers[index];
    layer = sizes.keep == Keep::kEverything ? own.take_mlp_inputs(sizes.rows) : shared;
    if (sizes.keep >= Keep::kOutputs) layer = own.take(sizes, layer);
    if (sizes.keep == Keep::kLayerInputs && index > 0) {
      layer.input = arena.take_rows(prefix + "input", type, sizes.rows, config.hidden);
    }
    if (sizes.cache_slots > 0)
      layer.kv = model.cache.layers[index].take(arena, prefix + "kv", sizes.cache_slots, true);
    if (const int top_k = config.layers[index].mlp.top_k; top_k > 0) {
      layer.chosen = arena.take(prefix + "chosen", DType::kI32, sizes.rows, top_k);
      if (sizes.replay_routes) layer.forced = arena.take(prefix + "forced", DType::kI32, sizes.rows, top_k);
    }
  }
}

LayerGradients::LayerGradients(Arena& arena, const Model& model, Index rows) {
  const ModelConfig& config = model.config;
  const auto take = [&](const std::string& name, Index count, Index cols) {
    return arena.take_rows("gradient." + name, model.precision.activation_type(), count, cols);
  };
  const auto mlp = [&](const std::string& name, Index count, Index width) {
    return MlpGradients{take(name + ".output", count, config.hidden), take(name + ".hidden", count, width),
                        take(name + ".gate_up", count, 2 * width)};
  };
  const MlpSpec largest = largest_mlp(config.layers);
  if (std::ranges::any_of(config.layers,
                          [](const LayerSpec& layer) { return layer.residual_multiplier != 1; })) {
    branch = take("branch", rows, config.hidden);
  }
  low_rank = take_low_rank(arena, "gradient.low_rank", model, rows);
  attended = take("attended", rows, config.attention_shape().query_width());
  qkv = take("qkv", rows, config.attention_shape().qkv_width());
  if (model.precision.recipe().backward == BackwardMode::kQuantized) {
    Index inputs = 0;
    Index outputs = 0;
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      if (!is_quantized(model.precision.format(id))) continue;
      inputs = std::max(inputs, model.parameters[id].cols);
      outputs = std::max(outputs, model.parameters[id].rows);
    }
    requantized_input = take("requantized_input", rows * std::max(largest.top_k, 1), inputs);
    requantized_output = take("requantized_output", rows * std::max(largest.top_k, 1), outputs);
  }
  if (largest.width > 0) direct = mlp("direct", rows, largest.width);
  if (!largest.is_sparse()) return;
  router_logits = take("router_logits", rows, largest.router_width());
  route_weights = arena.take("gradient.route_weights", DType::kF32, rows, largest.top_k);
  if (largest.has_shared_expert()) shared_weight = arena.take("gradient.shared_weight", DType::kF32, rows, 1);
  routed_input = take("routed_input", rows * largest.top_k, config.hidden);
  routed = mlp("routed", rows * largest.top_k, largest.expert_width);
}

}  // namespace halfbyte
