#pragma once

#include "model/config_fields.h"
#include "model/spec.h"

namespace halfbyte {

/// Unscaled, "linear", "llama3" or "yarn". Scaling that reaches past `max_positions` raises it, as in vLLM.
RotarySpec read_rotary(const ConfigFields& fields, int head_dim, double default_theta, int& max_positions);

}  // namespace halfbyte
