#pragma once

#include "backend/cuda/device/fp4_operands.h"
#include "backend/cuda/gemm/tiles.cuh"

namespace halfbyte::cuda {

/// Fills the ring for each of a block's tiles.
template <typename T>
class Producer {
 public:
  HB_DEVICE Producer(const Job& job, const TileTable<T>& tiles)
      : job_(job), tiles_(tiles), thread_(threadIdx.x - T::kConsumers) {}

  HB_DEVICE void run() const {
    const int preloaded = T::kHopper && !job_.runs_beside_shrink ? preload() : 0;
    job_.await_operands();
    admit_next_kernel();
    Pipeline ring;
#pragma unroll 1
    for (int turn = 0; tiles_.has(turn); ++turn) {
      const Tile tile = tiles_[turn];
      int rows[kRounds];
      HB_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int row = tile.first_row + token_of(round);
        rows[round] = token_of(round) >= tile.rows ? -1 : job_.source ? job_.source[row] : row;
      }
#pragma unroll 1
      for (int first = 0; first < job_.sum_squares; first += T::kDepth) {
        const Shared stage = ring.acquire();
        if (turn > 0 || first >= preloaded) load_weights(ring, stage, tile, first);
        if constexpr (T::kTakesCodes) {
          load_codes(stage, rows, first);
        } else {
          load_tokens(stage, rows, first);
        }
        if (T::kFormat == Format::kNvfp4 && first + T::kDepth >= job_.sum_squares) load_scales(stage, rows);
        ring.publish();
      }
    }
    ring.drain();
    await_earlier_kernels();  // Whoever waits for this kernel counts on those having ended too.
  }

 private:
  using Pipeline = typename T::Pipeline;
  static constexpr int kRounds = T::kTokens * 8 / T::kProducers;

  HB_DEVICE int token_of(int round) const { return round * (T::kProducers / 8) + thread_ / 8; }

  /// Fills the ring with the first tile's weights, if it can while the kernels ahead are still running.
  /// Returns how many squares along K that covers.
  HB_DEVICE int preload() const {
    if (!tiles_.has(0)) return 0;
    const Tile tile = tiles_[0];
    const int squares = min(job_.sum_squares, Pipeline::kStages * T::kDepth);
    Pipeline ring;
#pragma unroll 1
    for (int first = 0; first < squares; first += T::kDepth, ring.advance())
      load_weights(ring, ring.acquire(), tile, first);
    return squares;
  }

