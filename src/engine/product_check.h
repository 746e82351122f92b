#pragma once

#include "backend/backend.h"

namespace halfbyte {

/// Refuses a device whose NVFP4 products give a wrong answer, forward or backward, or one that depends on the
/// batch. The operands are made of chosen codes and scales, so the right answers are known exactly.
void check_nvfp4_products(Backend& backend);

}  // namespace halfbyte
