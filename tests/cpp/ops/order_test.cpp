// The order of a product's sums. Under the scales of ordinary data NVFP4's sums are exact, and no order
// shows, so these operands' blocks differ in size by ten binades, and the results are FP32.

#include <cmath>

#include "core/random.h"
#include "support/linear_case.h"

namespace halfbyte::test {
namespace {

constexpr Index kOrderRows = 300;
constexpr Index kOrderInputs = 608;
constexpr Index kOrderOutputs = 72;

Values over_ten_binades(Index rows, std::uint64_t seed) {
  Values values = normal(rows, kOrderInputs, seed);
  for (Index index = 0; index < std::ssize(values.data); ++index)
    values.data[index] *= std::exp2(-10 * RandomKey(~seed).child(index / 16).uniform());
  return values.rounded(DType::kBf16);
}

class OrderTest : public DeviceTest {
 protected:
  static Linear product_on(Device& device, const LinearMode& mode, const Values& x, const Values& weights) {
    Linear op{.weight = device.packed(mode.format, weights.rows / kOrderOutputs, weights)};
    set_input(device, op, mode, x);
    return op;
  }

  const Values x = over_ten_binades(kOrderRows, 1);
  const Values weights = over_ten_binades(kOrderOutputs, 2);
};

/// The control: the other tests' operands would show another order.
TEST_P(OrderTest, ReversingTheBlocksShows) {
  for (const LinearMode& mode : linear_modes(device())) {
    const Values some = x.slice(0, 16);
    const Values forwards = run_linear(device(), product_on(device(), mode, some, weights), some.rows);
    const Values backwards =
        run_linear(device(), product_on(device(), mode, some.reversed(32), weights.reversed(32)), some.rows);
    expect_close(mode.name, backwards, forwards, stored_as(DType::kF32, 1e-4));
    Index changed = 0;
    for (std::size_t i = 0; i < forwards.data.size(); ++i)
      changed += forwards.data[i] != backwards.data[i] ? 1 : 0;
    EXPECT_GT(changed, std::ssize(forwards.data) / 10) << mode.name;
  }
}

TEST_P(OrderTest, TheBatchChangesNoBit) {
  for (const LinearMode& mode : linear_modes(device())) {
    Linear op = product_on(device(), mode, x, weights);
    const Values whole = run_linear(device(), op, kOrderRows);
    for (const Index rows : {1, 3, 16, 17, 33, 64, 65, 129}) {
      const Indices source = random_indices(rows, kOrderRows, rows);
      op.source = device().indices(source);
      expect_same_bits(concat(mode.name, " rows ", rows), run_linear(device(), op, rows),
                       whole.gather(source));
    }
  }
}

TEST_P(OrderTest, OtherExpertsRowsChangeNoBit) {
  const Values experts = over_ten_binades(3 * kOrderOutputs, 3);
  for (const LinearMode& mode : linear_modes(device())) {
    Linear op = product_on(device(), mode, x, experts);
    const auto last_experts_rows = [&](std::int32_t before, std::int32_t own) {
      Indices source(before, 7);
      for (std::int32_t row = 0; row < own; ++row) source.push_back(row);
      op.source = device().indices(source);
      op.offsets = device().indices({0, before, before, before + own});
      return run_linear(device(), op, before + own).slice(before, own);
    };
    const Values whole = last_experts_rows(90, 150);
    for (const auto& [before, own] : {std::pair{0, 1}, {5, 20}, {70, 33}, {200, 9}}) {
      expect_same_bits(concat(mode.name, " rows ", own, " after ", before), last_experts_rows(before, own),
                       whole.slice(0, own));
    }
  }
}

TEST_P(OrderTest, KernelFamiliesAgree) {
  Device portable(open_device(device().is_gpu() ? "cuda_portable" : "portable"));
  for (const LinearMode& mode : linear_modes(device())) {
    const bool takes_fp4_cores = mode.format == Format::kNvfp4 && mode.quantizes_input;
    if (takes_fp4_cores && backend().kernels().starts_with("fp4")) continue;
    expect_same_bits(mode.name, run_linear(device(), product_on(device(), mode, x, weights), 40),
                     run_linear(portable, product_on(portable, mode, x, weights), 40));
  }
}

HB_ON_EVERY_DEVICE(OrderTest);

}  // namespace
}  // namespace halfbyte::test
