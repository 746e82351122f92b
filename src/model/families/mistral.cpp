// Mistral: Llama with a sliding window, which its later releases turn off.

#include "model/family.h"

namespace halfbyte {
namespace {

ModelSpec read_mistral(const ConfigFields& fields) {
  ModelSpec spec = read_decoder(fields, {.kv_heads = 8, .max_positions = 131072});
  // transformers takes a config with "layer_types" for Ministral's.
  const auto all = [](int /*layer*/) { return true; };
  read_window(fields, 4096,
              fields.has("layer_types") ? read_layer_types(fields, spec, kSlidingAttention, all)
                                        : std::vector<bool>(),
              spec);
  return spec;
}

const Family kMistral("mistral", "MistralForCausalLM", read_mistral);

}  // namespace
}  // namespace halfbyte
