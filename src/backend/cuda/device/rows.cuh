#pragma once

// For kernels in which a block produces one row of activations, and may quantize it on the way out.

#include <algorithm>

#include "backend/cuda/context.h"
#include "backend/cuda/device/four_over_six.cuh"
#include "backend/cuda/device/fp4_operands.h"

namespace halfbyte::cuda {

/// The block's copy of its row, eight BF16 values to an element.
HB_DEVICE uint4* row_cache() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return reinterpret_cast<uint4*>(dynamic_shared);
}

inline constexpr int kMostRowThreads = 512;

/// The number of threads, and so the order of every sum along a row, depends on its width alone.
inline Grid row_grid(Index rows, Index cols) {
  return {static_cast<unsigned>(rows),
          static_cast<int>(std::min<Index>(round_up(cols / Eight::kSize, kWarp), kMostRowThreads)),
          static_cast<int>(2 * cols)};
}

/// For `produce_row` alone, which sums nothing: where rows are few, the blocks along y share each one.
inline Grid shared_row_grid(const Context& context, Index rows, Index cols) {
  Grid grid = row_grid(rows, cols);
  grid.blocks.y = std::clamp<Index>(context.processors() / std::max<Index>(rows, 1), 1,
                                    ceil_div(cols / Eight::kSize, grid.threads));
  return grid;
}

/// Calls `f(piece, col)` for this thread's share of a row, eight columns at a time.
HB_DEVICE void for_own_pieces(Index cols, auto f) {
#pragma unroll 1
  for (int piece = threadIdx.x; piece < static_cast<int>(cols) / Eight::kSize; piece += blockDim.x)
    f(piece, piece * Eight::kSize);
}

HB_DEVICE Eight sum_branch(const Branch& branch, Index token, int col) {
  Eight total{};
  const auto add = [&](const Eight& values, float weight) {
    total = Eight::of([&](int i) { return total[i] + values[i] * weight; });
  };
  // All of a round's loads are in flight at once.
  constexpr int kRound = 8;
  const int slots = branch.routed ? static_cast<int>(branch.positions.cols) : 0;
#pragma unroll 1
  for (int first = 0; first < slots; first += kRound) {
    uint4 rows[kRound];
    float weights[kRound];
    HB_UNROLL
    for (int index = 0; index < kRound; ++index) {
      const int slot = min(first + index, slots - 1);
      rows[index] = *reinterpret_cast<const uint4*>(
          branch.routed.row<Bf16>(branch.positions.row<int>(token)[slot]) + col);
      weights[index] = branch.weights ? branch.weights.row<float>(token)[slot] : 1.0F;
    }
    HB_UNROLL
    for (int index = 0; index < kRound; ++index) {
      if (first + index < slots) add(Eight::from(rows[index]), weights[index]);
    }
  }
  if (branch.direct) {
    add(Eight::load(branch.direct.row<Bf16>(token) + col),
        branch.direct_weight ? *branch.direct_weight.row<float>(token) : 1.0F);
  }
  return Eight::of([&](int i) { return total[i] * branch.multiplier; });
}

/// Two lanes share a block. Under 4/6 each measures one candidate, which halves the longest chain of work.
HB_DEVICE nvfp4::BlockScale scale_in_pairs(const Eight& own, const Eight& other,
                                           const nvfp4::OuterScale& outer, const FourOverSix& options) {
  const bool is_second = threadIdx.x % 2 == 1;
  const float amax = own.amax(other.amax(0));
  nvfp4::BlockScale scale;
  if (options.enabled) {
    Block block;
    HB_UNROLL
    for (int i = 0; i < Eight::kSize; ++i) {
      block.values[i] = is_second ? other[i] : own[i];
      block.values[Eight::kSize + i] = is_second ? own[i] : other[i];
    }
    scale = nvfp4::candidate_scale(amax, outer, is_second);
    const float error = block_error(block, scale, outer, options);
    const float rival = __shfl_xor_sync(kAllLanes, error, 1);
    const bool takes_four = is_second ? error < rival : rival < error;
    const int winner = (lane_index() & ~1) + (takes_four ? 1 : 0);
    scale = {0, __shfl_sync(kAllLanes, scale.value, winner), __shfl_sync(kAllLanes, scale.factor, winner)};
  } else {
    scale = nvfp4::plain_scale(amax, outer);
  }
  return scale;
}

