#pragma once

// One table of ops for each instruction set, from the sources in kernels/.

#include "backend/cpu/workers.h"
#include "backend/ops.h"

namespace halfbyte::cpu {

template <typename Op>
using Kernel = void(Workers&, const Op&);

struct Kernels {
#define HB_DECLARE(Op) Kernel<Op>* run_##Op;
  HB_FOR_EACH_OP(HB_DECLARE)
#undef HB_DECLARE
};

// clang-format off
namespace portable { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512_bf16 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
// clang-format on

namespace avx512_bf16 {
/// With its products on AMX, or on that unit's emulated twin.
Kernel<LinearBackward> run_on_tiles;
Kernel<LinearBackward> run_on_emulated_tiles;
}  // namespace avx512_bf16

namespace avx2 {
Kernel<LinearBackward> run_on_emulated_tiles;
}  // namespace avx2

}  // namespace halfbyte::cpu
