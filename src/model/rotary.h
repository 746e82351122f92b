#pragma once

#include "model/family.h"

namespace halfbyte {

/// Unscaled, "linear", "llama3" or "yarn". Scaling that reaches past `max_positions` raises it, as in vLLM.
RotarySpec read_rotary(const ConfigFields& fields, int head_dim, const DecoderDefaults& defaults,
                       int& max_positions);

}  // namespace halfbyte
