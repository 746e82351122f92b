// Granite with experts, which its checkpoints stack.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_granite_moe(const ConfigFields& fields) {
  ModelSpec spec = Family::named("granite").read(fields);
  for (LayerSpec& layer : spec.layers) {
    layer.mlp = read_experts(fields, "intermediate_size");
    layer.mlp.renormalize = true;
  }
  TensorNames& names = spec.names;
  names.router = "block_sparse_moe.router.layer";
  names.stacked_gate_up = "block_sparse_moe.input_linear.weight";
  names.stacked_down = "block_sparse_moe.output_linear.weight";
  names.saves_stacked = true;
  // A quantized export has a module for each expert, under the names that vLLM gives them.
  names.expert = MlpNames::within("block_sparse_moe.experts.{}", "w1", "w3", "w2");
  names.aliases = {{"router.weight", "router.layer.weight"},
                   {"experts.gate_up_proj", "input_linear.weight"},
                   {"experts.down_proj", "output_linear.weight"}};
  return spec;
}

const Family kGraniteMoe("granitemoe", "GraniteMoeForCausalLM", read_granite_moe);

}  // namespace
}  // namespace halfbyte
