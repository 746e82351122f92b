#pragma once

// One token's inputs to the delta rule, as a warp holds them.

#include "backend/cuda/device/basics.cuh"
#include "backend/delta_ops.h"

namespace halfbyte::cuda {

HB_DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
HB_DEVICE float4 fma4(float4 a, float b, float4 c) {
  return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}
HB_DEVICE float dot4(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }

/// A warp holds a head's vector four values to a lane, with zeros beyond its `length`.
HB_DEVICE float4 load_wide(const Tensor& x, Index row, int first, int length) {
  return 4 * lane_index() < length ? reinterpret_cast<const float4*>(x.row<float>(row) + first)[lane_index()]
                                   : float4{};
}

/// The same in BF16. Widening is apart, since that waits for the load.
HB_DEVICE uint2 load_narrow(const Tensor& x, Index row, int first, int length) {
  return 4 * lane_index() < length ? reinterpret_cast<const uint2*>(x.row<Bf16>(row) + first)[lane_index()]
                                   : uint2{};
}

HB_DEVICE float4 widen(uint2 pairs) {
  return {low_of(pairs.x), high_of(pairs.x), low_of(pairs.y), high_of(pairs.y)};
}

HB_DEVICE void store_vector(const Tensor& y, Index row, int first, int length, float4 values) {
  if (4 * lane_index() >= length) return;
  *reinterpret_cast<uint2*>(y.row<Bf16>(row) + first + 4 * lane_index()) = {pack_pair(values.x, values.y),
                                                                            pack_pair(values.z, values.w)};
}

HB_DEVICE float dot_in_warp(float4 a, float4 b) { return warp_reduce(dot4(a, b), Add{}); }

/// One token's gates for one value head.
struct DeltaGates {
  /// Its b and a.
  HB_DEVICE static float2 load(const DeltaRule& op, Index row, int head) {
    return {op.gates.row<float>(row)[head], op.gates.row<float>(row)[op.shape.value_heads + head]};
  }

  HB_DEVICE DeltaGates(const DeltaRule& op, float2 loaded, int head)
      : beta(sigmoid(loaded.x)),
        rate(expf(op.log_rate.row<float>()[head])),
        step(loaded.y + op.step_bias.row<float>()[head]),
        log_decay(-rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))))) {}

  float beta;
  float rate;
  float step;
  float log_decay;
};

/// One token's scaled query and key for one key head. A whole warp makes it.
struct DeltaKeys {
  struct Loaded {
    uint2 q;
    uint2 k;
  };

  HB_DEVICE static Loaded load(const DeltaRule& op, Index row, int key_head) {
    const int column = key_head * op.shape.key_dim;
    return {load_narrow(op.qkv, row, column, op.shape.key_dim),
            load_narrow(op.qkv, row, op.shape.key_width() + column, op.shape.key_dim)};
  }

  HB_DEVICE DeltaKeys(const DeltaShape& shape, const Loaded& loaded)
      : q(widen(loaded.q)),
        k(widen(loaded.k)),
        q_factor(rsqrtf((dot_in_warp(q, q) + DeltaRule::kEpsilon) * static_cast<float>(shape.key_dim))),
        k_factor(rsqrtf(dot_in_warp(k, k) + DeltaRule::kEpsilon)) {
    q = q * q_factor;
    k = k * k_factor;
  }

  HB_DEVICE static int key_head_of(const DeltaShape& shape, int head) {
    return head / (shape.value_heads / shape.key_heads);
  }

  float4 q;
  float4 k;
  float q_factor;
  float k_factor;
};

}  // namespace halfbyte::cuda
