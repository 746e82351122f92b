#pragma once

// The matrix products under every linear layer and attention.

#include "backend/cpu/kernels/vector.h"

namespace halfbyte::cpu::HB_FAMILY {

/// Memory that the caller will want next, which a product fetches as it goes.
struct Upcoming {
  const void* data = nullptr;
  Index bytes = 0;  ///< In each row.
  Index rows = 1;
  Index stride = 0;  ///< In bytes.
};

/// c[i][j] = sum over k of a[i][k] * b[k][j]. Each sum is one chain of FMAs in the order of k, so neither the
/// other rows and columns nor cutting the depth into several calls can change it.
struct Product {
  Index rows = 0;
  Index cols = 0;  ///< A multiple of 16.
  Index depth = 0;
  const float* a = nullptr;  ///< a[i][k] is at i * a_stride + k * a_step.
  Index a_stride = 0;
  Index a_step = 1;
  const void* b = nullptr;  ///< b[k][j] is word k * b_stride + j / 16 * b_panel_stride + j % 16.
  Index b_stride = kPanel;
  Index b_panel_stride = kPanel;
  float* c = nullptr;
  Index c_stride = 0;
  bool resume = false;  ///< Starts each sum from c, rather than from zero.
  Upcoming next{};
};

/// The words of b are floats.
void multiply(const Product& product);

/// Row k of b holds rows 2k and 2k + 1 as pairs, and the depth is even. If `kHasPairDot`, column k of a
/// likewise holds columns 2k and 2k + 1.
void multiply_pairs(const Product& product);

/// As `multiply_pairs`, on AMX or its emulated twin, and in another order of summing. `a_step` is 1, and
/// `next` is unused. The depth is padded with zeros to `kTileDepth`, and a's rows with anything to a multiple
/// of 32.
using TileProduct = void(const Product& product);
inline constexpr Index kTileDepth = 32;
TileProduct multiply_on_tiles;  ///< Only if `kHasPairDot`.
TileProduct multiply_on_emulated_tiles;

/// The outputs of one `multiply_nvfp4`.
inline constexpr Index kGroup = Matrix::kPadding;

/// sums[row][output] = the product of NVFP4 rows and four panels, before the outer scales.
/// x: [4 * tiles, rows]; sums: [rows, kGroup], aligned. A block's term is exact, and blocks are added in
/// order. With `has_next`, the four panels that follow are fetched meanwhile.
void multiply_nvfp4(const ActivationBlock* x, Index rows, Index tiles, const Nvfp4Tile* panels, float* sums,
                    bool has_next);

inline constexpr Index kMostDecodingRows = kAccumulators / 6;

/// Rows of floats times four panels of quantized weights, before the outer scale, summed as in a `Product`.
struct DecodingProduct {
  Index rows = 0;
  const float* x = nullptr;
  Index x_stride = 0;
  const Matrix* weight = nullptr;
  Index expert = 0;
  Index panel = 0;
  float* sums = nullptr;  ///< [rows, kGroup].
  bool has_next = false;
};

void multiply_decoding(const DecodingProduct& product);

}  // namespace halfbyte::cpu::HB_FAMILY
