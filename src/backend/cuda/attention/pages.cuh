#pragma once

// A warp's work on one page of keys or of values, in each format of the cache.

#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/device/packed.cuh"

namespace halfbyte::cuda {

template <int Dim>
struct Bf16Pages {
  static constexpr int kDim = Dim;
  static constexpr int kBytes = 2 * kPageTokens * Dim;
  static constexpr bool kIsInt8 = false;

  HB_DEVICE static const void* find(void* store, const KvStore& kv, int kv_head, int slot) {
    return kv_row(store, kv, kv_head, slot);
  }

  /// Slots from `count` on may hold anything.
  HB_DEVICE static void copy(Shared to, const void* page, int count) {
    load_run<Dim, kWarp>(to, static_cast<const Bf16*>(page), count);
  }

  HB_DEVICE static void add_scores(float (&scores)[kKeyTile / 2], const Fragment (&queries)[Dim / kStep],
                                   Shared page) {
    HB_UNROLL
    for (int step = 0; step < Dim / kStep; ++step)
      Mma<false>::add(scores, queries[step], HeadTiling<false, Dim, 1, false>::along_head(page, step));
  }

  HB_DEVICE static void add_values(float (&sums)[Dim / 2], const float (&weights)[kKeyTile / 2], Shared page,
                                   int /*count*/) {
    HB_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) {
      Fragment fragment;
      to_fragment(fragment, weights, step);
      Mma<false>::add(sums, fragment, Operand<Along::kOutput>(page, step));
    }
  }
};

/// The codes in bytes 0 and 2 of `word`, times a pair of scales. 0x4300 is 128 in BF16, whose last place is
/// 1, so a code's low seven bits add to it, and its sign bit doubles it.
HB_DEVICE std::uint32_t widen(std::uint32_t word, std::uint32_t scales) {
  const auto pair = [&](std::uint32_t mask) {
    return __builtin_bit_cast(__nv_bfloat162_raw, (word & mask) | 0x43004300U);
  };
  return multiply_pairs(
      __builtin_bit_cast(std::uint32_t, __nv_bfloat162_raw(__hsub2_rn(pair(0x007F007FU), pair(0x00800080U)))),
      scales);
}

/// 16 rows by 32 codes. Matrix m has the rows from 8 * (m % 2) on, and the codes from 16 * (m / 2) on.
template <int Dim, bool Transposed>
HB_DEVICE void load_codes(Fragment& to, Shared page, int row, int col) {
  const Shared address =
      page + Int8Page::code_offset(Dim, row + lane_index() % 16, col + lane_index() / 16 * 16);
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

/// Codes are widened in registers.
template <int Dim>
struct Int8Pages {
  static constexpr int kDim = Dim;
  static constexpr int kBytes = kPageTokens * (Dim + Dim / int8::kBlock);
  static constexpr bool kIsInt8 = true;

  HB_DEVICE static const void* find(void* store, const KvStore& kv, int kv_head, int slot) {
    return Int8Page::find(store, kv, kv_head, slot);
  }

  HB_DEVICE static void copy(Shared to, const void* page, int /*count*/) {
    HB_UNROLL
    for (int first = 0; first < kBytes; first += 16 * kWarp) {
      const int own = first + 16 * lane_index();
      if (first + 16 * kWarp <= kBytes || own < kBytes)
        copy_16(to + own, static_cast<const std::byte*>(page) + own);
    }
  }

  HB_DEVICE static void add_scores(float (&scores)[kKeyTile / 2], const Fragment (&queries)[Dim / kStep],
                                   Shared page) {
    HB_UNROLL
    for (int col = 0; col < Dim; col += int8::kBlock) {
      HB_UNROLL
      for (int row = 0; row < kKeyTile; row += 16) {
        Fragment words;
        load_codes<Dim, false>(words, page, row, col);
        HB_UNROLL
        for (int matrix = 0; matrix < 4; ++matrix) {
          const int key = row + matrix % 2 * 8;
          const std::uint32_t scales =
              at<std::uint8_t>(page + Int8Page::scale_offset(Dim, key + lane_index() / 4, col)) * 0x00800080U;
          Mma<false>::add_16x8(scores + key / 2, queries[col / kStep + matrix / 2],
                               widen(words[matrix], scales), widen(words[matrix] >> 8, scales));
        }
      }
    }
  }

  /// A transposed word has two keys' codes for two neighbouring columns, so the sums come out interleaved.
  /// Slots from `count` on may hold anything, and get a scale of zero.
  HB_DEVICE static void add_values(float (&sums)[Dim / 2], const float (&weights)[kKeyTile / 2], Shared page,
                                   int count) {
    HB_UNROLL
    for (int row = 0; row < kKeyTile; row += kStep) {
      Fragment fragment;
      to_fragment(fragment, weights, row / kStep);
      HB_UNROLL
      for (int col = 0; col < Dim; col += int8::kBlock) {
        Fragment words;
        load_codes<Dim, true>(words, page, row, col);
        std::uint32_t scales[2];
        HB_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int key = row + 8 * half + lane_index() % 4 * 2;
          const std::uint32_t selector = key + 1 < count ? 0x4140 : key < count ? 0x4440 : 0x4444;
          scales[half] =
              __byte_perm(at<std::uint16_t>(page + Int8Page::scale_offset(Dim, key, col)), 0, selector) << 7;
        }
        HB_UNROLL
        for (int eight = 0; eight < 4; ++eight) {
          const std::uint32_t* pair = words + eight / 2 * 2;
          const int shift = eight % 2 * 8;
          Mma<false>::add_16x8(sums + col / 2 + 4 * eight, fragment, widen(pair[0] >> shift, scales[0]),
                               widen(pair[1] >> shift, scales[1]));
        }
      }
    }
  }
};

}  // namespace halfbyte::cuda
