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

/// The most that any of these layers' first blocks needs of each size.
struct MixerSizes {
  explicit MixerSizes(std::span<const LayerSpec> layers) {
    for (const LayerSpec& layer : layers) {
      projected = std::max(projected, layer.projected_width());
      attended = std::max(attended, layer.attended_width());
      qkv = std::max(qkv, layer.delta ? layer.delta.qkv_width() : layer.attention.shape.qkv_width());
      has_gates = has_gates || layer.delta || layer.attention.is_gated;
      has_attention = has_attention || !layer.delta;
      if (layer.delta) delta = layer.delta;
    }
  }

  int projected = 0;
  int attended = 0;
  int qkv = 0;
  bool has_gates = false;
  bool has_attention = false;
  DeltaShape delta;
};

/// Takes one set of buffers that serves each of `count` layers from `first` on.
class LayerLayout {
 public:
  LayerLayout(Arena& arena, const Model& model, int first, int count, std::string prefix)
      : arena_(arena),
        model_(model),
        users_(std::span(model.parameters.layers).subspan(first, count)),
        mlp_(largest_mlp(std::span(model.config.layers).subspan(first, count))),
        mixer_(std::span(model.config.layers).subspan(first, count)),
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
    layer.qkv = activation("qkv", rows, mixer_.projected);
    if (mixer_.has_attention) {
      layer.queries = activation("queries", rows, shape.query_width());
      const LayerCacheSpec& kv =
          *std::ranges::max_element(model_.cache.layers, {}, &LayerCacheSpec::kv_heads);
      if (sizes.cache_slots == 0) layer.kv = kv.take(arena_, prefix_ + "kv", rows, false);
      if (sizes.keep != Keep::kNothing) layer.log_sum = table("log_sum", DType::kF32, rows, shape.heads);
    }
    if (const DeltaShape& delta = mixer_.delta) {
      layer.delta.gates =
          arena_.take_rows(prefix_ + "delta.gates", DType::kF32, rows, Index{2} * delta.value_heads);
      layer.delta.convolved = activation("delta.convolved", rows, delta.qkv_width());
      if (sizes.keep != Keep::kNothing)
        layer.delta.errors = table("delta.errors", DType::kF32, rows, delta.value_width());
    }
    if (mixer_.has_gates) layer.ungated = activation("ungated", rows, mixer_.attended);
    layer.attended = input("attended", rows, mixer_.attended, [](auto& ids) { return ids.output; });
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

  /// Replaces only the buffers that attention writes.
  void take_attention(Index rows, LayerActivations& layer) {
    if (!mixer_.has_attention) return;
    layer.log_sum = table("log_sum", DType::kF32, rows, model_.config.attention_shape().heads);
    (mixer_.has_gates ? layer.ungated : layer.attended.plain) =
        activation(mixer_.has_gates ? "ungated" : "attended", rows, mixer_.attended);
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
  std::span<const LayerIds> users_;
  MlpSpec mlp_;
  MixerSizes mixer_;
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

/// Gives a layer of the sampler its share of the cache. `column` is where its part of a state starts.
void take_cache(Arena& arena, const std::string& prefix, const LayerCacheSpec& spec, const Activations& all,
                Index column, LayerActivations& layer) {
  const Activations::Sizes& sizes = all.sizes;
  if (!spec.delta) {
    const Index ring_slots =
        sizes.cache.states(sizes.cache_slots / kPageTokens) * sizes.cache.ring_pages() * kPageTokens;
    layer.kv =
        spec.take(arena, prefix + "kv", sizes.cache.is_in_ring(spec) ? ring_slots : sizes.cache_slots, true);
    return;
  }
  DeltaActivations& delta = layer.delta;
  if (all.states) {
    delta.history = columns(all.states, column, spec.delta.history_floats());
    delta.states = columns(all.states, column + spec.history_floats(), spec.delta.state_floats());
  }
  if (sizes.draft_rows == 0) return;
  delta.drafted_qkv = arena.take_rows(prefix + "drafted_qkv", spec.dtype, sizes.draft_rows,
                                      spec.delta.qkv_width() + spec.delta.value_width());
  delta.drafted_gates =
      arena.take_rows(prefix + "drafted_gates", DType::kF32, sizes.draft_rows, delta.gates.cols);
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
  if (std::ranges::any_of(config.layers, &LayerSpec::has_output_norms))
    normed_branch = arena.take_rows("normed_branch", type, sizes.rows, config.hidden);
  if (const Index floats = model.cache.recurrent_floats(); floats > 0 && sizes.cache_slots > 0)
    states = arena.take("states", DType::kF32, sizes.cache.states(sizes.cache_slots / kPageTokens), floats);

  LayerLayout common(arena, model, 0, config.depth(), "layer.");
  LayerActivations shared;
  if (sizes.keep < Keep::kEverything) shared = common.take_mlp_inputs(sizes.rows);
  if (sizes.keep < Keep::kOutputs) shared = common.take(sizes, shared);
  layers.resize(config.depth());
  Index state_column = 0;
  for (int index = 0; index < config.depth(); ++index) {
    if (sizes.only_layer.value_or(index) != index) continue;
    const std::string prefix = concat("layers.", index, ".");
    LayerLayout own(arena, model, index, 1, prefix);
    LayerActivations& layer = layers[index];
    const Keep keep = sizes.keep_of(index, config.depth());
    layer = keep == Keep::kEverything ? own.take_mlp_inputs(sizes.rows) : shared;
    layer.keep = keep;
    if (keep >= Keep::kOutputs) {
      layer = own.take(sizes, layer);
    } else if (keep != Keep::kNothing && index > 0) {
      layer.input = arena.take_rows(prefix + "input", type, sizes.rows, config.hidden);
    }
    if (keep == Keep::kAttention) own.take_attention(sizes.rows, layer);
    if (sizes.cache_slots > 0)
      take_cache(arena, prefix, model.cache.layers[index], *this, state_column, layer);
    state_column += model.cache.layers[index].recurrent_floats();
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
  if (std::ranges::any_of(config.layers, [](const LayerSpec& layer) {
        return layer.residual_multiplier != 1 || layer.has_output_norms;
      })) {
    branch = take("branch", rows, config.hidden);
  }
  low_rank = take_low_rank(arena, "gradient.low_rank", model, rows);
  const MixerSizes mixer(config.layers);
  attended = take("attended", rows, mixer.attended);
  qkv = take("qkv", rows, mixer.qkv);
  if (mixer.has_gates) gated_qkv = take("gated_qkv", rows, mixer.projected);
  if (mixer.delta) {
    delta_gates = take("delta.gates", rows, Index{2} * mixer.delta.value_heads);
    delta_work =
        arena.take_rows("gradient.delta.work", DType::kF32, rows, DeltaRuleBackward::work_width(mixer.delta));
  }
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
