// Mistral: Llama with a sliding window, which its later releases turn off.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_mistral(const ConfigFields& fields) {
  ModelSpec spec = read_decoder(fields, {.kv_heads = 8, .max_positions = 131072});
  keep_within_window(fields, 4096, spec);
  return spec;
}

const Family kMistral("mistral", "MistralForCausalLM", read_mistral);

}  // namespace
}  // namespace halfbyte
