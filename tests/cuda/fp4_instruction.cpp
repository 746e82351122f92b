// For test_fp4_instruction.py: CUTLASS's layouts of the FP4 instruction's operands, and ours.

#include <cute/atom/mma_atom.hpp>

#include "backend/cuda/device/fp4_twin.h"

namespace {

using namespace halfbyte::cuda;

using Traits = cute::MMA_Traits<cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<
    cutlass::float_e2m1_t, cutlass::float_e2m1_t, float, cutlass::float_ue4m3_t, 16>>;

template <typename Layout>
void list_places(int* places) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(Layout{}); ++value) *places++ = Layout{}(lane, value);
  }
}

struct Warp {
  fp4::Left left(int lane) const { return lefts[lane]; }
  fp4::Right right(int lane) const { return rights[lane]; }

  const fp4::Left* lefts;
  const fp4::Right* rights;
};

}  // namespace

extern "C" {

/// For each lane and value, its index in a column-major matrix.
void cutlass_places(int* a, int* b, int* a_scales, int* b_scales, int* c) {
  list_places<Traits::ALayout>(a);
  list_places<Traits::BLayout>(b);
  list_places<Traits::SFALayout>(a_scales);
  list_places<Traits::SFBLayout>(b_scales);
  list_places<Traits::CLayout>(c);
}

void run_twin(const fp4::Left* lefts, const fp4::Right* rights, float* sums) {
  for (int index = 0; index < 128; ++index)
    sums[index] = fp4::emulate(Warp{lefts, rights}, index / 4, index % 4, sums[index]);
}

/// Packs [64, 64] codes and [64, 4] scales as a square, and gives each of 128 threads' operands.
void load_weights(const std::uint8_t* codes, const std::uint8_t* scales, fp4::Left* lefts) {
  alignas(16) std::uint32_t words[2304 / 4] = {};
  auto* square = reinterpret_cast<std::byte*>(words);
  for (int row = 0; row < 64; ++row) {
    for (int col = 0; col < 64; ++col) {
      words[Nvfp4Square::word_offset(row, col) / 4] |=
          Nvfp4Square::place(codes[64 * row + col], row / 8 % 2 + col / 8 % 2 * 2) << (col % 2 * 16);
      square[Nvfp4Square::scale_offset(row, col)] = std::byte{scales[4 * row + col / 16]};
    }
  }
  for (int thread = 0; thread < 128; ++thread) lefts[thread] = fp4::load_left(square, thread);
}

/// Where a quantized row keeps the code of a column of its first block.
int term_of(int col) { return fp4::term_of(col); }
}
