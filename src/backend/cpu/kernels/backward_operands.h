#pragma once

#include "backend/backward_ops.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/rows.h"

namespace halfbyte::cpu::HB_FAMILY {

/// The most rows of a result that one product makes.
inline constexpr Index kStripRows = 96;

/// The operands of a linear layer's backward products, for a range of its inputs: BF16 pairs where the family
/// can multiply those, and floats otherwise. A `take` sets the right-hand operand, at most `slab()` deep.
class BackwardOperands {
 public:
  /// Pairs go through `on_tiles`, if there is one.
  BackwardOperands(const LinearBackward& op, Index first_input, Index inputs, TileProduct* on_tiles,
                   Scratch& scratch);

  Index slab() const;

  /// Rows [first, first + depth) of an expert's weights, or of x.
  void take_weights(Index expert, Index first, Index depth);
  void take_inputs(Index first, Index depth);

  /// sums = d_y * right, or += with `resume`.
  void multiply(const Tensor& d_y, float* sums, Index stride, bool resume);
  /// sums += d_y^T * right.
  void add_transposed(const Tensor& d_y, float* sums, Index stride);

 private:
  void read_input(Index row, float* to, Index panel_stride) const;
  void take_tile(Index expert, Index panel, Index tile, float* to) const;
  // Faster ways, where a family has pairs.
  void transpose_tile(Index expert, Index panel, Index tile, float* to) const;
  void look_up_tile(Index expert, Index panel, Index tile, float* to);

  const LinearBackward& op_;
  Index first_input_;
  Index inputs_;
  bool in_pairs_;
  TileProduct* on_tiles_;
  float* left_;
  float* right_;  ///< A slab of each panel of inputs in turn.
  float* rows_;   ///< Two rows of x.
  /// What each E2M1 code decodes to under each block scale and `table_scale_`: [128, 16].
  float* table_;
  float table_scale_ = -1;
};

}  // namespace halfbyte::cpu::HB_FAMILY
