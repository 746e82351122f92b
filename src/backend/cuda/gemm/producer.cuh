#pragma once

#include "backend/cuda/device/fp4_operands.h"
#include "backend/cuda/device/read_ahead.cuh"
#include "backend/cuda/gemm/tiles.cuh"

namespace halfbyte::cuda {

/// One producer thread's copies for one tile. A warp that is alone takes several cycles over each
/// instruction, and that soon bounds a decode step's pipeline, so addresses are worked out once.
template <typename T>
class TileCopies {
 public:
  HB_DEVICE TileCopies(const Job& job, const Tile& tile) : job_(job), thread_(threadIdx.x - T::kConsumers) {
    HB_UNROLL
    for (int row = 0; row < kWeightRows; ++row) {
      const int down = min(tile.first_square / T::kStrips + row_of_squares(row), job.output_squares - 1);
      const int square = tile.expert * job.output_squares * job.sum_squares + down * job.output_stride;
      weights_[row] = static_cast<const std::byte*>(job.weight.data) +
                      (Index{square} * T::kStrips + tile.first_square % T::kStrips) * T::kWeightBytes;
    }
    HB_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int row = tile.first_row + token_of(round);
      rows_[round] = token_of(round) >= tile.rows ? -1 : job.source ? job.source[row] : row;
    }
    HB_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      tokens_[round] = static_cast<const uint4*>(job.x.data) + thread_ % 8 +
                       static_cast<std::uint32_t>(rows_[round]) * job.x_pieces;
      // The compiler would rather work it out at each use, which only the largest tiles' registers call for.
      if constexpr (kRounds < 8) asm("" : "+l"(tokens_[round]));
    }
  }

  /// Squares beyond the matrix repeat its last one: their outputs are dropped, or their inputs are zeros.
  HB_DEVICE void load_weights(const typename T::Pipeline& ring, Shared stage, int first) const {
    constexpr bool kIsTransposed = T::kWeightRows == Along::kOutput;
    const auto from = [&](int row, int panel) {
      const int square = min(first + panel, job_.sum_squares - 1) * (kIsTransposed ? job_.sum_stride : 1);
      return weights_[row] + Index{square} * square_bytes(T::kFormat);
    };
    const auto to = [&](int row, int panel) {
      return stage + T::kWeightsOffset + (row_of_squares(row) * T::kDepth + panel) * T::kWeightBytes;
    };
    if constexpr (T::kHopper) {
      if (row_of_squares(0) >= T::kSquares || !is_elected()) return;
      ring.expect(kWeightRows * T::kDepth * T::kWeightBytes);
      const bool is_one_run = !kIsTransposed && T::kStrips == 1 && first + T::kDepth <= job_.sum_squares;
      HB_UNROLL
      for (int row = 0; row < kWeightRows; ++row) {
        if (T::kDepth == 1 || is_one_run) {
          ring.copy_bulk(to(row, 0), from(row, 0), T::kDepth * T::kWeightBytes, job_.reads_weights_once);
        } else {
#pragma unroll(T::kStrips > 1 ? T::kDepth : 1)
          for (int panel = 0; panel < T::kDepth; ++panel)
            ring.copy_bulk(to(row, panel), from(row, panel), T::kWeightBytes, job_.reads_weights_once);
        }
      }
    } else {
      static_assert(T::kProducers % (T::kSquares * T::kDepth) == 0 && kSharers >= 8);
      const int panel = thread_ / kSharers % T::kDepth;
      const int own = 16 * (thread_ % kSharers);
      HB_UNROLL
      for (int offset = 0; offset < T::kWeightBytes; offset += 16 * kSharers) {
        if (offset + 16 * kSharers <= T::kWeightBytes || offset + own < T::kWeightBytes)
          copy_16(to(0, panel) + own + offset, from(0, panel) + own + offset);
      }
    }
  }

  /// Tokens beyond the tile's are not loaded: whatever lies there reaches only results that are dropped.
  HB_DEVICE void load_tokens(Shared stage, int first) const {
    const int piece = thread_ % 8;
    const int cols_left = static_cast<int>(job_.x.cols) - first * kPanelCols;
    const auto for_rounds = [&](auto copy) {
      HB_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int token = token_of(round) - thread_ / 8;
        if (rows_[round] >= 0) {
          copy(stage + token / 8 * 8 * kPanelRowBytes + piece_offset(token % 8 + thread_ / 8, piece),
               tokens_[round] + first * 8);
        }
      }
    };
    if (cols_left >= T::kDepth * kPanelCols) [[likely]] {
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
  HB_DEVICE void load_codes(Shared stage, int first) const {
    const int piece = thread_ % 8;
    const int blocks = static_cast<int>(job_.x.cols) / nvfp4::kBlock;
    const int first_block = first * kPanelSteps;
    const int own_block = first_block + 2 * piece;
    const int bytes = 8 * min(max(blocks - own_block, 0), 2);
    HB_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (rows_[round] < 0) continue;
      const fp4::Row row(job_.x, rows_[round]);
      copy_ragged(stage + piece_offset(token_of(round), piece), row.codes + (bytes > 0 ? own_block : 0),
                  bytes);
      if (piece == 0) {
        copy_ragged(stage + T::kPanelBytes + token_of(round) * T::kBlockScaleBytes, row.scales + first_block,
                    min(blocks - first_block, T::kBlockScaleBytes));
      }
    }
  }

  HB_DEVICE void load_scales(Shared stage) const {
    if (!job_.x_scales || thread_ % 8 > 0) return;
    HB_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (rows_[round] >= 0)
        copy_4(stage + T::kScalesOffset + 4 * token_of(round), job_.x_scales + rows_[round]);
    }
  }

 private:
  static constexpr int kRounds = T::kTokens * 8 / T::kProducers;
  static constexpr int kWarps = T::kProducers / kWarp;
  /// With bulk copies the warps take turns at the rows of squares. Without, each square has threads of its
  /// own.
  static constexpr int kWeightRows = T::kHopper ? ceil_div(T::kSquares, kWarps) : 1;
  static constexpr int kSharers = T::kProducers / (T::kSquares * T::kDepth);

  HB_DEVICE int token_of(int round) const { return round * (T::kProducers / 8) + thread_ / 8; }

  HB_DEVICE int row_of_squares(int row) const {
    if constexpr (T::kHopper) {
      return row * kWarps + warp_;
    } else {
      return thread_ / kSharers / T::kDepth;
    }
  }

  const Job& job_;
  int thread_;
  int warp_ = kWarps == 1 ? 0 : __shfl_sync(kAllLanes, thread_ / kWarp, 0);
  const std::byte* weights_[kWeightRows];
  int rows_[kRounds];  ///< Of x; -1 beyond the tile.
  const uint4* tokens_[kRounds];
};

