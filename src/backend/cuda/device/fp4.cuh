#pragma once

// The one use of FP4 tensor cores, and its emulated twin. Nothing else differs between the kernels that
// sm_120 runs and those that any other card can.

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/device/fp4_twin.h"

namespace halfbyte::cuda::fp4 {

/// A warp's operands, as one of its lanes reads them. All lanes must ask together.
struct Shuffled {
  HB_INLINE static std::uint32_t from(int lane, std::uint32_t own) {
#if defined(__CUDA_ARCH__)
    own = __shfl_sync(kAllLanes, own, lane);
#endif
    return own;
  }

  HB_INLINE Left left(int lane) const {
    return {{from(lane, a.codes[0]), from(lane, a.codes[1]), from(lane, a.codes[2]), from(lane, a.codes[3])},
            from(lane, a.scales)};
  }

  HB_INLINE Right right(int lane) const {
    return {{from(lane, b.codes[0]), from(lane, b.codes[1])}, from(lane, b.scales)};
  }

  Left a;
  Right b;
};

/// Out of line, since it is about a thousand instructions.
static __device__ __noinline__ float emulate_in_warp(Shuffled warp, int which, float sum) {
  __syncwarp();
  return emulate(warp, lane_index(), which, sum);
}

/// Adds a 16 x 8 x 64 product to each lane's four sums.
template <bool Emulated>
HB_DEVICE void add_16x8(float* d, const Left& a, const Right& b) {
  if constexpr (Emulated) {
    HB_UNROLL
    for (int which = 0; which < 4; ++which) d[which] = emulate_in_warp({a, b}, which, d[which]);
  } else {
    asm("mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, {%10}, {0, 0}, {%11}, {0, 0};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.codes[0]), "r"(a.codes[1]), "r"(a.codes[2]), "r"(a.codes[3]), "r"(b.codes[0]),
          "r"(b.codes[1]), "r"(a.scales), "r"(b.scales));
  }
}

}  // namespace halfbyte::cuda::fp4
