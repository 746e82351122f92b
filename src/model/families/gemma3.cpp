// Gemma 3: a sliding window in most layers, with a rotary embedding of their own, and a norm on each side of
// each block. The larger ones have a vision tower, which is never run.

#include <cmath>

#include "model/family.h"
#include "model/rotary.h"

namespace halfbyte {
namespace {

/// The published configs leave out even sizes, where they are transformers' defaults.
ConfigFields with_gemma_defaults(const ConfigFields& fields) {
  return fields.with_defaults({{"vocab_size", 262208},
                               {"hidden_size", 2304},
                               {"intermediate_size", 9216},
                               {"num_hidden_layers", 26},
                               {"num_attention_heads", 8},
                               {"sliding_window", 4096},
                               {"tie_word_embeddings", true}});
}

/// transformers 5 has a section of "rope_parameters" for each type of layer. In 4, all but the local base is
/// for full attention.
RotarySpec read_gemma_rotary(const ConfigFields& fields, bool is_local, ModelSpec& spec) {
  const char* type = is_local ? kSlidingAttention : kFullAttention;
  Json own = {{"rope_theta",
               is_local ? fields.positive("rope_local_base_freq", 1e4) : fields.positive("rope_theta", 1e6)}};
  if (fields.has("rope_parameters") && fields.section("rope_parameters").has(type))
    own.update(fields.section("rope_parameters").section(type).object());
  if (!is_local && fields.has("rope_scaling")) own.update(fields.section("rope_scaling").object());
  int reach = spec.max_positions;  // Its "max_position_embeddings" is already the scaled length.
  return read_rotary({{{"rope_parameters", own}}, fields.origin()}, spec.attention_shape().head_dim, {},
                     reach);
}

ModelSpec read_gemma3_text(const ConfigFields& given) {
  const ConfigFields fields = with_gemma_defaults(given);
  if (fields.text("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    fields.reject("hidden_activation", "only gelu_pytorch_tanh is supported");
  for (const char* key : {"final_logit_softcapping", "attn_logit_softcapping"}) {
    if (fields.has(key)) fields.reject(key, "soft-capping is not supported");
  }
  if (fields.flag("use_bidirectional_attention", false))
    fields.reject("use_bidirectional_attention", "only causal attention is supported");
  ModelSpec spec = read_decoder(fields.without({"hidden_act", "rope_parameters", "rope_scaling"}),
                                {.kv_heads = 4, .head_dim = 256, .max_positions = 131072});
  read_attention_bias(fields, spec);
  spec.has_centred_norms = true;
  spec.embedding_multiplier = std::sqrt(static_cast<float>(spec.hidden));
  spec.rotaries = {read_gemma_rotary(fields, false, spec), read_gemma_rotary(fields, true, spec)};
  const int period = fields.integer("sliding_window_pattern", 1, kMaxLayers, 6);
  const std::vector<bool> is_local =
      read_layer_types(fields, spec, kSlidingAttention, [&](int layer) { return (layer + 1) % period != 0; });
  read_window(fields, 0, is_local, spec);
  for (int index = 0; LayerSpec& layer : spec.layers) {
    layer.attention.rotary = is_local[index++] ? 1 : 0;
    layer.attention.head_norms = layer.has_output_norms = true;
    layer.attention.shape.multiplier =
        static_cast<float>(1 / std::sqrt(fields.positive("query_pre_attn_scalar", 256)));
    layer.mlp.width = fields.integer("intermediate_size", 1, kMaxWidth);
    layer.mlp.gating.kind = Gating::Kind::kGelu;
  }
  spec.names.mlp_norm = "pre_feedforward_layernorm";
  return spec;
}

ModelSpec read_gemma3(const ConfigFields& fields) {
  ModelSpec spec = read_text_model(fields, "gemma3_text", "language_model.model");
  spec.names.aliases = {{"model.language_model.", "language_model.model."}};
  spec.names.rare_aliases = {{"language_model.lm_head.", "lm_head."}};
  spec.names.carried = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                        "model.multi_modal_projector."};
  return spec;
}

const Family kGemma3Text("gemma3_text", "Gemma3ForCausalLM", read_gemma3_text);
const Family kGemma3("gemma3", "Gemma3ForConditionalGeneration", read_gemma3);

}  // namespace
}  // namespace halfbyte
