#pragma once

#include "backend/cpu/kernels/row_blocks.h"
#include "backend/operands.h"

namespace halfbyte::cpu::HB_FAMILY {

/// Adds a `LowRank`'s products to the sums of a block of rows.
class Expansion {
 public:
  /// For at most `most_cols` columns at a time.
  Expansion(const LowRank& factors, const RowBlock& block, Index most_cols, Scratch& scratch);

  /// `sums` has padded rows for the block's [top, top + rows), and columns [first, first + cols).
  void add_to(float* sums, Index stride, Index top, Index rows, Index first, Index cols) const;

 private:
  const LowRank& factors_;
  Index expert_;
  float* thin_[LowRank::kMostFactors] = {};  ///< [block's rows, padded rank].
  float* weights_ = nullptr;                 ///< [rank, padded columns].
  float* row_ = nullptr;
};

}  // namespace halfbyte::cpu::HB_FAMILY
