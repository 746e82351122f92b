#include "model/parameters.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/operands.h"
#include "core/check.h"

namespace halfbyte {
namespace {

/// Adds the parameters of one layer, or those outside the layers.
class Builder {
 public:
  Builder(std::vector<Parameter>& all, const ModelSpec& spec, int layer)
      : all_(all),
        layer_(layer),
        has_centred_norms_(spec.has_centred_norms),
        ours_(layer < 0 ? "" : concat("layers.", layer, ".")),
        theirs_(layer < 0 ? "" : concat(spec.names.layers, ".", layer, ".")) {}

  ParameterId matrix(const std::string& name, Role role, Index cols, std::vector<Part> modules,
                     Index experts = 1) {
    const Index rows = complete(modules, ".weight");
    return add({ours_ + name, role, layer_, experts, rows, cols, std::move(modules)});
  }

  /// With no `suffix`, the parts name tensors and not modules.
  ParameterId vector(const std::string& name, Role role, std::vector<Part> modules, const char* suffix = "") {
    const Index cols = complete(modules, suffix);
    return add({ours_ + name, role, layer_, 1, 1, cols, std::move(modules)});
  }

  ParameterId norm(const std::string& name, const std::string& module, Index width) {
    const ParameterId id = vector(name, Role::kNorm, {{module, width}}, ".weight");
    all_[id].is_centred = has_centred_norms_;
    return id;
  }

  LinearIds projection(const std::string& name, Index cols, const std::vector<Part>& modules, bool biased,
                       Role role = Role::kAttention) {
    return {matrix(name, role, cols, modules),
            biased ? vector(name + "_bias", Role::kBias, modules, ".bias") : kAbsent};
  }

  MlpIds mlp(const std::string& name, const MlpNames& names, Role role, Index hidden, Index width,
             Index experts = 1, bool is_interleaved = false) {
    const std::vector<Part> gate_up = is_interleaved
                                          ? std::vector<Part>{{names.gate, 2 * width}}
                                          : std::vector<Part>{{names.gate, width}, {names.up, width}};
    return {{matrix(name + ".gate_up", role, hidden, gate_up, experts)},
            {matrix(name + ".down", role, width, {{names.down, hidden}}, experts)}};
  }

  MlpIds experts(const TensorNames& names, Index hidden, const MlpSpec& spec) {
    MlpIds ids = mlp("experts", names.expert, Role::kExpert, hidden, spec.expert_width, spec.experts,
                     spec.gating.kind == Gating::Kind::kClamped);
    const auto biases = [&](const char* name, const std::string& stacked, Index outputs) {
      return vector(name, Role::kBias, {{stacked, spec.experts * outputs, {spec.experts, outputs}}}, "_bias");
    };
    if (spec.has_biases) {
      ids.gate_up.bias = biases("experts.gate_up_bias", names.stacked_gate_up, Index{2} * spec.expert_width);
      ids.down.bias = biases("experts.down_bias", names.stacked_down, hidden);
    }
    Parameter& gate_up = all_[ids.gate_up.weight];
    Parameter& down = all_[ids.down.weight];
    gate_up.stacked_name = theirs_ + names.stacked_gate_up;
    down.stacked_name = theirs_ + names.stacked_down;
    gate_up.active_experts = down.active_experts = spec.top_k;
    return ids;
  }

 private:
  /// Turns module names into tensor names, and returns the parts' total size.
  Index complete(std::vector<Part>& modules, const char* suffix) const {
    Index total = 0;
    for (Part& part : modules) {
      part.name = theirs_ + part.name + suffix;
      total += part.size;
    }
    return total;
  }

  ParameterId add(Parameter parameter) {
    all_.push_back(std::move(parameter));
    return static_cast<ParameterId>(all_.size()) - 1;
  }

