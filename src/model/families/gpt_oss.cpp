// gpt-oss: attention sinks, a sliding window in every other layer, biases throughout, and a clamped SwiGLU.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_gpt_oss(const ConfigFields& given) {
  Json defaults = {{"attention_bias", true}};
  if (!given.has("rope_parameters") && !given.has("rope_scaling")) {
    defaults["rope_parameters"] = {{"rope_type", "yarn"},
                                   {"factor", 32},
                                   {"truncate", false},
                                   {"original_max_position_embeddings", 4096}};
  }
  const ConfigFields fields = given.with_defaults(defaults);
  ModelSpec spec = read_decoder(
      fields,
      {.kv_heads = 8, .head_dim = 64, .max_positions = 131072, .norm_epsilon = 1e-5, .rope_theta = 150000});
  read_attention_bias(fields, spec);
  read_window(fields, 128,
              read_layer_types(fields, spec, kSlidingAttention, [](int layer) { return layer % 2 == 0; }),
              spec);
  MlpSpec mlp = read_experts(fields, "intermediate_size");
  require(mlp.is_sparse(), fields.origin(), ": \"num_local_experts\" must be at least 1");
  mlp.renormalize = mlp.has_biases = true;
  mlp.gating = {Gating::Kind::kClamped, static_cast<float>(fields.positive("swiglu_alpha", 1.702)),
                static_cast<float>(fields.positive("swiglu_limit", 7))};
  for (LayerSpec& layer : spec.layers) {
    layer.attention.has_sinks = true;
    layer.mlp = mlp;
  }
  TensorNames& names = spec.names;
  names.router = "mlp.router";
  names.expert.gate = "mlp.experts.{}.gate_up_proj";
  names.saves_stacked = names.stacks_transposed = true;
  return spec;
}

const Family kGptOss("gpt_oss", "GptOssForCausalLM", read_gpt_oss);

}  // namespace
}  // namespace halfbyte
