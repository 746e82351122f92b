#pragma once

// What every kernel uses: launch order, BF16 vectors and reductions.

#include <cuda_bf16.h>

#include <cstdint>

#include "core/tensor.h"

#define HB_DEVICE __device__ __forceinline__

namespace halfbyte::cuda {

using Bf16 = std::uint16_t;

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
inline constexpr float kLog2e = 1.44269504F;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
inline constexpr bool kCompilingForHopper = true;
#else
inline constexpr bool kCompilingForHopper = false;
#endif

#if defined(__CUDA_ARCH_FEAT_SM120_ALL) || \
    (defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ / 100 == 12)
inline constexpr bool kCompilingForFp4 = true;
#else
inline constexpr bool kCompilingForFp4 = false;
#endif

HB_DEVICE int lane_index() { return static_cast<int>(threadIdx.x) % kWarp; }
HB_DEVICE int warp_index() { return static_cast<int>(threadIdx.x) / kWarp; }
HB_DEVICE Index thread_in_grid() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }
HB_DEVICE Index threads_in_grid() { return Index{gridDim.x} * blockDim.x; }

/// Lets the next kernel start its prologue, once every block has come this far.
HB_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Waits until the earlier kernels have ended. Before that a kernel may read its arguments, what was
/// uploaded, packed weights and earlier batches' keys and values, and only prefetch the rest.
HB_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

HB_DEVICE void await_inputs() {
  admit_next_kernel();
  await_earlier_kernels();
}

/// Blocks go to the first processors that have room, so a kernel whose load should be even must not start
/// while a large one is running. The small kernel ahead of it calls this.
HB_DEVICE void await_then_admit() {
  await_earlier_kernels();
  admit_next_kernel();
}