  std::vector<Parameter>& all_;
  int layer_;
  bool has_centred_norms_;
  std::string ours_;
  std::string theirs_;
};

void add_attention(Builder& add, const TensorNames& names, Index hidden, const AttentionSpec& spec,
                   LayerIds& ids) {
  const AttentionShape& shape = spec.shape;
  const Index queries = Index{spec.is_gated ? 2 : 1} * shape.query_width();
  ids.qkv = add.projection(
      "qkv", hidden, {{names.query, queries}, {names.key, shape.kv_width()}, {names.value, shape.kv_width()}},
      spec.qkv_bias);
  if (spec.head_norms) {
    ids.query_norm = add.norm("query_norm", names.query_norm, shape.head_dim);
    ids.key_norm = add.norm("key_norm", names.key_norm, shape.head_dim);
  }
  if (spec.has_sinks) ids.sinks = add.vector("sinks", Role::kBias, {{names.sinks, shape.heads}});
  ids.output = add.projection("output", shape.query_width(), {{names.output, hidden}}, spec.output_bias);
}

void add_delta_net(Builder& add, const std::string& module, Index hidden, const DeltaShape& shape,
                   LayerIds& ids) {
  const Index heads = shape.value_heads;
  const Index channels = shape.qkv_width();
  ids.qkv = add.projection(
      "qkv", hidden, {{module + ".in_proj_qkv", channels}, {module + ".in_proj_z", shape.value_width()}},
      false);
  ids.delta = {
      add.projection("delta.gates", hidden, {{module + ".in_proj_b", heads}, {module + ".in_proj_a", heads}},
                     false, Role::kRouter),
      add.vector("delta.filter", Role::kFilter,
                 {{module + ".conv1d.weight", channels * shape.taps, {channels, 1, shape.taps}}}),
      add.vector("delta.log_rate", Role::kBias, {{module + ".A_log", heads}}),
      add.vector("delta.step_bias", Role::kBias, {{module + ".dt_bias", heads}}),
      add.vector("delta.norm", Role::kNorm, {{module + ".norm.weight", shape.value_dim}})};
  ids.output = add.projection("output", shape.value_width(), {{module + ".out_proj", hidden}}, false);
}

LayerIds add_layer(Builder add, const TensorNames& names, Index hidden, const LayerSpec& spec) {
  const MlpSpec& mlp = spec.mlp;
  LayerIds ids;
  ids.attention_norm = add.norm("attention_norm", names.attention_norm, hidden);
  spec.delta ? add_delta_net(add, names.delta_net, hidden, spec.delta, ids)
             : add_attention(add, names, hidden, spec.attention, ids);
  ids.mlp_norm = add.norm("mlp_norm", names.mlp_norm, hidden);
  if (spec.has_output_norms) {
    ids.attention_output_norm = add.norm("attention_output_norm", names.attention_output_norm, hidden);
    ids.mlp_output_norm = add.norm("mlp_output_norm", names.mlp_output_norm, hidden);
  }
  if (!mlp.is_sparse()) {
    ids.direct = add.mlp("mlp", names.mlp, Role::kExpert, hidden, mlp.width);
    return ids;
  }
  std::vector<Part> gates = {{names.router, mlp.experts}};
  if (mlp.has_shared_expert()) gates.push_back({names.shared_expert_gate, 1});
  ids.router = add.projection("router", hidden, gates, mlp.has_biases, Role::kRouter);
  ids.routed = add.experts(names, hidden, mlp);
  if (mlp.has_shared_expert())
    ids.direct = add.mlp("shared", names.shared_expert, Role::kSharedExpert, hidden, mlp.width);
  return ids;
}

Adapter add_adapter(std::vector<Parameter>& all, const AdapterSpec& spec) {
  const Parameter weight = all[spec.weight];
  const bool is_whole = spec.part == AdapterSpec::kEveryPart;
  const auto add = [&](const char* factor, Index cols) {
    const std::string name = concat(weight.name, is_whole ? "" : concat(".", spec.part), factor);
    const Index rows = round_up(spec.rank, LowRank::kRankMultiple);
    all.push_back({name, Role::kAdapter, weight.layer, weight.experts, rows, cols, {{name, rows}}});
    all.back().active_experts = weight.active_experts;
    return static_cast<ParameterId>(all.size()) - 1;
  };
  Adapter adapter{spec, add(".lora_a", weight.cols),
                  add(".lora_b", is_whole ? weight.rows : weight.parts[spec.part].size)};
  for (int part = 0; part < spec.part; ++part) adapter.first_output += weight.parts[part].size;
  return adapter;
}

}  // namespace

bool is_named_by(const std::string& tensor, const std::string& pattern) {
  const std::string loose = "*." + pattern + (pattern.ends_with('.') ? "*" : ".*");
  return fnmatch(loose.c_str(), ("." + tensor + ".").c_str(), 0) == 0;
}

std::string Part::name_for(Index expert) const {
  const std::size_t hole = name.find("{}");
  return hole == std::string::npos ? name : std::string(name).replace(hole, 2, std::to_string(expert));
}

std::vector<Index> Parameter::shape_of(const Part& part) const {
  if (!part.shape.empty()) return part.shape;
  return is_vector() ? std::vector<Index>{part.size} : std::vector<Index>{part.size, cols};
}

double Parameter::share_read(double tokens) const {
  return 1 - std::pow(1 - active_experts / static_cast<double>(experts), tokens);
}

ParameterTable::ParameterTable(const ModelConfig& config, std::span<const AdapterSpec> specs) {
  const TensorNames& names = config.names;
  Builder add(all, config, kNoLayer);
  embedding =
      add.matrix("embedding", Role::kEmbedding, config.hidden, {{names.embedding, config.vocabulary}});
  for (int layer = 0; layer < config.depth(); ++layer) {
    layers.push_back(add_layer(Builder(all, config, layer), names, config.hidden, config.layers[layer]));
  }
  final_norm = add.norm("final_norm", names.final_norm, config.hidden);
  head.weight = config.tied_head
                    ? embedding
                    : add.matrix("head", Role::kHead, config.hidden, {{names.head, config.vocabulary}});
  base_size = size();
  for (Parameter& parameter : all) parameter.is_trainable = specs.empty();
  std::vector<AdapterSpec> sorted(specs.begin(), specs.end());
  std::ranges::sort(sorted, {}, [](const AdapterSpec& spec) { return std::pair(spec.weight, spec.part); });
  for (const AdapterSpec& spec : sorted) adapters.push_back(add_adapter(all, spec));
}

std::span<const Adapter> ParameterTable::adapters_of(ParameterId weight) const {
  return std::ranges::equal_range(adapters, weight, {}, &Adapter::weight);
}

}  // namespace halfbyte
