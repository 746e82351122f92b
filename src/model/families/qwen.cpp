// Qwen2 has biased queries, keys and values, and Qwen3 has QK-norm. Each comes dense or with experts.

#include <algorithm>

#include "model/family.h"

namespace halfbyte {
namespace {

constexpr int kQwenPositions = 32768;

/// A sliding window is accepted only where it can never hide a key. `applies` is whether a layer has it.
void refuse_window(const ConfigFields& fields, const ModelSpec& spec, bool applies) {
  const bool enabled = fields.flag("use_sliding_window", false) && !fields.is_null("sliding_window");
  if (enabled && fields.integer("sliding_window", 0, 1 << 30, 4096) >= spec.max_positions) return;
  refuse_windowed_layers(fields);
  if (enabled && applies)
    fields.reject("use_sliding_window", "attention with a \"sliding_window\" is not supported");
}

void refuse_dense_window(const ConfigFields& fields, const ModelSpec& spec) {
  refuse_window(
      fields, spec,
      !fields.has("layer_types") && fields.integer("max_window_layers", 0, kMaxLayers, 28) < spec.depth());
}

void add_experts(const ConfigFields& fields, bool has_shared_expert, ModelSpec& spec) {
  MlpSpec mlp = read_experts(fields, "moe_intermediate_size");
  if (!mlp.is_sparse()) return;
  mlp.renormalize = fields.flag("norm_topk_prob", false);
  if (has_shared_expert) mlp.width = fields.integer("shared_expert_intermediate_size", 1, kMaxWidth);
  const int period = fields.integer("decoder_sparse_step", 1, kMaxLayers, 1);
  const std::vector<int> dense = fields.indices("mlp_only_layers", kMaxLayers);
  for (int index = period - 1; index < spec.depth(); index += period) {
    if (std::ranges::count(dense, index) == 0) spec.layers[index].mlp = mlp;
  }
}

ModelSpec read_qwen2(const ConfigFields& fields) {
  ModelSpec spec = read_decoder(fields, {.kv_heads = 32, .max_positions = kQwenPositions});
  for (LayerSpec& layer : spec.layers) layer.attention.qkv_bias = true;
  refuse_dense_window(fields, spec);
  return spec;
}

ModelSpec read_qwen2_moe(const ConfigFields& fields) {
  ModelSpec spec = read_decoder(fields, {.kv_heads = 16, .max_positions = kQwenPositions});
  for (LayerSpec& layer : spec.layers) layer.attention.qkv_bias = fields.flag("qkv_bias", true);
  refuse_window(fields, spec, !fields.has("layer_types"));
  add_experts(fields, true, spec);
  return spec;
}

ModelSpec read_qwen3_decoder(const ConfigFields& fields, int kv_heads, int head_dim) {
  ModelSpec spec = read_decoder(fields, {kv_heads, head_dim, kQwenPositions});
  read_attention_bias(fields, spec);
  for (LayerSpec& layer : spec.layers) layer.attention.head_norms = true;
  return spec;
}

ModelSpec read_qwen3(const ConfigFields& fields) {
  ModelSpec spec = read_qwen3_decoder(fields, 32, 128);
  refuse_dense_window(fields, spec);
  return spec;
}

ModelSpec read_qwen3_moe(const ConfigFields& fields) {
  ModelSpec spec = read_qwen3_decoder(fields, 4, 0);
  refuse_window(fields, spec, true);  // transformers ignores this family's "layer_types".
  add_experts(fields, false, spec);
  return spec;
}

const Family kQwen2("qwen2", "Qwen2ForCausalLM", read_qwen2);
const Family kQwen2Moe("qwen2_moe", "Qwen2MoeForCausalLM", read_qwen2_moe);
const Family kQwen3("qwen3", "Qwen3ForCausalLM", read_qwen3);
const Family kQwen3Moe("qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe);

}  // namespace
}  // namespace halfbyte
