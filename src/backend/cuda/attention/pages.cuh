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

/// Widens an `Int8Page`'s codes under a pair of its scales.
class Widener {
 public:
  HB_DEVICE explicit Widener(std::uint32_t scales)
      : scales_(scales), offsets_(multiply_pairs(scales, powers_of_two(7 - 133) | 0x80008000U)) {}

  /// Bytes 0 and 2 of `word`, or bytes 1 and 3.
  HB_DEVICE std::uint32_t operator()(std::uint32_t word, bool is_odd) const {
    std::uint32_t pair = __byte_perm(word, 0, is_odd ? 0x4341 : 0x4240);
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scales_), "r"(offsets_));
    return pair;
  }

 private:
  std::uint32_t scales_;
  std::uint32_t offsets_;  ///< Takes the 128 off again.
};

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

/// Codes are widened in registers. The other operand makes up for `Int8Page::kLoss`, so each product is the
/// trainer's.
template <int Dim>
struct Int8Pages {
  static constexpr int kDim = Dim;
  static constexpr int kBytes = kPageTokens * (Dim + Dim / int8::kBlock);
  static constexpr bool kIsInt8 = true;

  HB_DEVICE static const void* find(void* store, const KvStore& kv, int kv_head, int slot) {
    return Int8Page::find(store, kv, kv_head, slot);
  }

  /// For the queries, and the weights of the values.
  HB_DEVICE static void raise(Fragment& operand) {
    HB_UNROLL
    for (std::uint32_t& pair : operand) pair = multiply_pairs(pair, powers_of_two(Int8Page::kLoss));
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
          const Widener widen(
              at<std::uint8_t>(page + Int8Page::scale_offset(Dim, key + lane_index() / 4, col)) *
              0x00800080U);
          Mma<false>::add_16x8(scores + key / 2, queries[col / kStep + matrix / 2],
                               widen(words[matrix], false), widen(words[matrix], true));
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
      raise(fragment);
      HB_UNROLL
      for (int col = 0; col < Dim; col += int8::kBlock) {
        Fragment words;
        load_codes<Dim, true>(words, page, row, col);
        const auto widener = [&](int key) {
          const std::uint32_t selector = key + 1 < count ? 0x4140 : key < count ? 0x4440 : 0x4444;
          return Widener(
              __byte_perm(at<std::uint16_t>(page + Int8Page::scale_offset(Dim, key, col)), 0, selector) << 7);
        };
        const Widener widen[] = {widener(row + lane_index() % 4 * 2),
                                 widener(row + 8 + lane_index() % 4 * 2)};
        HB_UNROLL
        for (int eight = 0; eight < 4; ++eight) {
          const std::uint32_t* pair = words + eight / 2 * 2;
          Mma<false>::add_16x8(sums + col / 2 + 4 * eight, fragment, widen[0](pair[0], eight % 2 == 1),
                               widen[1](pair[1], eight % 2 == 1));
        }
      }
    }
  }
};

}  // namespace halfbyte::cuda
