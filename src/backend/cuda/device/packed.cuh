#pragma once

// The GPU's layout of a `Matrix`: squares of 64 rows by 64 columns, each one contiguous, in row-major order.
//
// A BF16 square is a swizzled panel, ready for the tensor cores. A quantized square holds each thread's
// fragments (see mma.cuh) in thread order, then the scales. The codes widen to BF16 exactly, in registers.

#include "backend/cuda/device/mma.cuh"
#include "backend/cuda/device/nvfp4_square.h"
#include "backend/operands.h"

namespace halfbyte::cuda {

inline constexpr int kSquare = Matrix::kPadding;

HB_INLINE constexpr int square_bytes(Format format) {
  constexpr int kValues = kSquare * kSquare;
  return kValues * bits_per_code(format) / 8 + (is_quantized(format) ? kValues / block_size(format) : 0);
}

HB_INLINE int squares_down(const Matrix& matrix) { return static_cast<int>(ceil_div(matrix.rows, kSquare)); }
HB_INLINE int squares_across(const Matrix& matrix) {
  return static_cast<int>(ceil_div(matrix.cols, kSquare));
}

HB_INLINE std::byte* square_at(const Matrix& matrix, Index expert, Index down, Index across) {
  const Index square = (expert * squares_down(matrix) + down) * squares_across(matrix) + across;
  return static_cast<std::byte*>(matrix.data) + square * square_bytes(matrix.format);
}

/// Subnormals pass through it unflushed, which the widening relies on.
HB_DEVICE std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  return __builtin_bit_cast(std::uint32_t,
                            __nv_bfloat162_raw(__hmul2_rn(__builtin_bit_cast(__nv_bfloat162_raw, a),
                                                          __builtin_bit_cast(__nv_bfloat162_raw, b))));
}

/// Pairs 0 and 2 of a fragment are in row g, and take the low scale; pairs 1 and 3 take the high one.
HB_DEVICE std::uint32_t scale_for(int pair, std::uint32_t scales) {
  const __nv_bfloat162 both = __builtin_bit_cast(__nv_bfloat162_raw, scales);
  return __builtin_bit_cast(
      std::uint32_t, __nv_bfloat162_raw(pair % 2 == 0 ? __low2bfloat162(both) : __high2bfloat162(both)));
}

/// A pair of BF16 values 2^exponent.
HB_INLINE constexpr std::uint32_t powers_of_two(int exponent) { return (127U + exponent) * 0x00800080U; }

template <Format F>
struct Packed;

template <>
struct Packed<Format::kNvfp4> : Nvfp4Square {
  static constexpr float kGain = 128;  ///< Fragments are this much too small: BF16 cannot hold 448 * 2^126.

  /// One thread's share of a square.
  HB_DEVICE static Packed load(const std::byte* square, int thread) {
    return {{},
            reinterpret_cast<const uint4*>(square)[thread],
            reinterpret_cast<const uint2*>(square + kScalesOffset)[thread / 4]};
  }

  /// Its fragments for the square's four steps.
  HB_DEVICE void widen(Fragment (&to)[kPanelSteps]) const {
    const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
    const std::uint32_t bytes[] = {scales.x << 4, scales.x >> 4, scales.y << 4, scales.y >> 4};
    HB_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) {
      // In BF16's bits an E4M3 scale reads as itself times 2^-120, even when it is subnormal.
      const std::uint32_t exact = multiply_pairs(bytes[step] & 0x07F007F0U, powers_of_two(120));
      const std::uint32_t raised = multiply_pairs(exact, powers_of_two(119));
      HB_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        to[step][pair] = multiply_pairs(pattern(words[step], pair), scale_for(pair, raised));
      }
    }
  }

  uint4 codes;
  uint2 scales;
};

/// A thread has 16 bytes for each block of 32 columns. A word holds row g in its odd bytes and row g + 8 in
/// its even ones.
template <>
struct Packed<Format::kMxfp8> {
  static constexpr int kScalesOffset = 4096;
  static constexpr float kGain = 1;

  HB_DEVICE static int code_offset(int row, int col) {
    const int thread = row / 16 * kWarp + row % 8 * 4 + col % 8 / 2;
    return (col / 32 * kGroupThreads + thread) * 16 + col % 32 / 8 * 4 + col % 2 * 2 + 1 - row / 8 % 2;
  }

  HB_DEVICE static int scale_offset(int row, int col) {
    return kScalesOffset + (row / 16 * 8 + row % 8) * 4 + row / 8 % 2 * 2 + col / 32;
  }

  HB_DEVICE static std::uint32_t code_at(const std::byte* square, int row, int col) {
    return static_cast<std::uint32_t>(square[code_offset(row, col)]);
  }

  HB_DEVICE static Packed load(const std::byte* square, int thread) {
    const auto* codes = reinterpret_cast<const uint4*>(square) + thread;
    return {{codes[0], codes[kGroupThreads]},
            reinterpret_cast<const std::uint32_t*>(square + kScalesOffset)[thread / 4]};
  }

  HB_DEVICE void widen(Fragment (&to)[kPanelSteps]) const {
    HB_UNROLL
    for (int block = 0; block < 2; ++block) {
      const uint4 codes = blocks[block];
      const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
      const std::uint32_t scale = __vmaxu2((scales >> (8 * block) & 0x00FF00FFU) << 7, 0x00400040U);
      HB_UNROLL
      for (int index = 0; index < 8; ++index) {
        const std::uint32_t high = words[index / 2] << (index % 2 * 8);
        const std::uint32_t tiny = (high & 0x80008000U) | (high >> 4 & 0x07F007F0U);
        to[2 * block + index / 4][index % 4] =
            multiply_pairs(multiply_pairs(tiny, powers_of_two(120)), scale_for(index, scale));
      }
    }
  }

  uint4 blocks[2];
  std::uint32_t scales;
};

}  // namespace halfbyte::cuda
