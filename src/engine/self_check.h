#pragma once

#include "backend/backend.h"

namespace halfbyte {

/// Refuses the device, naming the fault, unless:
/// - its NVFP4 products give known answers (see product_check.h);
/// - a tiny model's sampler and trainer give the same bits, and the CPU nearly the same values;
/// - that model's gradients and updates are nearly the CPU's.
void self_check(Backend& backend);

}  // namespace halfbyte
