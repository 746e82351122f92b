#pragma once

// The operands of sm_120's block-scaled 16 x 8 x 64 product, and how they come from packed weights and from
// quantized rows. It is host code too, so that tests need no GPU.
//
// With g = lane / 4 and t = lane % 4, and nibble i counted from a register's low end:
//
//   left codes, register r    row g + 8 (r % 2), term 32 (r / 2) + 8 t + i
//   right codes, register r   column g, term 32 r + 8 t + i
//   left scales               row g + 8 (t % 2); byte j is for the terms from 16 j
//   right scales              column g; byte j likewise
//   sum v                     row g + 8 (v / 2), column 2 t + v % 2
//
// A block's 16 terms are summed exactly, so their order is free as long as both operands have the same. It is
// the one that is cheapest to make of an `Nvfp4Square`.

#include "backend/cuda/device/nvfp4_square.h"
#include "core/tensor.h"
#include "formats/nvfp4.h"

namespace halfbyte::cuda::fp4 {

struct Left {
  std::uint32_t codes[4];
  std::uint32_t scales;
};

struct Right {
  std::uint32_t codes[2];
  std::uint32_t scales;
};

/// Which of a block's 16 terms is its column `col`.
HB_INLINE constexpr int term_of(int col) {
  const bool is_late = col >= 8;
  const bool is_second_pair = col / 2 % 2 == 1;
  return col / 4 % 2 * 8 + col % 2 * 4 + (is_second_pair ? (is_late ? 2 : 1) : (is_late ? 0 : 3));
}

/// A row of `QuantizedRows` that holds codes: 8 bytes for each block, and from its middle on a byte of scale.
struct Row {
  HB_INLINE Row(const Tensor& values, Index row)
      : codes(reinterpret_cast<std::uint64_t*>(values.row<std::uint16_t>(row))),
        scales(reinterpret_cast<std::uint8_t*>(codes) + values.cols) {}

  /// A code in its place among its block's.
  HB_INLINE static std::uint64_t place(std::uint32_t code, int col) {
    return std::uint64_t{code} << (4 * term_of(col % nvfp4::kBlock));
  }

  /// Code times block scale.
  HB_INLINE float operator[](int col) const {
    const int block = col / nvfp4::kBlock;
    const auto code = static_cast<std::uint32_t>(codes[block] >> (4 * term_of(col % nvfp4::kBlock))) & 15U;
    return decode_e2m1(code) * decode_e4m3(scales[block]);
  }

  std::uint64_t* codes;
  std::uint8_t* scales;
};

HB_INLINE std::uint32_t swap_neighbouring_bytes(std::uint32_t word) {
#if defined(__CUDA_ARCH__)
  return __byte_perm(word, 0, 0x2301);
#else
  return (word & 0x00FF00FFU) << 8 | (word >> 8 & 0x00FF00FFU);
#endif
}

/// Of a square's word, row g's codes in nibbles 0 and 3 of each half.
HB_INLINE std::uint32_t upper_row(std::uint32_t word) {
  return (word & 0x80078007U) | (word << 6 & 0x70007000U) | (word >> 6 & 0x00080008U);
}

/// Row g + 8's, in nibbles 1 and 2.
HB_INLINE std::uint32_t lower_row(std::uint32_t word) {
  return (word & 0x0C000C00U) | (word >> 5 & 0x03800380U) | (word << 1 & 0x00700070U);
}

/// The left operand of one of the 128 threads that multiply a square. It takes half of two blocks, which are
/// the words of two neighbouring threads.
HB_INLINE Left load_left(const std::byte* square, int thread) {
  struct alignas(16) Steps {
    std::uint32_t of[4];
  };
  struct alignas(8) Scales {
    std::uint32_t early, late;
  };
  const auto* neighbours = reinterpret_cast<const Steps*>(square) + thread / 4 * 4 + thread % 2 * 2;
  const Steps even = neighbours[0];
  const Steps odd = neighbours[1];
  const Scales scales = reinterpret_cast<const Scales*>(square + Nvfp4Square::kScalesOffset)[thread / 4];
  const bool takes_odd_steps = thread % 4 >= 2;
  Left left{};
  HB_UNROLL
  for (int step = 0; step < 4; step += 2) {
    const std::uint32_t a = takes_odd_steps ? even.of[step + 1] : even.of[step];
    const std::uint32_t b = takes_odd_steps ? odd.of[step + 1] : odd.of[step];
    left.codes[step] = upper_row(a) | swap_neighbouring_bytes(upper_row(b));
    left.codes[step + 1] = swap_neighbouring_bytes(lower_row(a)) | lower_row(b);
  }
  left.scales = thread % 2 == 0 ? (scales.early & 0xFFFFU) | scales.late << 16
                                : scales.early >> 16 | (scales.late & 0xFFFF0000U);
  return left;
}

}  // namespace halfbyte::cuda::fp4
