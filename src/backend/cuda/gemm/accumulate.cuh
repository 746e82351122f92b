#pragma once

// How a thread's sums are added to a row of a gradient, in FP32, BF16 or INT8.

#include "backend/cuda/device/mma.cuh"
#include "formats/stochastic.h"

namespace halfbyte::cuda {

/// Neighbouring lanes swap halves, so that each adds four values at once. Hopper's addition is atomic only to
/// spare the load: each element has one writer in a launch. Elsewhere a round's loads are in flight together.
template <bool Hopper, int Count>
HB_DEVICE void add_wide(float* row, int cols, const float (&sums)[Count], int half) {
  constexpr int kRound = 4;
  const bool is_odd = lane_index() % 2 == 1;
  const int own = (is_odd ? 8 : 0) + lane_index() % 4 / 2 * 4;
  auto* fours = reinterpret_cast<float4*>(row + own);
  float4 before[kRound];
  HB_UNROLL
  for (int first = 0; first < 2 * Count; first += 16) {
    if (!Hopper && first / 16 % kRound == 0) {
      HB_UNROLL
      for (int i = 0; i < kRound; ++i)
        before[i] = first + 16 * i + own < cols ? fours[first / 4 + 4 * i] : float4{};
    }
    const float* left = sums + first / 2 + 2 * half;
    const float a = __shfl_xor_sync(kAllLanes, is_odd ? left[0] : left[4], 1);
    const float b = __shfl_xor_sync(kAllLanes, is_odd ? left[1] : left[5], 1);
    const float four[] = {is_odd ? a : left[0], is_odd ? b : left[1], is_odd ? left[4] : a,
                          is_odd ? left[5] : b};
    if (first + own >= cols) continue;
    if constexpr (Hopper) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(row + own + first), "f"(four[0]),
                   "f"(four[1]), "f"(four[2]), "f"(four[3])
                   : "memory");
    } else {
      const float4 old = before[first / 16 % kRound];
      fours[first / 4] = {old.x + four[0], old.y + four[1], old.z + four[2], old.w + four[3]};
    }
  }
}

/// Rounds 32 columns of a row to BF16, and leaves each of the four lanes that share it with eight neighbours.
template <int Count>
HB_DEVICE Eight gather_block(const float (&sums)[Count], int half, int block) {
  Fragment pairs;
  HB_UNROLL
  for (int eight = 0; eight < 4; ++eight)
    pairs[eight] =
        pack_pair(sums[16 * block + 4 * eight + 2 * half], sums[16 * block + 4 * eight + 2 * half + 1]);
  return Eight::from(gather_eight(pairs));
}

/// The increment is rounded to nearest, and the running sum stochastically.
template <int Count>
HB_DEVICE void add_narrow(Bf16* row, int cols, const float (&sums)[Count], int half, std::uint32_t seed) {
  constexpr int kRounds = 2 * Count / 32;
  const int own = lane_index() % 4 * 8;
  uint4 before[kRounds];
  HB_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    before[round] =
        32 * round + own < cols ? *reinterpret_cast<const uint4*>(row + own + 32 * round) : uint4{};
  }
  HB_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    Fragment pairs;
    const Eight increment = gather_block(sums, half, round);
    const Eight old = Eight::from(before[round]);
    HB_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      // Adding up to a last place of BF16 and cutting, with a sum that is too large or NaN kept as it is.
      const std::uint32_t noise = cheap_noise(seed, own + 32 * round + 2 * pair);
      const auto dithered = [&](int i, std::uint32_t bits) {
        const float sum = old[2 * pair + i] + increment[2 * pair + i];
        return to_bits(sum) + (fabsf(sum) <= kFloatMax ? bits : 0);
      };
      pairs[pair] = __byte_perm(dithered(0, noise & 0xFFFFU), dithered(1, noise >> 16), 0x7632);
    }
    if (32 * round + own < cols)
      *reinterpret_cast<uint4*>(row + own + 32 * round) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

/// Eight INT8 codes. They pass to and from floats through their bits, since conversions are slow.
struct EightCodes {
  /// 2^23 + 128: a code plus this has the code's byte, with its top bit flipped, as its lowest.
  static constexpr float kBias = 0x1p23F + 128;
  static constexpr std::uint32_t kTopBits = 0x80808080U;

  /// Rounds values within [-127, 127] down, after adding a byte of noise to each.
  HB_DEVICE static EightCodes round(const Eight& values, uint2 noise) {
    const auto word = [&](int first, std::uint32_t bytes) {
      const auto bits = [&](int i) {
        // 2^15 has a last place of 2^-8.
        const float dither = from_bits(__byte_perm(bytes, 0x47000000U, 0x7440 + i)) - (0x1p15F - 0x1p-9F);
        return to_bits(__fadd_rd(values[first + i] + dither, kBias));
      };
      return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40), 0x5410) ^
             kTopBits;
    };
    return {{word(0, noise.x), word(4, noise.y)}};
  }

  HB_DEVICE float operator[](int i) const {
    return from_bits(__byte_perm((i < 4 ? words.x : words.y) ^ kTopBits, 0x4B000000U, 0x7440 + i % 4)) -
           kBias;
  }

  uint2 words;
};

}  // namespace halfbyte::cuda
