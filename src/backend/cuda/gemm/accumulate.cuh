#pragma once

// How a warp's 16 rows of a product are added to a gradient, in FP32, BF16 or INT8. An addition starts
// when the sums are ready, may advance after each stage of the next tile, and is finished before the kernel
// ends.

#include "backend/cuda/device/mma.cuh"
#include "backend/cuda/gemm/product.h"
#include "formats/stochastic.h"

namespace halfbyte::cuda {

/// The part of a gradient that a warp's sums go to.
struct Patch {
  static constexpr int kRows = 16;

  HB_DEVICE Index start_of(int row) const { return first + row * stride; }
  HB_DEVICE int cols_in(int row) const { return row < rows ? cols : 0; }

  Index first = 0;  ///< The index of its first element.
  Index stride = 0;
  int rows = 0;  ///< Those that exist, as with the next.
  int cols = 0;
  int expert = 0;
  int first_col = 0;
};

/// One that is complete as soon as it has started.
struct AtOnce {
  static constexpr int kSharedBytes = 0;

  HB_DEVICE void prefetch(const WeightGradient& /*op*/, const Patch& /*patch*/) const {}
  HB_DEVICE void advance(const WeightGradient& /*op*/, Shared /*room*/) const {}
  HB_DEVICE void finish(const WeightGradient& /*op*/, Shared /*room*/) const {}
};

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

template <bool Hopper>
struct Fp32Addition : AtOnce {
  static constexpr int kCols = 256;

  HB_DEVICE void start(const WeightGradient& op, Shared /*room*/, const Patch& patch,
                       const float (&sums)[kCols / 2]) const {
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = half * 8 + lane_index() / 4;
      add_wide<Hopper>(op.d_weight.row<float>() + patch.start_of(row), patch.cols_in(row), sums, half);
    }
  }
};

/// The increment is rounded to nearest, and the running sum stochastically. That takes half as long as an
/// expert's product, so it goes a row at a time while the tensor cores work on the next tile. Eight rows wait
/// in shared memory, and the other eight in registers.
template <bool Hopper>
class Bf16Addition {
 public:
  static constexpr int kCols = Hopper ? 256 : 128;  ///< Small cards have no room for more.
  static constexpr int kRowBytes = 2 * kCols + 16;  ///< Padded, so that rows start in different banks.
  static constexpr int kSharedBytes = 8 * kRowBytes;

  HB_DEVICE void prefetch(const WeightGradient& /*op*/, const Patch& /*patch*/) const {}

  HB_DEVICE void start(const WeightGradient& op, Shared room, const Patch& patch,
                       const float (&sums)[kCols / 2]) {
    finish(op, room);
    patch_ = patch;
    next_row_ = 0;
    if (lane_index() < patch.rows)
      prefetch_to_l2(op.d_weight.row<Bf16>() + patch.start_of(lane_index()), 2 * patch.cols);
    if (is_inside()) totals_ = own_totals(op);
    set_aside(room, [&](int piece) { return pack_pair(sums[4 * piece], sums[4 * piece + 1]); });
    HB_UNROLL
    for (int piece = 0; piece < kPieces; ++piece)
      later_rows_[piece] = pack_pair(sums[4 * piece + 2], sums[4 * piece + 3]);
  }

  HB_DEVICE void advance(const WeightGradient& op, Shared room) {
    if (next_row_ >= patch_.rows) return;
    if (next_row_ == 8) set_aside(room, [&](int piece) { return later_rows_[piece]; });
    const Eight increment = Eight::from(at<uint4>(room + own_row() % 8 * kRowBytes + 2 * own_col()));
    const Eight old = Eight::from(totals_);
    const std::uint32_t seed = cheap_noise(op.seed, static_cast<std::uint32_t>(patch_.start_of(own_row())));
    uint4* const place = is_inside() ? &own_totals(op) : nullptr;
    next_row_ += kWarp / kPieces;
    if (is_inside()) totals_ = own_totals(op);
    const auto pair = [&](int first) {
      // Adding up to a last place of BF16 and cutting, with a sum that is too large or NaN kept as it is.
      const auto dithered = [&](int i, std::uint32_t bits) {
        const float sum = old[i] + increment[i];
        return to_bits(sum) + (fabsf(sum) <= kFloatMax ? bits : 0);
      };
      const std::uint32_t noise = cheap_noise(seed, own_col() + first);
      return __byte_perm(dithered(first, noise & 0xFFFFU), dithered(first + 1, noise >> 16), 0x7632);
    };
    if (place != nullptr) *place = {pair(0), pair(2), pair(4), pair(6)};
  }

  HB_DEVICE void finish(const WeightGradient& op, Shared room) {
#pragma unroll 1
    while (next_row_ < patch_.rows) advance(op, room);
  }

 private:
  static constexpr int kPieces = kCols / Eight::kSize;  ///< In a row, of which a lane takes one.

