// IBM's Granite: Llama with four multipliers.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_granite(const ConfigFields& fields) {
  const auto multiplier = [&](const char* key) { return static_cast<float>(fields.positive(key, 1)); };
  ModelSpec spec = Family::named("llama").read(fields);
  spec.embedding_multiplier = multiplier("embedding_multiplier");
  spec.logit_multiplier = 1 / multiplier("logits_scaling");
  for (LayerSpec& layer : spec.layers) {
    layer.attention.shape.multiplier = multiplier("attention_multiplier");
    layer.residual_multiplier = multiplier("residual_multiplier");
  }
  return spec;
}

const Family kGranite("granite", "GraniteForCausalLM", read_granite);

}  // namespace
}  // namespace halfbyte