HB_DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
HB_DEVICE void prefetch_to_l1(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

/// The one exponential of the forward pass. It is exactly 1 at 0, and 0 below -126.
HB_DEVICE float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

HB_DEVICE float exp_fast(float x) { return exp2_fast(x * kLog2e); }
HB_DEVICE float sigmoid(float x) { return __fdividef(1.0F, 1.0F + exp_fast(-x)); }

/// The derivative of x * sigmoid(x).
HB_DEVICE float silu_slope(float x) {
  const float open = sigmoid(x);
  return open * (1 + x * (1 - open));
}

HB_DEVICE std::uint32_t pack_pair(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

HB_DEVICE float low_of(std::uint32_t pair) { return from_bits(pair << 16); }
HB_DEVICE float high_of(std::uint32_t pair) { return from_bits(pair & 0xFFFF0000U); }
HB_DEVICE Bf16 narrow(float value) { return static_cast<Bf16>(pack_pair(value, 0)); }

/// Unlike fmaxf it keeps a NaN, so that a quantizer cannot turn one into a finite code unseen.
struct MaxOrNan {
  HB_DEVICE float operator()(float a, float b) const {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
};

/// `value`, or NaN if `amax` is not finite.
HB_DEVICE float unless_broken(float value, float amax) { return amax <= kFloatMax ? value : NAN; }

/// Eight neighbours in a row: 16 bytes of BF16.
struct Eight {
  static constexpr int kSize = 8;

  HB_DEVICE static Eight from(uint4 bits) {
    return {{low_of(bits.x), high_of(bits.x), low_of(bits.y), high_of(bits.y), low_of(bits.z),
             high_of(bits.z), low_of(bits.w), high_of(bits.w)}};
  }

  HB_DEVICE static Eight load(const Bf16* at) { return from(*reinterpret_cast<const uint4*>(at)); }

  HB_DEVICE static Eight load(const float* at) {
    const float4 a = reinterpret_cast<const float4*>(at)[0];
    const float4 b = reinterpret_cast<const float4*>(at)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  /// From an F32 or BF16 tensor of any alignment, with zeros beyond its last column.
  HB_DEVICE static Eight load_ragged(const Tensor& x, Index row, Index col);

  /// f(0), ..., f(7).
  template <typename F>
  HB_DEVICE static Eight of(F f) {
    return {{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}};
  }

  HB_DEVICE uint4 bits() const {
    return {pack_pair(v[0], v[1]), pack_pair(v[2], v[3]), pack_pair(v[4], v[5]), pack_pair(v[6], v[7])};
  }

  HB_DEVICE Eight rounded() const { return from(bits()); }
  HB_DEVICE void store(Bf16* at) const { *reinterpret_cast<uint4*>(at) = bits(); }

  HB_DEVICE void store(float* at) const {
    reinterpret_cast<float4*>(at)[0] = {v[0], v[1], v[2], v[3]};
    reinterpret_cast<float4*>(at)[1] = {v[4], v[5], v[6], v[7]};
  }

  HB_DEVICE float operator[](int i) const { return v[i]; }

  /// total + this . other, in order.
  HB_DEVICE float dot(const Eight& other, float total) const {
    HB_UNROLL
    for (int i = 0; i < kSize; ++i) total = fmaf(v[i], other.v[i], total);
    return total;
  }

  HB_DEVICE float amax(float so_far) const {
    HB_UNROLL
    for (const float value : v) so_far = MaxOrNan{}(so_far, fabsf(value));
    return so_far;
  }

  float v[kSize];
};

HB_DEVICE float load_value(const Tensor& x, Index row, Index col) {
  return x.dtype == DType::kF32 ? x.row<float>(row)[col] : bf16_to_float(x.row<Bf16>(row)[col]);
}

HB_DEVICE void store_value(const Tensor& y, Index row, Index col, float value) {
  if (y.dtype == DType::kF32) {
    y.row<float>(row)[col] = value;
  } else {
    y.row<Bf16>(row)[col] = narrow(value);
  }
}

/// The first `count` of eight BF16 values.
HB_DEVICE void store_ragged(Bf16* to, uint4 bits, int count) {
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    to[i] = static_cast<Bf16>(bits.x);
    bits = {__funnelshift_r(bits.x, bits.y, 16), __funnelshift_r(bits.y, bits.z, 16),
            __funnelshift_r(bits.z, bits.w, 16), bits.w >> 16};
  }
}

static __device__ __noinline__ Eight load_one_by_one(Tensor x, Index row, Index col) {
  return Eight::of([&](int i) { return col + i < x.cols ? load_value(x, row, col + i) : 0.0F; });
}

HB_DEVICE Eight Eight::load_ragged(const Tensor& x, Index row, Index col) {
  const bool is_aligned = (reinterpret_cast<std::uintptr_t>(x.data) % 16 | x.stride % kSize) == 0;
  if (!is_aligned || col + kSize > x.cols) [[unlikely]]
    return load_one_by_one(x, row, col);
  return x.dtype == DType::kF32 ? load(x.row<float>(row) + col) : load(x.row<Bf16>(row) + col);
}

struct Add {
  template <typename T>
  HB_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  HB_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// A butterfly over each run of `Lanes` lanes; all of them get the same bits.
template <int Lanes = kWarp, typename T, typename Op>
HB_DEVICE T warp_reduce(T value, Op op) {
  HB_UNROLL
  for (int distance = 1; distance < Lanes; distance *= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// The sum over this lane and those before it.
template <typename T>
HB_DEVICE T warp_prefix(T value) {
  HB_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += before;
  }
  return value;
}

/// Over the whole block, in an order that its size alone decides. It is also a barrier.
template <typename T, typename Op>
HB_DEVICE T block_reduce(T value, Op op, T identity = 0) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, op);
  __syncthreads();
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  return warp_reduce(lane_index() < static_cast<int>(blockDim.x) / kWarp ? of_warp[lane_index()] : identity,
                     op);
}

/// The block's largest magnitude, or NaN if it has one. A kernel may call it once.
HB_DEVICE float largest_in_block(float magnitude) {
  __shared__ std::uint32_t of_warp[kWarp];
  of_warp[warp_index()] = __reduce_max_sync(kAllLanes, to_bits(magnitude));
  __syncthreads();
  const bool has_warp = lane_index() < static_cast<int>(blockDim.x) / kWarp;
  return from_bits(__reduce_max_sync(kAllLanes, has_warp ? of_warp[lane_index()] : 0));
}

/// Integers that sort as the floats do, with -0 as 0 and NaN lowest.
HB_DEVICE std::uint32_t order_key(float value) {
  const std::uint32_t bits = to_bits(value + 0.0F);
  return value != value ? 1U : (bits >> 31 != 0 ? ~bits : bits | 0x80000000U);
}

}  // namespace halfbyte::cuda
