// Llama 2 and 3, and models of their shape such as SmolLM2.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_llama(const ConfigFields& fields) {
  ModelSpec spec = read_decoder(fields, {});
  read_attention_bias(fields, spec);
  for (const Json& type : fields.has("layer_types") ? fields.at("layer_types") : Json::array()) {
    if (type != kFullAttention) fields.reject("layer_types", "this family has only full attention");
  }
  return spec;
}

const Family kLlama("llama", "LlamaForCausalLM", read_llama);

}  // namespace
}  // namespace halfbyte
