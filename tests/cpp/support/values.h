#pragma once

// Host matrices for references, and comparisons that say where and how a result is wrong.

#include <cstdint>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace halfbyte::test {

using Indices = std::vector<std::int32_t>;

/// A row-major matrix. A double holds a value of any tensor type exactly.
struct Values {
  Index rows = 0;
  Index cols = 0;
  std::vector<double> data;

  Values() = default;
  Values(Index row_count, Index col_count, double fill = 0)
      : rows(row_count), cols(col_count), data(rows * cols, fill) {}

  double& operator()(Index row, Index col) { return data[row * cols + col]; }
  double operator()(Index row, Index col) const { return data[row * cols + col]; }

  Values slice(Index first, Index count) const;
  Values columns(Index first, Index count) const;
  Values gather(const Indices& source) const;
  /// Overwrites the block whose corner is (row, col).
  void paste(Index row, Index col, const Values& block);
  Values transposed() const;
  /// With each row's runs of `run` columns in the opposite order.
  Values reversed(Index run) const;
  /// To the precision of F32 or BF16.
  Values rounded(DType dtype) const;
  double rms() const;
};

Values operator+(Values a, const Values& b);
Values operator*(Values a, double factor);
Values product(const Values& a, const Values& b);

Values row_of(std::vector<double> values);
Values column_of(const Indices& indices);

/// Normal values that BF16 holds exactly.
Values normal(Index rows, Index cols, std::uint64_t seed, double deviation = 1);
/// As `normal`, with sizes that vary by row and along it, so that a scale in the wrong place shows.
Values uneven(Index rows, Index cols, std::uint64_t seed, double deviation = 1);
Indices random_indices(Index count, Index bound, std::uint64_t seed);
Indices permutation(Index count, std::uint64_t seed);

/// An element may be off by the sum of these.
struct Tolerance {
  double relative = 0;
  double of_row = 0;  ///< Times the root mean square of its expected row: for sums that may cancel.
  double absolute = 0;
};

/// FP32 arithmetic with one rounding to `dtype`.
Tolerance stored_as(DType dtype, double of_row = 1e-5, double absolute = 0);

/// Each reports at most one failure, which begins with `what`. A NaN, such as unwritten memory, is always
/// wrong.
void expect_close(const std::string& what, const Values& actual, const Values& expected,
                  const Tolerance& tolerance);
void expect_same_bits(const std::string& what, const Values& actual, const Values& expected);

bool same_bits(const Values& a, const Values& b);

}  // namespace halfbyte::test
