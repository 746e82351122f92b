#pragma once

// How a product is cut into tiles. Weights are the tensor cores' left operand and tokens the right one, so a
// tile can be as narrow as 8 tokens. K is never split, so no choice here can change a result.

#include <algorithm>

#include "backend/cuda/device/packed.cuh"
#include "backend/cuda/gemm/product.h"

namespace halfbyte::cuda {

struct TileShape {
  int groups;  ///< Consumer groups.
  int slices;  ///< Squares of outputs for each group.
  int tokens;
  int depth;  ///< Squares along K in a stage.
  int stages;
  int residents;  ///< Blocks that share a processor.
  int cost = 0;   ///< A busy processor's time for each square, relative to the other shapes of its format.
  /// Takes `mma.sync` on Hopper too. A group that is alone with a long sum can then widen the next weights
  /// between the steps of that sum.
  bool is_synchronous = false;
  /// Rows that a tile takes of each square. A strip of fewer spreads a small matrix over more processors.
  int strip = kSquare;
};

struct alignas(16) Tile {
  int expert;
  int first_row;
  int rows;
  int first_square;  ///< Of outputs; or the strip, in a tiling that has them.
};

template <Kernels K, Format F, bool Transposed, TileShape Shape>
struct Tiling {
  static constexpr bool kHopper = K == Kernels::kHopper;
  static constexpr bool kAsynchronous = kHopper && !Shape.is_synchronous;
  static constexpr bool kEmulated = K == Kernels::kFp4Emulated;
  static constexpr bool kTakesCodes = K == Kernels::kFp4 || kEmulated;
  /// Whether the target has the instructions. `Context` never chooses kernels for which it has not.
  static constexpr bool kCompiles = kHopper ? kCompilingForHopper : K != Kernels::kFp4 || kCompilingForFp4;
  static constexpr Format kFormat = F;
  static constexpr Along kWeightRows = Transposed ? Along::kOutput : Along::kSum;
  static constexpr int kGroups = Shape.groups;
  static constexpr int kSlices = Shape.slices;
  static constexpr int kTokens = Shape.tokens;
  static constexpr int kDepth = Shape.depth;
  static constexpr int kResidents = Shape.residents;

  static constexpr int kSquares = kGroups * kSlices;
  static constexpr int kStrip = Shape.strip;
  static constexpr int kStrips = kSquare / kStrip;
  // `wgmma` multiplies 64 rows of whatever follows a strip's start, and the results beyond it are dropped.
  static_assert(kStrips == 1 || (kAsynchronous && F == Format::kBf16 && !Transposed && kSquares == 1));
  static constexpr int kConsumers = kGroups * kGroupThreads;
  /// Without bulk copies the producers move the weights too, 16 bytes at a time.
  static constexpr int kProducers =
      kHopper && (kTokens <= 16 || kTokens * kDepth <= 64) ? kWarp : kGroupThreads;
  static constexpr int kThreads = kConsumers + kProducers;
  static constexpr bool kMovesRegisters = kHopper && kSlices * kTokens >= 256;

  // A stage: `depth` panels of tokens, the weights' squares, and (in a tile's last) the tokens' outer scales.
  // As codes, the tokens of four squares fill one panel, and their block scales follow it.
  static constexpr int kBlockScaleBytes = 16;  ///< For each token.
  static_assert(!kTakesCodes || (kDepth == kPanelSteps && F == Format::kNvfp4));
  static constexpr int kPanelBytes = kTokens * kPanelRowBytes;
  static constexpr int kWeightBytes = square_bytes(F) / kStrips;
  static constexpr int kWeightsOffset =
      kTakesCodes ? kPanelBytes + kTokens * kBlockScaleBytes : kDepth * kPanelBytes;
  static constexpr int kScalesOffset = kWeightsOffset + kSquares * kDepth * kWeightBytes;
  static constexpr int kStageBytes = round_up(kScalesOffset + (F == Format::kNvfp4 ? 4 * kTokens : 0), 1024);

  // After the stages: for `wgmma`, each group's panel for transposing its results; then the barriers,
  // `has_turn`, the block's first tiles and the table of all.
  static constexpr int kOutputTokens = kTokens < 64 ? kTokens : 64;
  static constexpr int kOutputBytes = kAsynchronous ? kOutputTokens * kPanelRowBytes : 0;
  static constexpr int kOutputOffset = Shape.stages * kStageBytes;
  static constexpr int kBarrierOffset = kOutputOffset + kGroups * kOutputBytes;
  using Pipeline = Ring<kHopper, Shape.stages, kStageBytes, kBarrierOffset>;
  /// Finding a tile takes a warp as long as a stage, so a block that is alone finds many at once.
  static constexpr int kListedTiles = kMovesRegisters ? 128 : 0;
  static constexpr int kTurnOffset = kBarrierOffset + Pipeline::kBarrierBytes;
  static constexpr int kListOffset = kTurnOffset + sizeof(Tile);
  static constexpr int kTableOffset = kListOffset + kListedTiles * sizeof(Tile);

  /// Whether the kernels ahead have ended. The consumers tell, since a thread cannot ask without waiting.
  HB_DEVICE static volatile bool& has_turn() { return at<volatile bool>(shared_base() + kTurnOffset); }

