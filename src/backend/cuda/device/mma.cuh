#pragma once

// One 64 x N x 16 product for a group of four warps: `wgmma` on Hopper, and `mma.sync` as its portable twin.
// Both give the same bits, because only the order of the steps along K decides them.
//
// Operands in shared memory are panels: rows of 64 BF16 values (128 bytes), whose 16-byte pieces are
// swizzled.
//
// Warp w holds rows 16w to 16w + 15 of the result. With g = lane / 4 and t = lane % 4, its sums 4j to 4j + 3
// are (g, 8j + 2t), (g, 8j + 2t + 1), (g + 8, 8j + 2t) and (g + 8, 8j + 2t + 1). A fragment of the left
// operand is four pairs: (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8), each with its right-hand
// neighbour.

#include "backend/cuda/device/ring.cuh"
#include "backend/cuda/device/wgmma.cuh"

namespace halfbyte::cuda {

inline constexpr int kPanelCols = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kSquareBytes = kPanelCols * kPanelRowBytes;  ///< A panel of 64 rows.
inline constexpr int kStep = 16;
inline constexpr int kPanelSteps = kPanelCols / kStep;

using Fragment = std::uint32_t[4];

HB_INLINE std::uint32_t swizzle(std::uint32_t offset) { return offset ^ ((offset >> 3) & 0x70U); }

/// Where eight values lie in a panel that starts on a multiple of 1024 bytes.
HB_INLINE std::uint32_t piece_offset(int row, int piece) {
  return swizzle(row * kPanelRowBytes + piece * 16);
}

/// What a panel's rows run along.
enum class Along : std::uint8_t {
  kSum,     ///< Each row is one output's 64 terms.
  kOutput,  ///< Each row is one term of 64 outputs; further outputs are in the next square.
};

/// One step's slice of a panel.
template <Along Rows>
struct Operand {
  HB_DEVICE Operand(Shared panel, int step) : panel(panel), step(step) {}

  HB_DEVICE std::uint64_t descriptor() const {
    constexpr std::uint64_t kSwizzled = std::uint64_t{1} << 62;
    constexpr std::uint64_t kEightRows = std::uint64_t{8 * kPanelRowBytes / 16} << 32;
    constexpr std::uint32_t kNextSquare = (kSquareBytes / 16) << 16;
    const Shared address = panel + step * (Rows == Along::kSum ? 2 * kStep : kStep * kPanelRowBytes);
    return kSwizzled | kEightRows | (kNextSquare + (address >> 4));
  }

  /// Four 8 x 8 matrices, of the 16 outputs from `first` on. Each lane names the first output and the first
  /// term of matrix lane / 8, as 0 or 8. The swizzle stays out of the stage's address, so most of a load's is
  /// constant.
  HB_DEVICE void load(Fragment& to, int first, int output, int term) const {
    const int row = lane_index() % 8;
    if constexpr (Rows == Along::kSum) {
      const Shared own = (output + row) * kPanelRowBytes + ((2 * (step * kStep + term)) ^ (16 * row));
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(panel + own + first * kPanelRowBytes)
                   : "memory");
    } else {
      const Shared own = (term + row) * kPanelRowBytes + ((2 * (first % kPanelCols + output)) ^ (16 * row));
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(panel + own + (first / kPanelCols * kSquareBytes + step * kStep * kPanelRowBytes))
                   : "memory");
    }
  }

  /// As the left operand of `mma.sync`: this warp's 16 of a group's 64 outputs.
  HB_DEVICE void load_own(Fragment& to) const {
    load(to, warp_index() % 4 * 16, lane_index() / 8 % 2 * 8, lane_index() / 16 * 8);
  }

  /// As the right one: calls `f(first output, its two registers)` for each eight outputs.
  template <int Outputs>
  HB_DEVICE void for_each_eight(auto f) const {
    if constexpr (Outputs == 8) {
      static_assert(Rows == Along::kSum);
      std::uint32_t pairs[2];
      asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                   : "=r"(pairs[0]), "=r"(pairs[1])
                   : "r"(panel + piece_offset(lane_index() % 8, 2 * step + lane_index() / 8 % 2))
                   : "memory");
      f(0, pairs[0], pairs[1]);
    }
    HB_UNROLL
    for (int first = 0; first + 16 <= Outputs; first += 16) {
      Fragment pairs;
      load(pairs, first, lane_index() / 16 * 8, lane_index() / 8 % 2 * 8);
      f(first, pairs[0], pairs[1]);
      f(first + 8, pairs[2], pairs[3]);
    }
  }

  Shared panel;
  int step;
};