/// Fills the ring with a block's first weights while the kernels ahead are still running, and returns how
/// many squares along K that has covered.
template <typename T>
HB_DEVICE int preload(const Job& job, const TileCopies<T>& copies) {
  const int squares = min(job.sum_squares, T::Pipeline::kStages * T::kDepth);
  typename T::Pipeline ring;
  int first = 0;
#pragma unroll 1
  for (Pace pace(job.stage_cycles); first < squares && __all_sync(kAllLanes, pace.wait(T::has_turn()));
       first += T::kDepth, ring.advance())
    copies.load_weights(ring, ring.acquire(), first);
  return first;
}

/// Fills the ring for each of a block's tiles.
template <typename T>
HB_DEVICE void produce(const Job& job, const TileTable<T>& tiles) {
  typename T::Pipeline ring;
#pragma unroll 1
  for (int turn = 0; tiles.has(turn); ++turn) {
    const TileCopies<T> copies(job, tiles[turn]);
    int preloaded = 0;
    if (turn == 0) {
      if (T::kHopper && job.starts_early && !job.runs_beside_shrink) preloaded = preload(job, copies);
      job.await_operands();
      admit_next_kernel();
    }
#pragma unroll 1
    for (int first = 0; first < job.sum_squares; first += T::kDepth) {
      const Shared stage = ring.acquire();
      if (first >= preloaded) copies.load_weights(ring, stage, first);
      if constexpr (T::kTakesCodes) {
        copies.load_codes(stage, first);
      } else {
        copies.load_tokens(stage, first);
      }
      if (T::kFormat == Format::kNvfp4 && first + T::kDepth >= job.sum_squares) copies.load_scales(stage);
      ring.publish();
    }
  }
  ring.drain();
  await_earlier_kernels();  // Whoever waits for this kernel counts on those having ended too.
}

}  // namespace halfbyte::cuda
