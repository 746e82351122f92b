#include "support/linear_case.h"

namespace halfbyte::test {
namespace {

constexpr double kLowRankError = 1e-4;

/// Factors of several ranks, which overlap, leave a gap, and start and end within tiles.
struct Factors {
  Factors(Device& device, DType type, const LinearCase& linear, Index width) {
    const Index experts = linear.op.weight.experts;
    const std::array<std::array<Index, 3>, 3> shapes{{{8, 0, 24}, {24, 8, width - 24}, {16, width - 8, 8}}};
    for (const auto& [rank, first, cols] : shapes) {
      weights.push_back(normal(experts * rank, cols, 20 + rank));
      thin.push_back(normal(linear.rows, rank, 50 + rank));
      op.factors[op.count++] = {device.table(type, weights.back()), device.table(type, thin.back()),
                                static_cast<int>(first), static_cast<float>(rank) / 16};
    }
  }

  /// Calls `visit(factor's index, expert's rows, their count, the expert's weights)`.
  void for_each(const LinearCase& linear, const auto& visit) const {
    for (int index = 0; index < op.count; ++index) {
      for (Index expert = 0; expert < linear.op.weight.experts; ++expert) {
        visit(index, linear.offsets[expert], linear.offsets[expert + 1] - linear.offsets[expert],
              weights[index].slice(expert * thin[index].cols, thin[index].cols));
      }
    }
  }

  Values expanded(const LinearCase& linear, Values sums) const {
    for_each(linear, [&](int index, Index first, Index rows, const Values& own) {
      const Index col = op.factors[index].first;
      sums.paste(
          first, col,
          sums.slice(first, rows).columns(col, own.cols) + product(thin[index].slice(first, rows), own));
    });
    return sums;
  }

  std::vector<Values> weights;
  std::vector<Values> thin;
  LowRank op;
};

class LowRankTest : public DeviceTest {
 protected:
  void for_cases(const auto& check) {
    std::vector<LinearShape> shapes{{{1}, 40, 1088}, {{70}, 136, 96}, {{0, 1, 31, 33, 0, 140}, 200, 64, 50}};
    if (device().is_gpu()) {
      shapes.push_back({{600}, 520, 4352});
      shapes.push_back({{0, 11, 0, 1, 0, 0, 3, 0}, 136, 1056, 12});
    }
    for (const LinearMode& mode : linear_modes(device())) {
      for (const LinearShape& shape : shapes) check(mode, shape, LinearCase(device(), mode, shape));
    }
  }
};

TEST_P(LowRankTest, Shrink) {
  for_cases([&](const LinearMode& mode, const LinearShape& shape, const LinearCase& linear) {
    if (is_quantized(mode.format)) return;
    Factors factors(device(), mode.activation_type(), linear, shape.inputs);
    device().run(Shrink{linear.op.x, linear.op.source, linear.op.offsets, factors.op});
    factors.for_each(linear, [&](int index, Index first, Index rows, const Values& own) {
      const LowRank::Factor& factor = factors.op.factors[index];
      const Values x = linear.x.slice(first, rows).columns(factor.first, own.cols);
      factors.thin[index].paste(first, 0, product(x, own.transposed()) * factor.multiplier);
    });
    for (int index = 0; index < factors.op.count; ++index) {
      expect_close(linear.name, device().read(factors.op.factors[index].thin), factors.thin[index],
                   stored_as(mode.activation_type(), kLowRankError));
    }
  });
}

TEST_P(LowRankTest, ExpandsIntoAProduct) {
  for_cases([&](const LinearMode& mode, const LinearShape& shape, LinearCase linear) {
    const Factors factors(device(), mode.activation_type(), linear, shape.outputs);
    const Values without = run_linear(device(), linear.op, linear.rows);
    linear.op.expand = factors.op;
    expect_close(linear.name, run_linear(device(), linear.op, linear.rows), factors.expanded(linear, without),
                 stored_as(DType::kF32, kLowRankError));
  });
}

TEST_P(LowRankTest, ExpandsIntoAnInputGradient) {
  for_cases([&](const LinearMode& mode, const LinearShape& shape, const LinearCase& linear) {
    const DType type = mode.activation_type();
    const Factors factors(device(), type, linear, shape.inputs);
    LinearBackward op = linear.backward(device().activation(type, Values(linear.rows, shape.outputs)),
                                        device().activation(type, linear.rows, shape.inputs));
    op.expand = factors.op;
    device().run(op);
    expect_close(linear.name, device().read(op.d_x),
                 factors.expanded(linear, Values(linear.rows, shape.inputs)), stored_as(type, kLowRankError));
  });
}

HB_ON_EVERY_DEVICE(LowRankTest);

}  // namespace
}  // namespace halfbyte::test
