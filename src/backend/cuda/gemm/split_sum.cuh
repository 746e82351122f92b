#pragma once

// For products with too few outputs to occupy the GPU. They are the one case in which K is split: into
// parts, whose sums are added in order. The weight's shape alone decides that, never the batch.

#include "backend/cuda/device/packed.cuh"

namespace halfbyte::cuda {

/// A lane holds 16 neighbouring values of a square's row. Both operands take them in the same order.
struct Run {
  /// From a row of `cols` values, with zeros beyond them.
  HB_DEVICE static Run load(const Bf16* row, int cols, int square) {
    const int col = square * kSquare + lane_index() % 4 * 16;
    const auto piece = [&](int at) {
      return at < cols ? *reinterpret_cast<const uint4*>(row + at) : uint4{};
    };
    return {{piece(col), piece(col + 8)}};
  }

  HB_DEVICE std::uint32_t pair(int index) const {
    const uint4& piece = pieces[index / 4];
    return index % 4 == 0 ? piece.x : index % 4 == 1 ? piece.y : index % 4 == 2 ? piece.z : piece.w;
  }

  uint4 pieces[2];
};

/// One part of the sums for 16 outputs of `Eights` * 8 tokens.
template <int Eights>
struct SplitSum {
  static constexpr int kMostWarps = 16;
  static constexpr int kOutputs = 16;

  /// A warp's operands for two squares, all of whose loads are in flight at once. A lane has the weights of
  /// outputs lane / 4 and 8 + lane / 4, and token lane / 4 of each eight.
  struct Round {
    static constexpr int kSquares = 2;

    Run weights[kSquares][2];
    Run tokens[kSquares][Eights];
  };

  /// `load(square, half)` gives weights for any square. Beyond the last, the tokens' zeros cancel them.
  HB_DEVICE void load_weights(int first, auto load) {
    HB_UNROLL
    for (int index = 0; index < 2 * Round::kSquares; ++index)
      round.weights[index / 2][index % 2] = load(first + index / 2 * parts, index % 2);
  }

  /// Adds the round whose weights have been loaded, and returns the first square of the next.
  HB_DEVICE int add(int first, const Bf16* const (&tokens)[Eights], int cols) {
    HB_UNROLL
    for (int index = 0; index < Round::kSquares * Eights; ++index) {
      round.tokens[index / Eights][index % Eights] =
          Run::load(tokens[index % Eights], cols, first + index / Eights * parts);
    }
    HB_UNROLL
    for (int index = 0; index < Round::kSquares * Eights; ++index) {
      const auto& [upper, lower] = round.weights[index / Eights];
      const Run& token = round.tokens[index / Eights][index % Eights];
      HB_UNROLL
      for (int pair = 0; pair < 8; pair += 2) {
        Mma<false>::add_16x8(sums[index % Eights],
                             {upper.pair(pair), lower.pair(pair), upper.pair(pair + 1), lower.pair(pair + 1)},
                             token.pair(pair), token.pair(pair + 1));
      }
    }
    return first + Round::kSquares * parts;
  }

  /// For a block with a warp for each part: calls `f(token, output, total)` once for each result.
  HB_DEVICE void finish(auto f) const {
    __shared__ float4 of_warp[kMostWarps][Eights * kWarp];
    HB_UNROLL
    for (int eight = 0; eight < Eights; ++eight) {
      of_warp[warp_index()][eight * kWarp + lane_index()] = {sums[eight][0], sums[eight][1], sums[eight][2],
                                                             sums[eight][3]};
    }
    __syncthreads();
    for (int index = threadIdx.x; index < 4 * Eights * kWarp; index += blockDim.x) {
      float total = 0;
      HB_UNROLL
      for (int warp = 0; warp < kMostWarps; ++warp) {
        if (warp * kWarp < blockDim.x) total += reinterpret_cast<const float*>(of_warp[warp])[index];
      }
      const int holder = index / 4;
      f(holder / kWarp * 8 + holder % 4 * 2 + index % 2, holder % kWarp / 4 + index % 4 / 2 * 8, total);
    }
  }

  int parts = static_cast<int>(blockDim.x) / kWarp;  ///< Of the sum. Each has every so many squares.
  Round round;
  float sums[Eights][4] = {};
};

}  // namespace halfbyte::cuda