  /// The last stage's last strip is read as a whole square.
  static constexpr int shared_bytes(Index experts) {
    return std::max(kTableOffset + 8 * static_cast<int>(experts + 1),
                    kOutputOffset - kWeightBytes + square_bytes(F));
  }
  static_assert(!kHopper || kResidents * (kTableOffset + 8 * 129 + 1024) <= 228 << 10);
  static_assert(!kHopper || kTableOffset + 8 * (kMaxExperts + 1) <= 227 << 10);
  static constexpr bool fits(Index experts) {
    return kHopper || shared_bytes(experts) <= kPortableSharedBytes;
  }
};

/// A product as its kernel takes it, with the sizes that every stage needs worked out.
struct Job : Product {
  int output_squares;
  int sum_squares;
  int tiles_across;   ///< Along the outputs.
  int output_stride;  ///< In squares, as is the next.
  int sum_stride;
  std::uint32_t x_pieces;   ///< From one row of x to the next, in units of 16 bytes.
  bool starts_early;        ///< Whether the tiles and `source` are known before its turn, and so its weights.
  bool runs_beside_shrink;  ///< Whether all but the adapters' thin tensors are ready when it starts.
  bool reads_weights_once;
  int stage_cycles;  ///< The `Pace` at which it reads weights before its turn.

  HB_DEVICE void await_operands() const {
    if (!runs_beside_shrink) await_earlier_kernels();
  }
};

/// The tiles of a product whose experts' row counts are known only on the device.
template <typename T>
class TileTable {
 public:
  /// The whole block builds it.
  HB_DEVICE explicit TileTable(const Job& product)
      : entries_(&at<Entry>(shared_base() + T::kTableOffset)),
        experts_(static_cast<int>(product.weight.experts)),
        across_(product.tiles_across) {
#pragma unroll 1
    for (int expert = threadIdx.x; expert <= experts_; expert += T::kThreads) {
      entries_[expert].first_row =
          product.offsets ? product.offsets[expert] : expert * static_cast<int>(product.y.rows);
    }
    __syncthreads();
    if (warp_index() == 0) count_tiles();
    __syncthreads();
    if constexpr (T::kListedTiles > 0) {
      const int index = threadIdx.x * gridDim.x + blockIdx.x;
      if (threadIdx.x < T::kListedTiles && index < size()) listed(threadIdx.x) = find(index);
      __syncthreads();
    }
  }

  HB_DEVICE bool has(int turn) const { return static_cast<int>(turn * gridDim.x + blockIdx.x) < size(); }

  /// This block's tiles, in turn.
  HB_DEVICE Tile operator[](int turn) const {
    return turn < T::kListedTiles ? listed(turn) : find(turn * gridDim.x + blockIdx.x);
  }

 private:
  struct Entry {
    int first_row;
    int tiles_before;  ///< Along the tokens.
  };

  HB_DEVICE int size() const { return entries_[experts_].tiles_before * across_; }
  HB_DEVICE static Tile& listed(int turn) {
    return at<Tile>(shared_base() + T::kListOffset + turn * sizeof(Tile));
  }

  /// Neighbouring indices share weights, in bands of tokens that stay in L2 while the weights stream by.
  HB_DEVICE Tile find(int index) const {
    constexpr int kBand = 2048 / T::kTokens;
    int expert = 0;
    for (int end = experts_; end - expert > 1;) {
      const int middle = (expert + end) / 2;
      const bool is_before = entries_[middle].tiles_before * across_ <= index;
      expert = is_before ? middle : expert;
      end = is_before ? end : middle;
    }
    const Entry own = entries_[expert];
    const Entry next = entries_[expert + 1];
    const int local = index - own.tiles_before * across_;
    const int first_square = local * T::kSquares;
    if (next.tiles_before - own.tiles_before == 1)
      return {expert, own.first_row, next.first_row - own.first_row, first_square};
    const int band = local / (kBand * across_) * kBand;
    const int width = min(kBand, next.tiles_before - own.tiles_before - band);
    const int within = local - band * across_;
    const int first_row = own.first_row + (band + within % width) * T::kTokens;
    return {expert, first_row, min(T::kTokens, next.first_row - first_row), within / width * T::kSquares};
  }

  HB_DEVICE void count_tiles() {
    const int run = ceil_div(experts_, kWarp);
    const int first = min(lane_index() * run, experts_);
    const int end = min(first + run, experts_);
    const auto tiles_of = [&](int e) {
      return ceil_div(entries_[e + 1].first_row - entries_[e].first_row, T::kTokens);
    };
    int total = 0;
#pragma unroll 1
    for (int expert = first; expert < end; ++expert) total += tiles_of(expert);
    total = warp_prefix(total) - total;
#pragma unroll 1
    for (int expert = first; expert < end; ++expert) {
      entries_[expert].tiles_before = total;
      total += tiles_of(expert);
    }
    if (lane_index() == kWarp - 1) entries_[experts_].tiles_before = total;
  }

  Entry* entries_;
  int experts_;
  int across_;
};

}  // namespace halfbyte::cuda
