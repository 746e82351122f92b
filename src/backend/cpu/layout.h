#pragma once

// How this back end arranges the bytes of weights, quantized activations and the KV cache. Every kernel
// family uses the same arrangement.

#include <cstddef>
#include <cstdint>

#include "backend/operands.h"

namespace halfbyte::cpu {

/// A `Matrix` is cut into panels of 16 outputs, and a panel into tiles of 64 inputs. The output is always the
/// innermost index, so a vector's lanes are outputs and no sum crosses lanes. Padding is zero.
inline constexpr Index kPanel = Matrix::kScaleRows;
inline constexpr Index kTile = Matrix::kPadding;

struct Fp32Tile {
  float values[kTile][kPanel];
};

struct Bf16Tile {
  std::uint32_t pairs[kTile / 2][kPanel];  ///< The even input is the high half.
};

struct Mxfp8Tile {
  std::uint8_t elements[kTile][kPanel];
  std::uint8_t scales[kTile / mxfp8::kBlock][kPanel];
};

struct Nvfp4Tile {
  static constexpr Index kBlocks = kTile / nvfp4::kBlock;

  /// A word holds 8 inputs: the first four in its bytes' low nibbles, so that one mask leaves the four
  /// consecutive bytes that a dot-product instruction wants, and the rest in the high ones.
  std::uint32_t codes[kBlocks][2][kPanel];
  std::uint8_t scales[kBlocks][kPanel];

  /// Where element `i` of a block lies in word i / 8.
  HB_INLINE static constexpr int shift(Index i) { return static_cast<int>(i % 4 * 8 + i / 4 % 2 * 4); }
};

HB_INLINE Index tiles_per_panel(const Matrix& matrix) { return ceil_div(matrix.cols, kTile); }

/// The first tile of a panel. The next panel's tiles follow its last.
template <typename Tile>
HB_INLINE Tile* panel_of(const Matrix& matrix, Index expert, Index panel) {
  return static_cast<Tile*>(matrix.data) + (expert * matrix.scale_rows() + panel) * tiles_per_panel(matrix);
}

/// NVFP4's decode scale for a panel; 1 in other formats.
HB_INLINE float outer_scale_of(const Matrix& matrix, Index expert, Index panel) {
  return matrix.format == Format::kNvfp4 ? matrix.outer[expert * matrix.scale_rows() + panel] : 1.0F;
}

/// Added to a weight's doubled code to make it unsigned, as x86's byte products require.
inline constexpr int kCodeOffset = 12;

/// Sixteen NVFP4 activations in `QuantizedRows::values`. With w a block of offset weight codes,
/// dot(w, doubled) * scale + correction is exactly the sum of weight code * activation code * block scale.
/// (MXFP8 activations are stored decoded, as BF16.)
struct ActivationBlock {
  std::int8_t doubled[nvfp4::kBlock];
  float scale;       ///< A quarter of the block scale, since both codes are doubled.
  float correction;  ///< -kCodeOffset * sum(doubled) * scale.
  std::byte unused[8];
};
static_assert(sizeof(ActivationBlock) == 2 * nvfp4::kBlock);

HB_INLINE ActivationBlock* blocks_of(const QuantizedRows& rows, Index row) {
  return reinterpret_cast<ActivationBlock*>(rows.values.row<std::uint16_t>(row));
}

/// One head's keys or values, with a row for each slot. In INT8 a row is its codes, and then its scales.
HB_INLINE Tensor head_of(const KvStore& kv, void* keys_or_values, Index head) {
  return dense(keys_or_values, kv.dtype, kv.heads * kv.slots, kv.row_bytes() / size_of(kv.dtype))
      .slice(head * kv.slots, kv.slots);
}

}  // namespace halfbyte::cpu
