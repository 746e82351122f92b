#pragma once

// Intel's tile instructions, and their emulated twins on any family's primitives. Each of the
// eight tiles is 16 rows of 16 words. Strides are in words.

#include HB_SIMD_HEADER
#include "core/numeric.h"

namespace halfbyte::cpu::HB_FAMILY {

inline constexpr Index kTileSide = 16;

#ifdef HB_HAS_PAIR_DOT
/// A thread may use the tiles while one lives. They are written in assembly, since GCC's intrinsics do not
/// tell the compiler that they touch memory.
class AmxTiles {
 public:
  HB_INLINE AmxTiles() {
    struct alignas(64) Config {
      std::uint8_t palette = 1;
      std::uint8_t reserved[15] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }
  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;
  HB_INLINE ~AmxTiles() { asm volatile("tilerelease"); }

  template <int kTile>
  HB_INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  HB_INLINE void load(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  /// As `load`, for words that should not displace others from the first-level cache.
  template <int kTile>
  HB_INLINE void stream(const void* from, Index stride) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  HB_INLINE void store(float* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }

  /// c[i][j] += the sum over k of the dot product of the BF16 pairs a[i][k] and b[k][j].
  template <int kC, int kA, int kB>
  HB_INLINE void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
  }
};
#endif

/// The same results, up to the rounding within one `add_product`.
class EmulatedTiles {
 public:
  template <int kTile>
  void zero() {
    __builtin_memset(tiles_[kTile], 0, sizeof tiles_[kTile]);
  }

  template <int kTile>
  void load(const void* from, Index stride) {
    for (Index row = 0; row < kTileSide; ++row)
      __builtin_memcpy(tiles_[kTile][row], static_cast<const float*>(from) + row * stride, sizeof(Row));
  }

  template <int kTile>
  void stream(const void* from, Index stride) {
    load<kTile>(from, stride);
  }

  template <int kTile>
  void store(float* to, Index stride) {
    for (Index row = 0; row < kTileSide; ++row)
      __builtin_memcpy(to + row * stride, tiles_[kTile][row], sizeof(Row));
  }

  template <int kC, int kA, int kB>
  void add_product() {
    for (Index row = 0; row < kTileSide; ++row) {
      for (Index vector = 0; vector < kTileSide / kLanes; ++vector) {
        Floats low{};
        Floats high{};
        for (Index k = 0; k < kTileSide; ++k) {
          const Words a = tiles_[kA][row][k / kLanes][k % kLanes] - Words{};
          const Words b = tiles_[kB][k][vector];
          low += Floats(a << 16) * Floats(b << 16);
          high += Floats(a & 0xFFFF0000U) * Floats(b & 0xFFFF0000U);
        }
        Words& sums = tiles_[kC][row][vector];
        sums = Words(Floats(sums) + (low + high));
      }
    }
  }

 private:
  using Row = Words[kTileSide / kLanes];

  Row tiles_[8][kTileSide];
};

}  // namespace halfbyte::cpu::HB_FAMILY