/// Products run between `begin` and `commit`, and their sums may be read after `wait` and `settle`.
template <bool Hopper>
struct Mma {
  HB_DEVICE static void begin() {
    if constexpr (Hopper) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }

  HB_DEVICE static void commit() {
    if constexpr (Hopper) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  /// Until at most `Pending` commits are still running.
  template <int Pending = 0>
  HB_DEVICE static void wait() {
    if constexpr (Hopper) asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  }

  /// Keeps the compiler from moving a use of the sums across this point.
  template <int Count>
  HB_DEVICE static void settle(float (&sums)[Count]) {
    HB_UNROLL
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  }

  template <int Count>
  HB_DEVICE static void settle(Fragment (&fragments)[Count]) {
    HB_UNROLL
    for (int index = 0; index < 4 * Count; ++index)
      asm volatile("" : "+r"(fragments[index / 4][index % 4])::"memory");
  }

  template <int Count, Along B>
  HB_DEVICE static void add(float (&sums)[Count], const Fragment& a, Operand<B> b) {
    if constexpr (Hopper) {
      Wgmma<2 * Count>::template run<B == Along::kOutput>(sums, a, b.descriptor());
    } else {
      b.template for_each_eight<2 * Count>(
          [&](int first, std::uint32_t b0, std::uint32_t b1) { add_16x8(sums + first / 2, a, b0, b1); });
    }
  }

  template <int Count, Along A, Along B>
  HB_DEVICE static void add(float (&sums)[Count], Operand<A> a, Operand<B> b) {
    if constexpr (Hopper) {
      Wgmma<2 * Count>::template run<A == Along::kOutput, B == Along::kOutput>(sums, a.descriptor(),
                                                                               b.descriptor());
    } else {
      Fragment fragment;
      a.load_own(fragment);
      add(sums, fragment, b);
    }
  }

  HB_DEVICE static void add_16x8(float* d, const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
};

/// Hopper: stores four 8 x 8 matrices, each transposed. Each lane gives the address of row lane % 8 of matrix
/// lane / 8.
HB_DEVICE void store_transposed(Shared row, const Fragment& from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

/// A lane's pair of an 8 x 8 matrix's transpose, given its pair of the matrix.
HB_DEVICE std::uint32_t transposed(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Four lanes trade pairs, so that lane t ends with all four of the t-th eight columns.
HB_DEVICE uint4 gather_eight(Fragment& pairs) {
  HB_UNROLL
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = (lane_index() & distance) != 0;
    HB_UNROLL
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      const std::uint32_t got =
          __shfl_xor_sync(kAllLanes, is_upper ? pairs[low] : pairs[low + distance], distance);
      pairs[low] = is_upper ? got : pairs[low];
      pairs[low + distance] = is_upper ? pairs[low + distance] : got;
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/// Rounds the 16 columns from 16 * step on of a result, to be the left operand of another product.
template <int Count>
HB_DEVICE void to_fragment(Fragment& to, const float (&sums)[Count], int step) {
  HB_UNROLL
  for (int pair = 0; pair < 4; ++pair)
    to[pair] = 2 * pair < Count ? pack_pair(sums[8 * step + 2 * pair], sums[8 * step + 2 * pair + 1]) : 0;
}

}  // namespace halfbyte::cuda
