// The ops on lean optimizer state. They are for memory, not speed, so they are scalar.

#include "backend/cpu/scalar_ops.h"

#include <algorithm>
#include <numeric>

namespace halfbyte::cpu {
namespace {

constexpr Index kCyclesForFour = 40;

float value_at(const Tensor& x, Index row, Index col) {
  return x.dtype == DType::kF32 ? x.row<float>(row)[col] : bf16_to_float(x.row<std::uint16_t>(row)[col]);
}

/// The end of a `LinearBackward` into INT8: sum += increment, and the increment is zeroed. Call `add` for
/// each four, and then `keep` with the largest magnitude that it returned for the block of 32.
struct AddToInt8 {
  Four<float> add(Index index) const {
    const Four<float> added = Floats{increment}.load(index);
    const Four<float> divisors = sum.divisors(index);
    Four<float> result = sum.load_divided(index);
    Floats{increment}.store(index, {});
    for (int i = 0; i < 4; ++i) result[i] += added[i] / divisors[i];
    return result;
  }

  /// Magnitudes are ordered as their bits are, with NaN last. So one value that is not finite spoils the
  /// block's scale.
  static std::uint32_t largest_bits(const Four<float>& four, std::uint32_t so_far = 0) {
    for (int i = 0; i < 4; ++i)
      so_far = to_bits(magnitude(four[i])) > so_far ? to_bits(magnitude(four[i])) : so_far;
    return so_far;
  }

  void keep(Index index, const Four<float>& four, std::uint32_t largest) const {
    const auto scale = static_cast<std::uint16_t>(drop_bits<16>(from_bits(largest) / 127.0F, 0xFFFFU));
    const float inverse = at_most(1.0F / bf16_to_float(scale), kFloatMax);
    const std::uint32_t noise = cheap_noise(seed, static_cast<std::uint32_t>(index));
    Four<std::int8_t> codes{};
    for (int i = 0; i < 4; ++i) {
      const float dither = (static_cast<float>(noise >> (8 * i) & 0xFFU) + 0.5F) * 0x1p-8F;
      codes[i] = static_cast<std::int8_t>(
          static_cast<int>(at_least(at_most(four[i] * inverse, 127.0F), -127.0F) + 128.0F + dither) - 128);
    }
    Four<std::int8_t>::in(sum.codes, index) = codes;
    if (index % Int8Gradient::kFoursInBlock == 0)
      sum.scales.row<std::uint16_t>()[index / Int8Gradient::kFoursInBlock] = scale;
  }

