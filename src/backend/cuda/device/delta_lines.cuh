#pragma once

// A head's state is a square of independent lines, each of up to 128 values. Eight lanes hold two lines in
// registers.

#include "backend/cuda/device/delta_inputs.cuh"

namespace halfbyte::cuda {

inline constexpr int kLineLanes = 8;
inline constexpr int kOwnLines = 2;

/// A lane's share of a line: every eighth group of four values.
struct Line {
  static constexpr int kParts = kWarp / kLineLanes;

  HB_DEVICE static int place(int part) {
    return part * kLineLanes + static_cast<int>(threadIdx.x) % kLineLanes;
  }

  HB_DEVICE void add_from(const float* line, int length) {
    HB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (4 * place(part) < length)
        parts[part] = fma4(reinterpret_cast<const float4*>(line)[place(part)], 1, parts[part]);
    }
  }

  HB_DEVICE void load(const float* line, int length) {
    HB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (4 * place(part) < length) parts[part] = reinterpret_cast<const float4*>(line)[place(part)];
    }
  }

  HB_DEVICE void store(float* line, int length) const {
    HB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (4 * place(part) < length) reinterpret_cast<float4*>(line)[place(part)] = parts[part];
    }
  }

  float4 parts[kParts] = {};
};

HB_DEVICE float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
HB_DEVICE float2 operator-(float2 a, float2 b) { return {a.x - b.x, a.y - b.y}; }

/// A lane's share of its two lines. A `float2` has a value for each.
struct Lines {
  HB_DEVICE void scale(float factor) {
    HB_UNROLL
    for (int part = 0; part < Line::kParts; ++part) {
      own[0].parts[part] = own[0].parts[part] * factor;
      own[1].parts[part] = own[1].parts[part] * factor;
    }
  }

  HB_DEVICE void add(const Line& other, float2 weights) {
    HB_UNROLL
    for (int part = 0; part < Line::kParts; ++part) {
      own[0].parts[part] = fma4(other.parts[part], weights.x, own[0].parts[part]);
      own[1].parts[part] = fma4(other.parts[part], weights.y, own[1].parts[part]);
    }
  }

  /// This lane's terms of the dot products.
  HB_DEVICE float2 dot_terms(const Line& other) const {
    const auto of = [&](const Line& line) {
      const auto part = [&](int index) { return dot4(line.parts[index], other.parts[index]); };
      return (part(0) + part(1)) + (part(2) + part(3));
    };
    return {of(own[0]), of(own[1])};
  }

  HB_DEVICE float2 dot(const Line& other) const {
    float2 sums = dot_terms(other);
    HB_UNROLL
    for (int distance = 1; distance < kLineLanes; distance *= 2) {
      sums = {sums.x + __shfl_xor_sync(kAllLanes, sums.x, distance),
              sums.y + __shfl_xor_sync(kAllLanes, sums.y, distance)};
    }
    return sums;
  }

  /// As terms of an output, for what every lane already has whole.
  HB_DEVICE static float2 as_terms(float2 whole) { return whole * (1.0F / kLineLanes); }

  Line own[kOwnLines];
};

}  // namespace halfbyte::cuda
