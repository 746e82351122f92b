#include "support/linear_case.h"
#include "support/reference.h"

namespace halfbyte::test {
namespace {

/// FP32 sums of up to a few thousand terms, on hardware that may truncate them.
constexpr double kSumError = 1e-4;

/// Past the edges of small and large tiles in each direction, but never in all three at once.
std::vector<LinearShape> dense_shapes(const Device& device) {
  std::vector<LinearShape> shapes{{{1}, 8, 32},      {{2}, 9, 64},     {{3}, 72, 96},       {{8}, 64, 128},
                                  {{1}, 264, 2048},  {{17}, 40, 2048}, {{33}, 520, 160},    {{65}, 136, 576},
                                  {{129}, 128, 256}, {{600}, 200, 64}, {{50}, 100, 192, 20}};
  if (device.is_gpu()) shapes.push_back({{300}, 520, 1056});
  return shapes;
}

std::vector<LinearShape> grouped_shapes(const Device& device) {
  Indices sparse(128);
  for (const std::int32_t expert : random_indices(40, 128, 4)) ++sparse[expert];
  std::vector<LinearShape> shapes{{{0, 1, 31, 33, 0, 129, 300, 0}, 72, 96, 150},
                                  {{300, 129, 33, 31, 1, 0}, 136, 64},
                                  {{0, 0, 1}, 16, 32},
                                  {{8, 9, 16, 17, 7, 0, 2, 5}, 128, 288, 9},
                                  {sparse, 24, 64, 5}};
  if (!device.is_gpu()) return shapes;
  shapes.push_back({{64, 0, 257, 128, 3}, 264, 768, 100});
  // Few rows for each expert, but one has more than a narrow tile holds.
  shapes.push_back({{0, 11, 0, 1, 0, 0, 3, 0}, 136, 1056, 12});
  // Uneven experts, with tiles for two or three turns of each processor.
  Indices uneven_counts;
  for (int expert = 0; expert < 32; ++expert) uneven_counts.push_back(expert * expert * 37 % 161);
  shapes.push_back({uneven_counts, 1024, 64, 280});
  return shapes;
}

/// Widths that no block divides. A GPU needs multiples of 8.
std::vector<LinearShape> ragged_shapes(const Device& device) {
  if (device.is_gpu()) return {{{5}, 3, 8}, {{70}, 130, 72}, {{3, 0, 40}, 33, 200, 11}};
  return {{{5}, 3, 1}, {{70}, 130, 75}, {{3, 0, 40}, 33, 201, 11}};
}

/// Calls `visit(first, rows, expert's first output)` for each expert.
template <typename Visit>
void for_experts(const LinearCase& linear, const Visit& visit) {
  for (Index expert = 0; expert < linear.op.weight.experts; ++expert) {
    visit(linear.offsets[expert], linear.offsets[expert + 1] - linear.offsets[expert],
          expert * linear.op.weight.rows);
  }
}

void check_forward(Device& device, const LinearMode& mode, const LinearShape& shape) {
  LinearCase linear(device, mode, shape);
  Values y(linear.rows, shape.outputs);
  for_experts(linear, [&](Index first, Index rows, Index output) {
    y.paste(first, 0,
            product(linear.x.slice(first, rows), linear.weights.slice(output, shape.outputs).transposed()));
  });
  expect_close(linear.name + " to F32", run_linear(device, linear.op, linear.rows), y,
               stored_as(DType::kF32, kSumError));

  if (shape.counts.size() == 1) {
    const Values bias = normal(1, shape.outputs, 5);
    linear.op.bias = device.table(DType::kF32, bias);
    y = y + bias.gather(Indices(linear.rows, 0));
  }
  const DType type = mode.activation_type();
  expect_close(concat(linear.name, " to ", name_of(type), linear.op.bias ? " with bias" : ""),
               run_linear(device, linear.op, linear.rows, type), y, stored_as(type, kSumError));
}

void check_backward(Device& device, const LinearMode& mode, const LinearShape& shape) {
  const LinearCase linear(device, mode, shape);
  const DType type = mode.activation_type();
  const Values x = linear.x.rounded(type);
  const Values weights = linear.weights.rounded(type);
  const Values d_y = normal(linear.rows, shape.outputs, 6);
  const bool is_dense = shape.counts.size() == 1;
  const bool adds = is_dense && linear.rows % 2 == 1;

  Values d_x = normal(linear.rows, shape.inputs, 7, 0.25);
  Values d_weight = normal(weights.rows, weights.cols, 8);
  const Values d_bias = normal(1, shape.outputs, 9);
  LinearBackward op =
      linear.backward(device.activation(type, d_y),
                      adds ? device.activation(type, d_x) : device.activation(type, d_x.rows, d_x.cols));
  op.add_to_x = adds;
  op.d_weight = device.table(DType::kF32, d_weight);
  if (is_dense) op.d_bias = device.table(DType::kF32, d_bias);
  device.run(op);

  for_experts(linear, [&](Index first, Index rows, Index output) {
    const Values own = d_y.slice(first, rows);
    d_x.paste(first, 0,
              d_x.slice(first, rows) * (adds ? 1 : 0) + product(own, weights.slice(output, shape.outputs)));
    d_weight.paste(output, 0,
                   d_weight.slice(output, shape.outputs) + product(own.transposed(), x.slice(first, rows)));
  });
  expect_close(linear.name + (adds ? " added d_x" : " d_x"), device.read(op.d_x), d_x,
               stored_as(type, kSumError));
  expect_close(linear.name + " d_weight", device.read(op.d_weight), d_weight,
               stored_as(DType::kF32, kSumError));
  if (!is_dense) return;
  expect_close(linear.name + " d_bias", device.read(op.d_bias), d_bias + product(Values(1, d_y.rows, 1), d_y),
               stored_as(DType::kF32, kSumError));
}

class LinearTest : public DeviceTest {
 protected:
  using Check = void(Device&, const LinearMode&, const LinearShape&);

