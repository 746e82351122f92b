#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/rows.h"
#include "backend/cpu/scalar_ops.h"

namespace halfbyte::cpu::HB_FAMILY {

// Those that have a `run_scalar` are left undefined.
#define HB_DECLARE(Op) void run(Workers& workers, const Op& op);
HB_FOR_EACH_OP(HB_DECLARE)
#undef HB_DECLARE

}  // namespace halfbyte::cpu::HB_FAMILY