  /// Squares beyond the matrix repeat its last one: their outputs are dropped, or their inputs are zeros.
  HB_DEVICE void load_weights(const Pipeline& ring, Shared stage, const Tile& tile, int first) const {
    const int expert_first = tile.expert * job_.output_squares * job_.sum_squares;
    const auto from = [&](int index) {
      const int square =
          expert_first +
          min(tile.first_square + index / T::kDepth, job_.output_squares - 1) * job_.output_stride +
          min(first + index % T::kDepth, job_.sum_squares - 1) * job_.sum_stride;
      return static_cast<const std::byte*>(job_.weight.data) + Index{square} * T::kWeightBytes;
    };
    const auto to = [&](int index) { return stage + T::kWeightsOffset + index * T::kWeightBytes; };
    if constexpr (T::kHopper) {
      // The warps take turns at the rows of squares.
      constexpr int kWarps = T::kProducers / kWarp;
      const int warp = kWarps == 1 ? 0 : __shfl_sync(kAllLanes, thread_ / kWarp, 0);
      if (warp >= T::kSquares || !is_elected()) return;
      constexpr int kRows = ceil_div(T::kSquares, kWarps);
      ring.expect(kRows * T::kDepth * T::kWeightBytes);
      HB_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const int start = (row * kWarps + warp) * T::kDepth;
        if (T::kDepth == 1 || (job_.sum_stride == 1 && first + T::kDepth <= job_.sum_squares)) {
          ring.copy_bulk(to(start), from(start), T::kDepth * T::kWeightBytes, job_.reads_weights_once);
        } else {
#pragma unroll 1
          for (int index = start; index < start + T::kDepth; ++index)
            ring.copy_bulk(to(index), from(index), T::kWeightBytes, job_.reads_weights_once);
        }
      }
    } else {
      // Each square has threads of its own, so that a thread works out one address.
      constexpr int kCount = T::kSquares * T::kDepth;
      constexpr int kSharers = T::kProducers / kCount;
      static_assert(T::kProducers % kCount == 0 && kSharers >= 8);
      const int own = 16 * (thread_ % kSharers);
      const std::byte* source = from(thread_ / kSharers) + own;
      const Shared target = to(thread_ / kSharers) + own;
      HB_UNROLL
      for (int offset = 0; offset < T::kWeightBytes; offset += 16 * kSharers) {
        if (offset + 16 * kSharers <= T::kWeightBytes || offset + own < T::kWeightBytes)
          copy_16(target + offset, source + offset);
      }
    }
  }

  /// Tokens beyond the tile's are not loaded: whatever lies there reaches only results that are dropped.
  HB_DEVICE void load_tokens(Shared stage, const int (&rows)[kRounds], int first) const {
    const int piece = thread_ % 8;
    const int cols_left = static_cast<int>(job_.x.cols) - first * kPanelCols;
    const auto* column = static_cast<const uint4*>(job_.x.data) + first * 8 + piece;
    const auto for_rounds = [&](auto copy) {
      HB_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int token = token_of(round) - thread_ / 8;
        if (rows[round] >= 0) {
          copy(stage + token / 8 * 8 * kPanelRowBytes + piece_offset(token % 8 + thread_ / 8, piece),
               column + static_cast<std::uint32_t>(rows[round]) * job_.x_pieces);
        }
      }
    };
    if (cols_left >= T::kDepth * kPanelCols) {
      return for_rounds([](Shared to, const uint4* from) {
        HB_UNROLL
        for (int panel = 0; panel < T::kDepth; ++panel)
          copy_16(to + panel * T::kPanelBytes, from + 8 * panel);
      });
    }
#pragma unroll 1
    for (int panel = 0; panel < T::kDepth; ++panel) {
      const int bytes = min(max(2 * (cols_left - panel * kPanelCols - 8 * piece), 0), 16);
      for_rounds([&](Shared to, const uint4* from) {
        copy_ragged(to + panel * T::kPanelBytes, from + 8 * panel, bytes);
      });
    }
  }

  /// From each token's `fp4::Row`. Beyond its end, codes and scales arrive as zeros.
  HB_DEVICE void load_codes(Shared stage, const int (&rows)[kRounds], int first) const {
    const int piece = thread_ % 8;
    const int blocks = static_cast<int>(job_.x.cols) / nvfp4::kBlock;
    const int first_block = first * kPanelSteps;
    const int own_block = first_block + 2 * piece;
    const int bytes = 8 * min(max(blocks - own_block, 0), 2);
    HB_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (rows[round] < 0) continue;
      const fp4::Row row(job_.x, rows[round]);
      copy_ragged(stage + piece_offset(token_of(round), piece), row.codes + (bytes > 0 ? own_block : 0),
                  bytes);
      if (piece == 0) {
        copy_ragged(stage + T::kPanelBytes + token_of(round) * T::kBlockScaleBytes, row.scales + first_block,
                    min(blocks - first_block, T::kBlockScaleBytes));
      }
    }
  }

  HB_DEVICE void load_scales(Shared stage, const int (&rows)[kRounds]) const {
    if (!job_.x_scales || thread_ % 8 > 0) return;
    HB_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (rows[round] >= 0)
        copy_4(stage + T::kScalesOffset + 4 * token_of(round), job_.x_scales + rows[round]);
    }
  }

  const Job& job_;
  const TileTable<T>& tiles_;
  int thread_;
};

}  // namespace halfbyte::cuda
