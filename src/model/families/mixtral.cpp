// Mixtral: Mistral with experts.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_mixtral(const ConfigFields& fields) {
  ModelSpec spec =
      read_decoder(fields, {.kv_heads = 8, .max_positions = 131072, .norm_epsilon = 1e-5, .rope_theta = 1e6});
  read_window(fields, 0, {}, spec);
  for (LayerSpec& layer : spec.layers) {
    layer.mlp = read_experts(fields, "intermediate_size");
    layer.mlp.renormalize = true;
  }
  TensorNames& names = spec.names;
  names.router = "block_sparse_moe.gate";
  names.expert = MlpNames::within("block_sparse_moe.experts.{}", "w1", "w3", "w2");
  names.stacked_gate_up = "block_sparse_moe.experts.gate_up_proj";
  names.stacked_down = "block_sparse_moe.experts.down_proj";
  names.aliases = {{".mlp.", ".block_sparse_moe."}};
  return spec;
}

const Family kMixtral("mixtral", "MixtralForCausalLM", read_mixtral);

}  // namespace
}  // namespace halfbyte