  void check_all(Check* check, const std::vector<LinearShape>& shapes) {
    for (const LinearMode& mode : linear_modes(device())) {
      for (const LinearShape& shape : shapes) {
        if (shape.inputs % block_size(mode.format) == 0) check(device(), mode, shape);
      }
    }
  }
};

TEST_P(LinearTest, Dense) { check_all(check_forward, dense_shapes(device())); }
TEST_P(LinearTest, Grouped) { check_all(check_forward, grouped_shapes(device())); }
TEST_P(LinearTest, Ragged) { check_all(check_forward, ragged_shapes(device())); }
TEST_P(LinearTest, DenseBackward) { check_all(check_backward, dense_shapes(device())); }
TEST_P(LinearTest, GroupedBackward) { check_all(check_backward, grouped_shapes(device())); }
TEST_P(LinearTest, RaggedBackward) { check_all(check_backward, ragged_shapes(device())); }

TEST_P(LinearTest, OddNumberOfBlocks) {
  for (Check* check : {check_forward, check_backward})
    check_all(check, {{{7}, 24, 16}, {{20, 3}, 70, 112, 9}});
}

TEST_P(LinearTest, HeadOfALargeVocabulary) {
  for (Check* check : {check_forward, check_backward})
    check(device(), linear_modes(device())[0], {{5}, 50257, 32, 9});
}

/// A GPU splits such a sum, and has three kernels for it.
TEST_P(LinearTest, FewOutputsHaveTheSameBitsInAnyBatch) {
  const LinearMode mode = linear_modes(device())[0];
  for (const auto& [outputs, inputs] : {std::pair{33, 1032}, std::pair{130, 2176}}) {
    const Values weights = normal(outputs, inputs, 1).rounded(DType::kBf16);
    const Values x = normal(2050, inputs, 2).rounded(DType::kBf16);
    const auto multiply = [&](Index first, Index rows) {
      Linear op{.weight = device().packed(mode.format, 1, weights)};
      set_input(device(), op, mode, x.slice(first, rows));
      return run_linear(device(), op, rows);
    };
    const Values all = multiply(0, x.rows);
    expect_close("y", all.slice(0, 9), product(x.slice(0, 9), weights.transposed()),
                 stored_as(DType::kF32, kSumError));
    for (const Index rows : {5, 500})
      expect_same_bits(concat(rows, " rows"), multiply(x.rows - rows, rows), all.slice(x.rows - rows, rows));
  }
}

/// A GPU gives few tokens narrower tiles and strips of the outputs. The sum outlasts every ring.
TEST_P(LinearTest, FewTokensHaveTheSameBitsAsMany) {
  const Values weights = normal(296, 2656, 1).rounded(DType::kBf16);
  const Values x = normal(300, weights.cols, 2).rounded(DType::kBf16);
  for (const LinearMode& mode : linear_modes(device())) {
    const Matrix weight = device().packed(mode.format, 1, weights);
    const auto multiply = [&](Index rows) {
      Linear op{.weight = weight};
      set_input(device(), op, mode, x.slice(0, rows));
      return run_linear(device(), op, rows);
    };
    const Values all = multiply(x.rows);
    for (const Index rows : {1, 8, 9, 16, 17})
      expect_same_bits(concat(name_of(mode.format), ", ", rows, " rows"), multiply(rows), all.slice(0, rows));
  }
}

/// A GPU sums the second in parts.
TEST_P(LinearTest, ManyRowsBackward) {
  for (const std::int32_t rows : {1700, 3300})
    check_backward(device(), linear_modes(device())[0], {{rows}, 24, 48});
}

/// The sum that gives d_x takes several slabs, and ends within one.
TEST_P(LinearTest, ManyOutputsBackward) {
  check_backward(device(), linear_modes(device())[1], {{35}, 1100, 48});
}

TEST_P(LinearTest, SubnormalBlockScales) {
  const LinearMode mode = linear_modes(device())[1];
  // Each operand's largest block meets zeros in the other, so the small blocks alone make the result.
  Values weights = normal(32, 64, 1, 1e-5);
  Values x = normal(9, 64, 2, 1e-5);
  weights.paste(0, 0, Values(32, 16, 1));
  weights.paste(0, 16, Values(32, 16, 0));
  x.paste(0, 0, Values(9, 16, 0));
  x.paste(0, 16, Values(9, 16, 1));
  Linear op{.weight = device().packed(mode.format, 1, weights)};
  set_input(device(), op, mode, x);
  const Values y = product(quantized(x, {}), published(weights, mode.format, 1).transposed());
  ASSERT_GT(y.rms(), 0);
  expect_close("y", run_linear(device(), op, x.rows), y, stored_as(DType::kF32, kSumError));
}

TEST_P(LinearTest, PoisonedScratchChangesNoBit) {
  Device clean(open_device(GetParam(), 0, false));
  const LinearShape shape{{0, 1, 31, 33, 129}, 72, 96, 60};
  for (const LinearMode& mode : linear_modes(device())) {
    const LinearCase with_poison(device(), mode, shape);
    const LinearCase without(clean, mode, shape);
    expect_same_bits(without.name, run_linear(device(), with_poison.op, without.rows),
                     run_linear(clean, without.op, without.rows));
  }
}

HB_ON_EVERY_DEVICE(LinearTest);
INSTANTIATE_TEST_SUITE_P(Twin, LinearTest, testing::Values("amx_emulated"),
                         [](const auto& device) { return device.param; });

}  // namespace
}  // namespace halfbyte::test
