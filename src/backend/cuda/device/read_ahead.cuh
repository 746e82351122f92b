#pragma once

// A decode step's small kernels leave memory idle, so weights are read before their turn.

#include <algorithm>

#include "backend/cuda/context.h"
#include "backend/cuda/device/ring.cuh"

namespace halfbyte::cuda {

/// Spaces out reads that nothing waits for yet. Asked for all at once, they would queue in L2, and the kernel
/// that is running would wait behind them.
class Pace {
 public:
  /// In bytes a cycle over the whole GPU, of an H100's 1,700.
  static constexpr int kUsual = 1100;
  static constexpr int kBehindProduct = 500;  ///< While another product may be reading its own.

  HB_DEVICE explicit Pace(int cycles) : cycles_(cycles) {}

  /// Until the next read is due. Returns false as soon as `is_over`.
  HB_DEVICE bool wait(const volatile bool& is_over) {
    while (static_cast<int>(due_ - now()) > 0 && !is_over) __nanosleep(40);
    due_ += cycles_;
    return !is_over;
  }

 private:
  HB_DEVICE static unsigned now() { return static_cast<unsigned>(clock()); }

  int cycles_;
  unsigned due_ = now();
};

/// A few more blocks in a small kernel's grid, which bring the next product's weights into L2.
class ReadAhead {
 public:
  /// Adds its blocks to `grid`, unless that is large enough to keep memory busy.
  ReadAhead(const Context& context, const Matrix& weight, Grid& grid) : first_block_(grid.blocks.x) {
    const bool is_small = first_block_ > 0 && first_block_ <= kMostOtherBlocks;
    if (!weight || !context.is_hopper() || !is_small || grid.threads < 2 * kWarp) return;
    const Index room = context.properties().l2CacheSize / 2;
    data_ = static_cast<const std::byte*>(weight.data);
    pieces_ = static_cast<int>(std::min(weight.experts * weight.expert_bytes(), room) / kPiece);
    grid.blocks.x += kBlocks;
  }

  HB_DEVICE bool has_block() const { return blockIdx.x >= first_block_; }

  /// One warp reads until another sees that the kernels ahead have ended, so these blocks never delay the
  /// next.
  HB_DEVICE void run() const {
    __shared__ volatile bool has_turn;
    if (threadIdx.x == 0) has_turn = false;
    admit_next_kernel();
    __syncthreads();
    if (threadIdx.x == kWarp) {
      await_earlier_kernels();
      has_turn = true;
    } else if (threadIdx.x == 0) {
      Pace pace(kBlocks * kPiece / Pace::kUsual);
      for (int piece = blockIdx.x - first_block_; piece < pieces_ && pace.wait(has_turn); piece += kBlocks)
        prefetch_to_l2(data_ + piece * kPiece, kPiece);
    }
  }

 private:
  static constexpr int kBlocks = 32;
  static constexpr int kPiece = 16 << 10;
  static constexpr unsigned kMostOtherBlocks = 512;

  const std::byte* data_ = nullptr;
  int pieces_ = 0;
  unsigned first_block_;
};

}  // namespace halfbyte::cuda