  Tensor increment{};  ///< BF16.
  Int8Gradient sum{};
  std::uint32_t seed = 0;
};

void add_to_int8(Workers& workers, const AddToInt8& op) {
  constexpr Index kFours = Int8Gradient::kFoursInBlock;
  workers.for_ranges(op.sum.scales.size(), 2 * kFours * kCyclesForFour,
                     [&](Index first, Index end, Scratch& /*scratch*/) {
                       for (Index start = first * kFours; start < end * kFours; start += kFours) {
                         Four<float> sums[kFours];
                         std::uint32_t largest = 0;
                         for (Index index = 0; index < kFours; ++index)
                           largest = AddToInt8::largest_bits(sums[index] = op.add(start + index), largest);
                         for (Index index = 0; index < kFours; ++index)
                           op.keep(start + index, sums[index], largest);
                       }
                     });
}

}  // namespace

void run_scalar(Workers& workers, const Convert& op) {
  workers.for_ranges(op.from.values.size() / 4, kCyclesForFour,
                     [&](Index first, Index end, Scratch& /*scratch*/) {
                       for (Index index = first; index < end; ++index)
                         op.to.store(index, op.from.load(index));
                     });
}

void run_scalar(Workers& workers, const UpdateFactors& op) {
  const Factors& factors = op.factors;
  const Index rows = factors.rows.cols;
  const Index cols = factors.columns.cols;
  workers.for_each(factors.rows.rows, 4 * op.gradient.size(), [&](Index expert, Scratch& scratch) {
    auto* of_column = scratch.take<float>(cols);
    std::fill_n(of_column, cols, 0.0F);
    auto* running = factors.rows.row<float>(expert);
    for (Index row = 0; row < rows; ++row) {
      float of_row = 0;
      for (Index col = 0; col < cols; ++col) {
        const float value = value_at(op.gradient, expert * rows + row, col) * op.rule.gradient_scale;
        of_row += value * value;
        of_column[col] += value * value;
      }
      running[row] = op.blend(running[row], of_row, cols);
    }
    *factors.means.row<float>(expert) = std::reduce(running, running + rows) / static_cast<float>(rows);
    running = factors.columns.row<float>(expert);
    for (Index col = 0; col < cols; ++col) running[col] = op.blend(running[col], of_column[col], rows);
  });
}

void run_scalar(Workers& workers, const LeanUpdate& op) {
  constexpr Index kFours = LeanUpdate::kFoursInBlock;
  const Index fours = op.gradient.size() / 4;
  workers.for_ranges(ceil_div(fours, kFours), 4 * kFours * kCyclesForFour,
                     [&](Index first, Index end, Scratch& /*scratch*/) {
                       for (Index start = first * kFours; start < end * kFours; start += kFours) {
                         const Index count = std::min(kFours, fours - start);
                         Four<float> moments[kFours];
                         float amax = 0;
                         for (Index index = 0; index < count; ++index) {
                           moments[index] = op.advance(start + index);
                           for (const float value : moments[index].values)
                             amax = at_least(magnitude(value), amax);
                         }
                         for (Index index = 0; index < count; ++index)
                           op.keep_first(start + index, moments[index], amax);
                       }
                     });
}

void run_scalar(Workers& workers, const WidenInt8& op) {
  workers.for_ranges(op.y.size() / 4, kCyclesForFour, [&](Index first, Index end, Scratch& /*scratch*/) {
    for (Index index = first; index < end; ++index) op.widen(index);
  });
}

void sum_narrow_squares(Workers& workers, const SumSquares& op) {
  auto* of_row = workers.fresh_scratch().take<double>(op.x.rows);
  workers.for_ranges(op.x.rows, 4 * op.x.cols, [&](Index first, Index end, Scratch& /*scratch*/) {
    for (Index row = first; row < end; ++row) {
      double total = 0;
      for (Index col = 0; col < op.x.cols; ++col)
        total += double{value_at(op.x, row, col)} * value_at(op.x, row, col);
      of_row[row] = total;
    }
  });
  *op.total.row<double>() += std::accumulate(of_row, of_row + op.x.rows, 0.0);
}

void narrow_linear_backward(Workers& workers, Kernel<LinearBackward>* wide_kernel, const LinearBackward& op) {
  const Index size = op.weight.rows * op.weight.cols;
  std::vector<float> wide(size);
  for (Index expert = 0; expert < op.weight.experts; ++expert) {
    const Index first = op.offsets ? *op.offsets.row<std::int32_t>(expert) : 0;
    const Index rows = op.offsets ? *op.offsets.row<std::int32_t>(expert + 1) - first : op.d_y.rows;
    if (rows == 0) continue;
    LinearBackward own = op;
    own.d_y = op.d_y.slice(first, rows);
    own.d_x = op.d_x.slice(first, rows);
    own.source = op.source.slice(first, rows);
    if (!op.source) {
      own.x = op.x.slice(first, rows);
      own.quantized = {op.quantized.quantizer, op.quantized.values.slice(first, rows),
                       op.quantized.outer.slice(first, rows)};
    }
    own.offsets = {};
    own.weight = op.weight.slice(expert, 1);
    own.d_weight = dense(wide.data(), DType::kF32, op.weight.rows, op.weight.cols);
    std::uint16_t* narrow = op.d_weight.row<std::uint16_t>() + expert * size;
    std::transform(narrow, narrow + size, wide.begin(),
                   [](std::uint16_t bits) { return bf16_to_float(bits); });
    wide_kernel(workers, own);
    const auto seed = static_cast<std::uint32_t>(op.rounding.child(expert).bits());
    for (Index index = 0; index < size; ++index) {
      narrow[index] = static_cast<std::uint16_t>(
          drop_bits<16>(wide[index], cheap_noise(seed, static_cast<std::uint32_t>(index))));
    }
  }
  if (op.int8_sum)
    add_to_int8(workers,
                {op.d_weight, op.int8_sum, static_cast<std::uint32_t>(op.rounding.child(-2).bits())});
}

}  // namespace halfbyte::cpu