HB_DEVICE Eight widen_nvfp4(const Eight& own, const nvfp4::BlockScale& scale) {
  return Eight::of(
      [&](int i) { return copysignf(round_to_e2m1(fabsf(own[i]) * scale.factor) * scale.value, own[i]); });
}

/// The codes of the block that two lanes share.
HB_DEVICE std::uint64_t encode_in_pairs(const Eight& own, const nvfp4::BlockScale& scale) {
  std::uint64_t codes = 0;
  HB_UNROLL
  for (int i = 0; i < Eight::kSize; ++i)
    codes |= fp4::Row::place(nvfp4::encode(own[i], scale), lane_index() % 2 * Eight::kSize + i);
  return codes | __shfl_xor_sync(kAllLanes, codes, 1);
}

HB_DEVICE Eight widen_mxfp8(const Eight& own) {
  const std::uint32_t byte = mxfp8::scale_byte(warp_reduce<mxfp8::kBlock / Eight::kSize>(own.amax(0), Max{}));
  return Eight::of(
      [&](int i) { return unless_broken(mxfp8::decode(mxfp8::encode(own[i], byte), byte), fabsf(own[i])); });
}

/// Quantizes the cached row. For FP4 tensor cores that gives an `fp4::Row`, and otherwise BF16: each code
/// times its block scale, exactly. `amax` is the largest magnitude that this thread has seen in the scope.
HB_DEVICE void quantize_cached_row(const QuantizedRows& y, Index row, float amax) {
  const bool is_nvfp4 = y.quantizer.format == Format::kNvfp4;
  const nvfp4::OuterScale outer = nvfp4::outer_scale(largest_in_block(amax), y.quantizer.four_over_six);
  if (threadIdx.x == 0) *y.outer.row<float>(row) = is_nvfp4 ? unless_broken(outer.decode, outer.amax) : 1.0F;
  const int pieces = static_cast<int>(y.values.cols) / Eight::kSize;
#pragma unroll 1
  for (int piece = blockIdx.y * blockDim.x + threadIdx.x; piece < round_up(pieces, kWarp);
       piece += gridDim.y * blockDim.x) {
    const Eight own = Eight::from(row_cache()[min(piece, pieces - 1)]);
    Eight widened;
    if (is_nvfp4) {
      const nvfp4::BlockScale scale = scale_in_pairs(
          own, Eight::from(row_cache()[min(piece ^ 1, pieces - 1)]), outer, y.quantizer.four_over_six);
      if (y.holds_codes) {
        const std::uint64_t codes = encode_in_pairs(own, scale);
        if (piece < pieces && piece % 2 == 0) {
          const fp4::Row to(y.values, row);
          to.codes[piece / 2] = codes;
          to.scales[piece / 2] = encode_e4m3(scale.value);
        }
        continue;
      }
      widened = widen_nvfp4(own, scale);
    } else {
      widened = widen_mxfp8(own);
    }
    if (piece < pieces) widened.store(y.values.row<Bf16>(row) + piece * Eight::kSize);
  }
}

/// Writes a row whose values are `f(piece, col)`, rounded to BF16, to `plain` and `quantized`: each is
/// optional.
HB_DEVICE void produce_row(const Tensor& plain, const QuantizedRows& quantized, Index cols, auto f,
                           float amax = 0) {
  const Index row = blockIdx.x;
  // Each block that shares a quantized row needs all of it, for its largest magnitude.
  const int parts = quantized ? 1 : gridDim.y;
#pragma unroll 1
  for (int piece = (quantized ? 0 : blockIdx.y * blockDim.x) + threadIdx.x;
       piece < static_cast<int>(cols) / Eight::kSize; piece += parts * blockDim.x) {
    const uint4 bits = f(piece, piece * Eight::kSize).bits();
    if (plain && (!quantized || blockIdx.y == 0))
      reinterpret_cast<uint4*>(plain.row<Bf16>(row))[piece] = bits;
    row_cache()[piece] = bits;
    amax = Eight::from(bits).amax(amax);
  }
  if (quantized) quantize_cached_row(quantized, row, amax);
}

}  // namespace halfbyte::cuda
