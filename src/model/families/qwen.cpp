// Qwen2 has biased queries, keys and values, and Qwen3 has QK-norm. Each comes dense or with experts.

#include <algorithm>

#include "model/family.h"

namespace halfbyte {
namespace {

constexpr int kQwenPositions = 32768;
constexpr int kQwenWindow = 4096;

bool uses_window(const ConfigFields& fields) {
  return fields.flag("use_sliding_window", false) && !fields.is_null("sliding_window");
}

/// Without "layer_types", `slides` says which layers have the window, given "max_window_layers".
void read_qwen_window(const ConfigFields& fields, bool (*slides)(int layer, int bound), ModelSpec& spec) {
  const bool is_used = uses_window(fields);
  const std::vector<bool> slide = read_layer_types(fields, spec, kSlidingAttention, [&](int layer) {
    return is_used && slides(layer, fields.integer("max_window_layers", 0, kMaxLayers, 28));
  });
  if (is_used) return read_window(fields, kQwenWindow, slide, spec);
  require(std::ranges::count(slide, true) == 0, fields.origin(), ": \"layer_types\" has \"",
          kSlidingAttention, "\", which needs \"use_sliding_window\" and a \"sliding_window\"");
}

void read_dense_window(const ConfigFields& fields, ModelSpec& spec) {
  read_qwen_window(fields, [](int layer, int bound) { return layer >= bound; }, spec);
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
  read_dense_window(fields, spec);
  return spec;
}

ModelSpec read_qwen2_moe(const ConfigFields& fields) {
  ModelSpec spec = read_decoder(fields, {.kv_heads = 16, .max_positions = kQwenPositions});
  for (LayerSpec& layer : spec.layers) layer.attention.qkv_bias = fields.flag("qkv_bias", true);
  read_qwen_window(fields, [](int layer, int bound) { return layer % 2 == 0 && layer < bound; }, spec);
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
  read_dense_window(fields, spec);
  return spec;
}

ModelSpec read_qwen3_moe(const ConfigFields& fields) {
  ModelSpec spec = read_qwen3_decoder(fields, 4, 0);
  // transformers gives this family's window to every layer, whatever their types.
  read_layer_types(fields, spec, kSlidingAttention, [](int /*layer*/) { return false; });
  if (uses_window(fields)) read_window(fields, kQwenWindow, {}, spec);
  add_experts(fields, false, spec);
  return spec;
}

const Family kQwen2("qwen2", "Qwen2ForCausalLM", read_qwen2);
const Family kQwen2Moe("qwen2_moe", "Qwen2MoeForCausalLM", read_qwen2_moe);
const Family kQwen3("qwen3", "Qwen3ForCausalLM", read_qwen3);
const Family kQwen3Moe("qwen3_moe", "Qwen3MoeForCausalLM", read_qwen3_moe);

}  // namespace
}  // namespace halfbyte
