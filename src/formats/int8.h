#pragma once

// The 8-bit KV cache: blocks of 32 signed integers under a power-of-two scale, which is rounded up. Such a
// value is exact in BF16, so the trainer can keep in BF16 the very values that the sampler keeps as codes.

#include <cstdint>

#include "core/numeric.h"

namespace halfbyte::int8 {

inline constexpr int kBlock = 32;
/// Scales run from 2^-94 to 2^26. Within that range a GPU widens a code in one operation.
inline constexpr std::uint32_t kLeastScaleByte = 33;
inline constexpr std::uint32_t kMostScaleByte = 153;

/// The byte `e` of the least such scale, 2^(e - 127), that brings `block_amax` within 127. It is 255, which
/// decodes to no finite value, for a block that is too large for all of them, or NaN.
HB_INLINE std::uint32_t scale_byte(float block_amax) {
  const std::uint32_t byte = (to_bits(block_amax / 127.0F) + 0x007FFFFFU) >> 23;
  if (!(block_amax <= kFloatMax) || byte > kMostScaleByte) return 255;
  return byte < kLeastScaleByte ? kLeastScaleByte : byte;
}

/// Rounds to nearest, ties to even.
HB_INLINE int encode(float value, std::uint32_t scale_byte) {
  constexpr float kShifter = 0x1.8p23F;
  return scale_byte == 255
             ? 0
             : static_cast<int>((value * from_bits((254U - scale_byte) << 23) + kShifter) - kShifter);
}

HB_INLINE float decode(int code, std::uint32_t scale_byte) {
  return static_cast<float>(code) * from_bits(scale_byte << 23);
}

}  // namespace halfbyte::int8
