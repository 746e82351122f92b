#pragma once

// NVFP4 weights under calibrated rounding. Calibration fixes each block's scale, and gives each weight an
// offset that is added before it is rounded. So the masters stay the user's own weights, and training moves a
// code only as its master crosses a boundary. docs/calibration.md has the method.

#include "formats/nvfp4.h"

namespace halfbyte::calibrated {

using nvfp4::kBlock;

/// An offset is a signed byte, which counts these parts of the block's scale.
inline constexpr float kOffsetUnit = 1.0F / 32;
/// A block whose values have grown past this, where E2M1 ends at 6, is rounded plainly.
inline constexpr float kOutgrown = 9;

/// The floor leaves a matrix of zeros room to learn.
HB_INLINE nvfp4::OuterScale outer_scale(float amax) {
  return nvfp4::outer_scale(at_least(amax, 0x1p-8F), {});
}

HB_INLINE nvfp4::BlockScale scale_of(std::uint32_t byte, const nvfp4::OuterScale& outer) {
  return nvfp4::block_scale(decode_e4m3(byte), outer);
}

/// A weight in E2M1's range, before it is rounded.
HB_INLINE float shifted(float weight, std::int8_t offset, const nvfp4::BlockScale& scale) {
  return weight * scale.factor + static_cast<float>(offset) * kOffsetUnit;
}

/// Writes a block's codes, and returns its scale. The weights have BF16's precision.
HB_INLINE std::uint32_t encode_block(const float* weights, const std::int8_t* offsets,
                                     std::uint32_t scale_byte, const nvfp4::OuterScale& outer,
                                     std::uint32_t* codes) {
  const nvfp4::BlockScale fitted = scale_of(scale_byte, outer);
  std::uint32_t outgrown = 0;
  HB_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const float value = shifted(weights[i], offsets[i], fitted);
    outgrown |= magnitude(value) > kOutgrown ? 1U : 0U;
    codes[i] = encode_e2m1(value);
  }
  if (outgrown == 0) return scale_byte;
  const nvfp4::BlockScale plain = nvfp4::choose_scale(weights, outer, {});
  HB_UNROLL
  for (int i = 0; i < kBlock; ++i) codes[i] = nvfp4::encode(weights[i], plain);
  return plain.byte;
}

}  // namespace halfbyte::calibrated
