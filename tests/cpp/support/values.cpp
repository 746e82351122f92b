#include "support/values.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <iomanip>
#include <numeric>

#include "core/check.h"
#include "core/random.h"

namespace halfbyte::test {
namespace {

/// Later failures of a test take one line each, so that a broken kernel cannot bury the others' reports.
constexpr int kDetailedFailures = 3;
constexpr Index kShownValues = 4;

std::string show_from(const Values& values, Index row, Index col) {
  std::string text;
  for (Index i = col; i < std::min(col + kShownValues, values.cols); ++i) {
    text += concat(" ", std::setprecision(9), values(row, i));
  }
  return text;
}

template <typename IsRight>
void compare(const std::string& what, const Values& actual, const Values& expected, const IsRight& is_right) {
  ASSERT_TRUE(actual.rows == expected.rows && actual.cols == expected.cols)
      << what << ": " << actual.rows << " x " << actual.cols << ", not " << expected.rows << " x "
      << expected.cols;
  Index wrong = 0;
  Index nans = 0;
  Index first = 0;
  Index last = 0;
  Index left = actual.cols;
  Index right = 0;
  double worst = 0;
  for (Index row = 0; row < actual.rows; ++row) {
    for (Index col = 0; col < actual.cols; ++col) {
      if (is_right(row, col)) continue;
      last = row * actual.cols + col;
      if (wrong++ == 0) first = last;
      nans += std::isnan(actual(row, col)) ? 1 : 0;
      left = std::min(left, col);
      right = std::max(right, col);
      worst = std::fmax(worst, std::abs(actual(row, col) - expected(row, col)));
    }
  }
  if (wrong == 0) return;
  const Index row = first / actual.cols;
  const Index col = first % actual.cols;
  std::string text = concat(what, ": ", wrong, " of ", actual.rows, "x", actual.cols, " wrong (", nans,
                            " NaN) in rows ", row, "-", last / actual.cols, ", columns ", left, "-", right,
                            "; worst error ", std::setprecision(3), worst, " at rms ", expected.rms());
  const testing::TestInfo* test = testing::UnitTest::GetInstance()->current_test_info();
  if (test->result()->total_part_count() < kDetailedFailures) {
    text += concat("\n  from (", row, ", ", col, "):", show_from(actual, row, col),
                   "\n  expected:", show_from(expected, row, col));
  }
  GTEST_MESSAGE_AT_(test->name(), test->line(), text.c_str(), testing::TestPartResult::kNonFatalFailure);
}

bool has_same_bits(double a, double b) {
  return std::bit_cast<std::uint64_t>(a) == std::bit_cast<std::uint64_t>(b);
}

}  // namespace

Values Values::slice(Index first, Index count) const {
  Values part(count, cols);
  std::copy_n(data.begin() + first * cols, count * cols, part.data.begin());
  return part;
}

Values Values::columns(Index first, Index count) const {
  Values part(rows, count);
  for (Index row = 0; row < rows; ++row)
    std::copy_n(data.begin() + row * cols + first, count, part.data.begin() + row * count);
  return part;
}

Values Values::gather(const Indices& source) const {
  Values part(std::ssize(source), cols);
  for (Index row = 0; row < part.rows; ++row)
    std::copy_n(data.begin() + source[row] * cols, cols, part.data.begin() + row * cols);
  return part;
}

void Values::paste(Index row, Index col, const Values& block) {
  for (Index i = 0; i < block.rows; ++i) {
    std::copy_n(block.data.begin() + i * block.cols, block.cols, data.begin() + (row + i) * cols + col);
  }
}

Values Values::transposed() const {
  Values result(cols, rows);
  for (Index row = 0; row < rows; ++row) {
    for (Index col = 0; col < cols; ++col) result(col, row) = (*this)(row, col);
  }
  return result;
}

Values Values::reversed(Index run) const {
  Values result(rows, cols);
  for (Index first = 0; first < cols; first += run) result.paste(0, cols - run - first, columns(first, run));
  return result;
}

Values Values::rounded(DType dtype) const {
  Values result = *this;
  for (double& value : result.data) {
    const auto single = static_cast<float>(value);
    value = dtype == DType::kBf16 ? round_to_bf16(single) : single;
  }
  return result;
}

double Values::rms() const {
  return std::sqrt(std::inner_product(data.begin(), data.end(), data.begin(), 0.0) /
                   std::max<double>(1, rows * cols));
}

Values operator+(Values a, const Values& b) {
  ensure(a.rows == b.rows && a.cols == b.cols, "a sum of matrices of different shapes");
  for (std::size_t i = 0; i < a.data.size(); ++i) a.data[i] += b.data[i];
  return a;
}

Values operator*(Values a, double factor) {
  for (double& value : a.data) value *= factor;
  return a;
}

/// Most of the suite's arithmetic is here, and the sanitizers would make it ten times slower.
[[gnu::no_sanitize("address", "undefined")]] Values product(const Values& a, const Values& b) {
  ensure(a.cols == b.rows, "a product of matrices that do not fit");
  Values c(a.rows, b.cols);
  for (Index row = 0; row < a.rows; ++row) {
    double* sums = c.data.data() + row * c.cols;
    for (Index k = 0; k < a.cols; ++k) {
      const double factor = a(row, k);
      const double* terms = b.data.data() + k * b.cols;
      if (factor == 0) continue;
      for (Index col = 0; col < b.cols; ++col) sums[col] += factor * terms[col];
    }
  }
  return c;
}

Values row_of(std::vector<double> values) {
  Values row(1, std::ssize(values));
  row.data = std::move(values);
  return row;
}

Values column_of(const Indices& indices) { return row_of({indices.begin(), indices.end()}).transposed(); }

Values normal(Index rows, Index cols, std::uint64_t seed, double deviation) {
  const RandomKey key(seed);
  Values values(rows, cols);
  for (Index i = 0; i < rows * cols; ++i)
    values.data[i] = round_to_bf16(key.child(i).normal() * static_cast<float>(deviation));
  return values;
}

Values uneven(Index rows, Index cols, std::uint64_t seed, double deviation) {
  Values values = normal(rows, cols, seed, deviation);
  for (Index row = 0; row < rows; ++row) {
    const RandomKey key = RandomKey(~seed).child(row);
    for (Index col = 0; col < cols; ++col) {
      values(row, col) *= (0.25 + key.uniform()) * (0.1 + 2 * key.child(col / 16).uniform());
    }
  }
  return values.rounded(DType::kBf16);
}

Indices random_indices(Index count, Index bound, std::uint64_t seed) {
  Indices indices(count);
  for (Index i = 0; i < count; ++i)
    indices[i] = static_cast<std::int32_t>(RandomKey(seed).child(i).bits() % bound);
  return indices;
}

Indices permutation(Index count, std::uint64_t seed) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  for (Index i = count - 1; i > 0; --i)
    std::swap(indices[i], indices[RandomKey(seed).child(i).bits() % (i + 1)]);
  return indices;
}

Tolerance stored_as(DType dtype, double of_row, double absolute) {
  return {dtype == DType::kBf16 ? 0x1.01p-8 : 2e-6, of_row, absolute};
}

void expect_close(const std::string& what, const Values& actual, const Values& expected,
                  const Tolerance& tolerance) {
  std::vector<double> slack(expected.rows, tolerance.absolute);
  for (Index row = 0; row < expected.rows && tolerance.of_row > 0; ++row) {
    slack[row] += tolerance.of_row * expected.slice(row, 1).rms();
  }
  compare(what, actual, expected, [&](Index row, Index col) {
    const double wanted = expected(row, col);
    return actual(row, col) == wanted ||
           std::abs(actual(row, col) - wanted) <= slack[row] + tolerance.relative * std::abs(wanted);
  });
}

void expect_same_bits(const std::string& what, const Values& actual, const Values& expected) {
  compare(what, actual, expected, [&](Index row, Index col) {
    return has_same_bits(actual(row, col), expected(row, col)) && !std::isnan(actual(row, col));
  });
}

bool same_bits(const Values& a, const Values& b) { return std::ranges::equal(a.data, b.data, has_same_bits); }

}  // namespace halfbyte::test
