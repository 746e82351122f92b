// Qwen3.5, 3.6 and 3.8: Gated DeltaNet in most layers, and gated attention in the rest. Each comes dense or
// with experts, and by itself or beside a vision tower, which is never run.

#include "model/family.h"

namespace halfbyte {
namespace {

constexpr const char* kLinearAttention = "linear_attention";

DeltaShape read_delta_net(const ConfigFields& fields) {
  constexpr int kMostTaps = 16;
  const DeltaShape shape{.key_heads = fields.integer("linear_num_key_heads", 1, kMaxHeads, 16),
                         .value_heads = fields.integer("linear_num_value_heads", 1, kMaxHeads, 32),
                         .key_dim = fields.integer("linear_key_head_dim", 1, kMaxHeadDim, 128),
                         .value_dim = fields.integer("linear_value_head_dim", 1, kMaxHeadDim, 128),
                         .taps = fields.integer("linear_conv_kernel_dim", 2, kMostTaps, 4)};
  require(shape.value_heads % shape.key_heads == 0, fields.origin(), ": \"linear_num_key_heads\" is ",
          shape.key_heads, "; it must divide \"linear_num_value_heads\", ", shape.value_heads);
  return shape;
}

ModelSpec read_hybrid(const ConfigFields& fields, int kv_heads) {
  if (!fields.flag("attn_output_gate", true))
    fields.reject("attn_output_gate", "only gated attention is supported");
  if (const std::string gate = fields.text("output_gate_type", "silu"); gate != "silu" && gate != "swish")
    fields.reject("output_gate_type", "only silu is supported");
  ModelSpec spec = read_decoder(
      fields, {.kv_heads = kv_heads, .head_dim = 256, .max_positions = 32768, .rotary_share = 0.25});
  read_attention_bias(fields, spec);
  spec.has_centred_norms = true;
  const int period = fields.integer("full_attention_interval", 1, kMaxLayers, 4);
  const std::vector<bool> is_linear =
      read_layer_types(fields, spec, kLinearAttention, [&](int layer) { return (layer + 1) % period != 0; });
  const DeltaShape delta = read_delta_net(fields);
  for (int index = 0; LayerSpec& layer : spec.layers) {
    layer.attention.head_norms = layer.attention.is_gated = true;
    if (is_linear[index++]) layer.delta = delta;
  }
  spec.names.rare_aliases = {{"model.language_model.", "model."}};
  spec.names.carried = {"mtp.", "model.visual."};
  return spec;
}

ModelSpec read_qwen3_5_text(const ConfigFields& fields) { return read_hybrid(fields, 4); }

ModelSpec read_qwen3_5_moe_text(const ConfigFields& fields) {
  ModelSpec spec = read_hybrid(fields, 2);
  MlpSpec mlp = read_experts(fields, "moe_intermediate_size");
  if (!mlp.is_sparse()) fields.reject("num_experts", "expected at least one");
  mlp.renormalize = true;
  mlp.width = fields.integer("shared_expert_intermediate_size", 1, kMaxWidth);
  for (LayerSpec& layer : spec.layers) layer.mlp = mlp;
  spec.names.saves_stacked = true;
  return spec;
}

ModelSpec read_qwen3_5(const ConfigFields& fields) {
  ModelSpec spec = read_text_model(fields, fields.text("model_type") + "_text", "model.language_model");
  spec.names.rare_aliases.clear();
  return spec;
}

const Family kQwen35Text("qwen3_5_text", "Qwen3_5ForCausalLM", read_qwen3_5_text);
const Family kQwen35MoeText("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", read_qwen3_5_moe_text);
const Family kQwen35("qwen3_5", "Qwen3_5ForConditionalGeneration", read_qwen3_5);
const Family kQwen35Moe("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", read_qwen3_5);

}  // namespace
}  // namespace halfbyte
