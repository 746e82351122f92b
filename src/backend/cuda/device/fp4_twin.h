#pragma once

// What sm_120's block-scaled product computes, bit for bit, by the model of MMA-Sim (arXiv 2511.10909). Each
// block's dot product is exact, and is scaled. The four of them and the sum so far are aligned to the largest
// exponent, cut to 35 fractional bits and added, and the total is cut towards zero to FP32.

#include <cmath>

#include "backend/cuda/device/fp4_operands.h"

namespace halfbyte::cuda::fp4 {

/// One row's or one column's 64 terms.
struct Terms {
  std::uint32_t codes[8];
  std::uint32_t scales;
};

/// `exponent` is what it is aligned by, whether or not `value` is that large.
struct Addend {
  static constexpr int kZeroExponent = -139;

  double value = 0;
  int exponent = kZeroExponent;
};

/// A subnormal has the exponent of the least normal number.
HB_INLINE int unbiased(std::uint32_t field, int bias) {
  return static_cast<int>(field == 0 ? 1 : field) - bias;
}

HB_INLINE Addend scaled_dot(const Terms& a, const Terms& b, int block) {
  int quarters = 0;
  bool is_all_zero = true;
  HB_UNROLL
  for (int term = 0; term < nvfp4::kBlock; ++term) {
    const int word = 2 * block + term / 8;
    const int shift = term % 8 * 4;
    const int product = e2m1_doubled(a.codes[word] >> shift) * e2m1_doubled(b.codes[word] >> shift);
    quarters += product;
    is_all_zero &= product == 0;
  }
  const std::uint32_t left = a.scales >> (8 * block) & 0x7FU;
  const std::uint32_t right = b.scales >> (8 * block) & 0x7FU;
  if (left == 0x7FU || right == 0x7FU) return {NAN};
  if (is_all_zero || left == 0 || right == 0) return {};
  return {0.25 * quarters * (decode_e4m3(left) * decode_e4m3(right)),
          unbiased(left >> 3, 7) + unbiased(right >> 3, 7)};
}

HB_INLINE float add_dot(const Terms& a, const Terms& b, float sum) {
  constexpr int kFractionBits = 35;
  const Addend addends[] = {scaled_dot(a, b, 0), scaled_dot(a, b, 1), scaled_dot(a, b, 2),
                            scaled_dot(a, b, 3),
                            sum == 0 ? Addend{} : Addend{sum, unbiased(to_bits(sum) >> 23 & 0xFFU, 127)}};
  int largest = Addend::kZeroExponent;
  HB_UNROLL
  for (const Addend& addend : addends) largest = addend.exponent > largest ? addend.exponent : largest;
  const double places = ldexp(1.0, kFractionBits - largest);
  double total = 0;
  HB_UNROLL
  for (const Addend& addend : addends) total += trunc(addend.value * places);
  total = ldexp(total, largest - kFractionBits);
  const auto nearest = static_cast<float>(total);
  return magnitude(nearest) > fabs(total) ? from_bits(to_bits(nearest) - 1) : nearest;
}

/// Adds to sum `which` of a lane's four. `warp.left(lane)` and `warp.right(lane)` give any lane's operands.
template <typename Warp>
HB_INLINE float emulate(const Warp& warp, int lane, int which, float sum) {
  const bool is_lower = which / 2 == 1;
  const int column = lane % 4 * 2 + which % 2;
  Terms a{};
  Terms b{};
  HB_UNROLL
  for (int t = 0; t < 4; ++t) {
    const Left left = warp.left(lane / 4 * 4 + t);
    const Right right = warp.right(4 * column + t);
    a.codes[t] = is_lower ? left.codes[1] : left.codes[0];
    a.codes[4 + t] = is_lower ? left.codes[3] : left.codes[2];
    b.codes[t] = right.codes[0];
    b.codes[4 + t] = right.codes[1];
    if (t == which / 2) a.scales = left.scales;
    if (t == 0) b.scales = right.scales;
  }
  return add_dot(a, b, sum);
}

}  // namespace halfbyte::cuda::fp4