  HB_DEVICE static int own_col() { return lane_index() % kPieces * Eight::kSize; }
  HB_DEVICE int own_row() const { return next_row_ + lane_index() / kPieces; }
  HB_DEVICE bool is_inside() const { return own_col() < patch_.cols_in(own_row()); }

  HB_DEVICE uint4& own_totals(const WeightGradient& op) const {
    return *reinterpret_cast<uint4*>(op.d_weight.row<Bf16>() + patch_.start_of(own_row()) + own_col());
  }

  HB_DEVICE static void set_aside(Shared room, auto pair_of) {
    __syncwarp();
    HB_UNROLL
    for (int piece = 0; piece < kPieces; ++piece)
      at<std::uint32_t>(room + lane_index() / 4 * kRowBytes + 16 * piece + lane_index() % 4 * 4) =
          pair_of(piece);
    __syncwarp();
  }

  Patch patch_;
  int next_row_ = 0;
  uint4 totals_{};  ///< Loaded a step ahead.
  std::uint32_t later_rows_[kPieces];
};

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

/// The twin of the CPU's `AddToInt8`. A thread has eight columns of each block of 32, in each of two rows.
/// Unlike `Bf16Addition`, it is slower when spread over the next tile.
struct Int8Addition : AtOnce {
  static constexpr int kCols = 256;
  static constexpr int kBlocks = kCols / int8::kBlock;

  HB_DEVICE void prefetch(const WeightGradient& op, const Patch& patch) const {
    if (lane_index() >= patch.rows) return;
    const Index first = patch.start_of(lane_index());
    prefetch_to_l2(op.int8_sum.codes.row<std::byte>() + first, patch.cols);
    prefetch_line(op.int8_sum.scales.row<Bf16>() + first / int8::kBlock);
  }

  HB_DEVICE void start(const WeightGradient& op, Shared /*room*/, const Patch& patch,
                       const float (&sums)[kCols / 2]) const {
    const Int8Gradient& total = op.int8_sum;
    const int own = lane_index() % 4 * Eight::kSize;
    // A lane works out the multipliers of one block, for the lanes that have the same columns in it.
    const int own_block = patch.first_col + min(lane_index() / 4 * int8::kBlock, patch.cols - int8::kBlock);
    const Eight factors = Eight::load(total.factors.columns.row<float>(patch.expert) + own_block + own);
    const float mean = total.factors.means.row<float>()[patch.expert];
    const Eight multipliers = Eight::of([&](int i) {
      return mean > 0 ? rsqrtf(__fdividef(factors[i], mean) + Int8Gradient::kLeastShare) : 1.0F;
    });
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Index first = patch.start_of(half * 8 + lane_index() / 4);
      const int cols = patch.cols_in(half * 8 + lane_index() / 4);
      auto* codes = reinterpret_cast<uint2*>(total.codes.row<std::byte>() + first + own);
      Bf16* scales = total.scales.row<Bf16>() + first / int8::kBlock;
      const std::uint32_t seed = cheap_noise(op.seed, static_cast<std::uint32_t>(first));
      EightCodes old[kBlocks];
      Bf16 old_scales[kBlocks];
      HB_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        old[block] = {block * int8::kBlock < cols ? codes[4 * block] : uint2{}};
        old_scales[block] = block * int8::kBlock < cols ? scales[block] : 0;
      }
      __syncwarp();  // The old scales have been read.
      HB_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        const Eight increment = gather_block(sums, half, block);
        const Eight sum = Eight::of([&](int i) {
          const float multiplier = __shfl_sync(kAllLanes, multipliers[i], 4 * block + lane_index() % 4);
          return fmaf(increment[i], multiplier, old[block][i] * bf16_to_float(old_scales[block]));
        });
        // Rounded up with a margin, so that no code leaves its range.
        const auto scale = static_cast<Bf16>(
            drop_bits<16>(warp_reduce<4>(sum.amax(0), MaxOrNan{}) * (1.0001F / 127), 0xFFFFU));
        const float inverse = at_most(__fdividef(1.0F, bf16_to_float(scale)), kFloatMax);
        const std::uint32_t noise = cheap_noise(seed, block * int8::kBlock + own);
        const EightCodes rounded = EightCodes::round(Eight::of([&](int i) { return sum[i] * inverse; }),
                                                     {noise, noise * 0x9E3779B9U});
        if (block * int8::kBlock >= cols) continue;
        codes[4 * block] = rounded.words;
        if (own == 0) scales[block] = scale;
      }
    }
  }

 private:
  /// Rounds 32 columns of a row to BF16, and leaves each of the four lanes that share it with eight
  /// neighbours.
  HB_DEVICE static Eight gather_block(const float (&sums)[kCols / 2], int half, int block) {
    Fragment pairs;
    HB_UNROLL
    for (int eight = 0; eight < 4; ++eight)
      pairs[eight] =
          pack_pair(sums[16 * block + 4 * eight + 2 * half], sums[16 * block + 4 * eight + 2 * half + 1]);
    return Eight::from(gather_eight(pairs));
  }
};

}  // namespace halfbyte::cuda
