#pragma once

// Where an NVFP4 square keeps its 64 x 64 codes and their scales. Every family of kernels reads this one
// layout. It is host code too, so that tests need no GPU.

#include <cstddef>
#include <cstdint>

#include "core/portability.h"

namespace halfbyte::cuda {

/// A thread has one word for each step of 16 columns: the four pairs of its fragment (see mma.cuh). A code
/// whose sign is in bit 15 and whose magnitude is in bits 8 to 6 reads as its BF16 value times 2^-126, so
/// three of those pairs are a shift and a mask away.
struct Nvfp4Square {
  static constexpr int kScalesOffset = 2048;

  /// Places a code as the low element of `pair`; the high element is 16 bits further up.
  HB_INLINE static std::uint32_t place(std::uint32_t code, int pair) {
    if (pair < 3) return ((code & 8U) << 12 | (code & 7U) << 6) >> (3 * pair);
    return (code & 12U) << 8 | (code & 3U) << 13;
  }

  HB_INLINE static std::uint32_t pattern(std::uint32_t word, int pair) {
    // The product makes three shifted copies of the last pair's bits, none of which overlap.
    return (pair < 3 ? word << (3 * pair) : ((word >> 7) & 0x00D800D8U) * 0x821U) & 0x81C081C0U;
  }

  /// `row` and `col` are within the square.
  HB_INLINE static int word_offset(int row, int col) {
    return (row / 16 * 32 + row % 8 * 4 + col % 8 / 2) * 16 + col / 16 * 4;
  }

  HB_INLINE static int scale_offset(int row, int col) {
    return kScalesOffset + (row / 16 * 8 + row % 8) * 8 + col / 32 * 4 + row / 8 % 2 * 2 + col / 16 % 2;
  }

  HB_INLINE static std::uint32_t code_at(const std::byte* square, int row, int col) {
    const std::uint32_t word = *reinterpret_cast<const std::uint32_t*>(square + word_offset(row, col));
    const std::uint32_t bits = pattern(word, row / 8 % 2 + col / 8 % 2 * 2) >> (col % 2 * 16);
    return (bits >> 12 & 8U) | (bits >> 6 & 7U);
  }
};

}  // namespace halfbyte::cuda
