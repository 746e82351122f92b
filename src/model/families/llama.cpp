// Llama 2 and 3, and models of their shape such as SmolLM2.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_llama(const ConfigFields& fields) {
  ModelSpec spec = read_decoder(fields, {});
  read_attention_bias(fields, spec);
  refuse_windowed_layers(fields);
  return spec;
}

const Family kLlama("llama", "LlamaForCausalLM", read_llama);

}  // namespace
}  // namespace halfbyte
