#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "core/check.h"
#include "support/devices.h"
#include "trainer/state.h"

namespace halfbyte::test {
namespace {

/// Each lean option alone, and all of them together.
constexpr Leanness kOptions[] = {{.gradients = true},      {.first_moment = true},
                                 {.masters = true},        {.second_moment = true},
                                 {true, true, true, true}, {true, true, true, true, true}};

std::string describe_leanness(const Leanness& lean) {
  return concat("gradients ", lean.gradients, ", first ", lean.first_moment, ", masters ", lean.masters,
                ", second ", lean.second_moment, ", int8 ", lean.int8_gradients);
}

/// One parameter's state, with its masters and moments in host memory.
class LeanParameter {
 public:
  LeanParameter(Backend& backend, const Parameter& parameter, Leanness lean, const std::vector<float>& start)
      : backend_(backend) {
    const auto layout = [&](Arena& device, Arena& host) {
      state_.emplace(device, host, parameter, OptimizerKind::kAdamW, lean);
      gradients_ = Gradients(device, {&parameter, 1}, {.leanness = lean});
      gradients_.int8_sums[0].factors = state_->factors;
      wide_ = device.take("wide", DType::kF32, parameter.experts * parameter.rows, parameter.cols);
      increment_ = device.take("increment", DType::kBf16, wide_.rows, wide_.cols);
      identities_ = device.take_rows("identities", DType::kBf16, wide_.rows, parameter.rows);
      offsets_ = device.take("offsets", DType::kI32, parameter.experts + 1, 1);
    };
    Arena::build_pair(backend, device_, host_, layout, "a test", "");
    backend.zero(device_.data(), device_.bytes());
    upload<float>(backend, wide_.data, start);
    backend.run(Convert{{wide_}, state().master});
    const std::uint16_t one = float_to_bf16(1);
    for (Index row = 0; row < wide_.rows; ++row)
      backend.upload(identities_.row<std::uint16_t>(row) + row % parameter.rows, &one, sizeof one);
    std::vector<std::int32_t> offsets;
    for (Index row = 0; row <= wide_.rows; row += parameter.rows)
      offsets.push_back(static_cast<std::int32_t>(row));
    upload<std::int32_t>(backend, offsets_.data, offsets);
  }

  void set_gradient(std::span<const float> gradient) { upload(backend_, wide_.data, gradient); }

  /// Each expert's d_y is an identity matrix, so its input is its increment.
  void add_to_int8(std::uint32_t seed) {
    backend_.zero(gradient().data, gradient().bytes());
    backend_.run(Convert{{wide_}, {increment_}});
    backend_.run(LinearBackward{.d_y = identities_,
                                .x = increment_,
                                .offsets = offsets_,
                                .weight = {Format::kBf16, offsets_.rows - 1, identities_.cols, wide_.cols},
                                .d_weight = gradient(),
                                .rounding = RandomKey(seed),
                                .int8_sum = int8_sum()});
  }

  void step(int number) {
    const UpdateRule rule{.learning_rate = 1e-6F,
                          .beta1 = 0.9F,
                          .beta2 = 0.98F,
                          .epsilon = 1e-8F,
                          .first_correction = static_cast<float>(1 / (1 - std::pow(0.9, number))),
                          .second_correction = static_cast<float>(1 / (1 - std::pow(0.98, number)))};
    const ParameterState& own = state();
    if (const Int8Gradient& sum = int8_sum(); !sum) {
      backend_.run(Convert{{wide_}, {gradient()}});
    } else {
      add_to_int8(static_cast<std::uint32_t>(number));
      backend_.run(WidenInt8{sum, gradient()});
      backend_.zero(sum.codes.data, sum.codes.bytes());
    }
    if (own.factors.rows) backend_.run(UpdateFactors{rule, gradient(), own.factors});
    backend_.run(LeanUpdate{rule, RandomKey(number), own.master, gradient(), own.first_moment,
                            own.first_scales, own.second_moment, own.factors});
  }

  std::vector<float> read(const Floats& from) {
    std::vector<float> values(wide_.size());
    backend_.run(Convert{from, {wide_}});
    download<float>(backend_, values, wide_.data);
    return values;
  }

  const Tensor& gradient() const { return gradients_.tensors[0]; }
  const Int8Gradient& int8_sum() const { return gradients_.int8_sums[0]; }
  const ParameterState& state() const { return *state_; }  // NOLINT(*-unchecked-optional-access)

 private:
  Backend& backend_;
  Arena device_;
  Arena host_;
  std::optional<ParameterState> state_;
  Gradients gradients_;
  Tensor wide_;
  Tensor increment_;
  Tensor identities_;
  Tensor offsets_;
};

Parameter experts_of(Index experts, Index rows, Index cols) {
  return {"w", Role::kExpert, 0, experts, rows, cols, {}};
}

/// Every CPU family runs the same code here, so the first stands for them all.
class LeanTest : public DeviceTest {
 protected:
  void SetUp() override {
    if (GetParam() != device_names().front() && GetParam() != "cuda")
      GTEST_SKIP() << "the same code as another's";
    DeviceTest::SetUp();
  }
};

TEST_P(LeanTest, SmallUpdatesDoNotRoundAway) {
  const Parameter parameter = device().is_gpu() ? experts_of(5, 250, 160) : experts_of(2, 32, 64);
  const std::vector<float> ones(parameter.size(), 1);
  for (const Leanness lean : kOptions) {
    LeanParameter trained(backend(), parameter, lean, ones);
    trained.set_gradient(ones);
    for (int step = 1; step <= 1000; ++step) trained.step(step);
    const std::vector<float> masters = trained.read(trained.state().master);
    EXPECT_NEAR(std::accumulate(masters.begin(), masters.end(), 0.0) / parameter.size(), 0.999, 2e-5)
        << describe_leanness(lean);
  }
}

/// A weak signal under noise whose size varies by row, by column and by element, as real gradients' does.
TEST_P(LeanTest, FollowsAdamWOverAThousandNoisySteps) {
  constexpr int kSteps = 1000;
  const Parameter parameter = experts_of(2, 24, 64);
  const auto size = static_cast<std::size_t>(parameter.size());
  const auto draw = [](int stream, std::size_t index) { return RandomKey(stream).child(index).normal(); };
  std::vector<float> start(size);
  std::vector<float> gradients(kSteps * size);
  for (std::size_t i = 0; i < size; ++i) {
    start[i] = 0.02F * draw(0, i);
    const float scale = 1e-4F * std::exp(draw(1, i / 64) + draw(2, i % 64) + 0.2F * draw(3, i));
    for (std::size_t step = 0; step < kSteps; ++step)
      gradients[step * size + i] = scale * (0.05F * draw(4, i) + draw(5, step * size + i));
  }
  std::vector<double> expected(size);
  for (std::size_t i = 0; i < size; ++i) {
    double first = 0;
    double second = 0;
    double first_decay = 1;
    double second_decay = 1;
    for (std::size_t step = 0; step < kSteps; ++step) {
      const double gradient = gradients[step * size + i];
      first = std::lerp(gradient, first, 0.9);
      second = std::lerp(gradient * gradient, second, 0.98);
      expected[i] -= 1e-6 * first / (1 - (first_decay *= 0.9)) /
                     (std::sqrt(second / (1 - (second_decay *= 0.98))) + 1e-8);
    }
  }
  for (const Leanness lean : kOptions) {
    LeanParameter trained(backend(), parameter, lean, start);
    for (int step = 0; step < kSteps; ++step) {
      trained.set_gradient(std::span(gradients).subspan(step * size, size));
      trained.step(step + 1);
    }
    const std::vector<float> left = trained.read({trained.gradient()});
    const std::vector<float> masters = trained.read(trained.state().master);
    double along = 0;
    double own = 0;
    for (std::size_t i = 0; i < size; ++i) {
      ASSERT_EQ(left[i], lean.gradients ? round_to_bf16(masters[i]) : masters[i]) << describe_leanness(lean);
      along += (masters[i] - start[i]) * expected[i];
      own += std::pow(masters[i] - start[i], 2);
    }
    const double reference = std::inner_product(expected.begin(), expected.end(), expected.begin(), 0.0);
    RecordProperty("cosine with " + describe_leanness(lean), concat(along / std::sqrt(own * reference)));
    EXPECT_GT(along / std::sqrt(own * reference), 0.95) << describe_leanness(lean);
    EXPECT_NEAR(along / reference, 1, 0.05) << describe_leanness(lean);
  }
}

/// The columns' sizes span three orders of magnitude. The cosine is taken after dividing by them, as AdamW
/// does.
TEST_P(LeanTest, AHundredInt8AdditionsKeepSmallColumns) {
  const Parameter parameter = experts_of(2, 24, 64);
  const auto size = static_cast<std::size_t>(parameter.size());
  const auto scale_of = [](std::size_t index) { return std::pow(10.0F, -static_cast<float>(index % 4)); };
  const auto cosine_after = [&](int updates) {
    LeanParameter trained(backend(), parameter, kOptions[5], std::vector<float>(size));
    std::vector<float> increment(size);
    const auto draw = [&](int number) {
      for (std::size_t i = 0; i < size; ++i)
        increment[i] = round_to_bf16(scale_of(i) * RandomKey(number).child(i).normal());
      trained.set_gradient(increment);
    };
    for (int number = 1; number <= updates; ++number) {
      draw(-number);
      trained.step(number);
    }
    std::vector<double> exact(size);
    for (std::uint32_t number = 0; number < 100; ++number) {
      draw(static_cast<int>(number));
      trained.add_to_int8(number);
      for (std::size_t i = 0; i < size; ++i) exact[i] += increment[i] / scale_of(i);
    }
    EXPECT_EQ(trained.read({trained.gradient()}), std::vector<float>(size));
    backend().run(WidenInt8{trained.int8_sum(), trained.gradient()});
    std::vector<float> sum = trained.read({trained.gradient()});
    for (std::size_t i = 0; i < size; ++i) sum[i] /= scale_of(i);
    const auto dot = [](const auto& a, const auto& b) {
      return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
    };
    return dot(sum, exact) / std::sqrt(dot(sum, sum) * dot(exact, exact));
  };
  RecordProperty("cosine", concat(cosine_after(1), " with factors, ", cosine_after(0), " without"));
  EXPECT_GT(cosine_after(1), 0.98);
  EXPECT_LT(cosine_after(0), 0.9);
}

/// The shape leaves a GPU's last tiles partly empty, in both directions.
TEST_P(LeanTest, Int8AdditionsAreUnbiasedInEveryElementAndKeepANan) {
  constexpr int kAdditions = 64;
  const Parameter parameter = experts_of(2, 136, 288);
  std::vector<float> increment(parameter.size());
  LeanParameter trained(backend(), parameter, kOptions[5], increment);
  for (std::size_t i = 0; i < increment.size(); ++i)
    increment[i] = round_to_bf16(RandomKey(1).child(i).normal() * static_cast<float>(1 + i % 3));
  trained.set_gradient(increment);
  trained.step(1);
  const auto total = [&] {
    backend().run(WidenInt8{trained.int8_sum(), trained.gradient()});
    return trained.read({trained.gradient()});
  };
  for (std::uint32_t number = 0; number < kAdditions; ++number) trained.add_to_int8(number);
  const std::vector<float> sum = total();
  double bias = 0;
  for (std::size_t i = 0; i < sum.size(); ++i) {
    ASSERT_NEAR(sum[i] / kAdditions, increment[i], 0.6) << i;
    bias += (sum[i] / kAdditions - increment[i]) / static_cast<double>(sum.size());
  }
  EXPECT_NEAR(bias, 0, 0.002);

  increment.back() = NAN;
  trained.set_gradient(increment);
  trained.add_to_int8(kAdditions);
  EXPECT_TRUE(std::isnan(total().back()));
}

class NarrowGradientTest : public DeviceTest {};

TEST_P(NarrowGradientTest, MatchesTheWideOne) {
  const Indices offsets = {0, 70, 70, 71, 200};
  for (const auto& [outputs, inputs] : {std::pair<Index, Index>{24, 32}, {136, 288}}) {
    const Values start = normal(4 * outputs, inputs, 3);
    LinearBackward op{.d_y = device().activation(DType::kBf16, normal(200, outputs, 1)),
                      .x = device().activation(DType::kBf16, normal(200, inputs, 2)),
                      .offsets = device().indices(offsets),
                      .weight = device().packed(Format::kBf16, 4, start),
                      .d_x = device().activation(DType::kBf16, 200, inputs),
                      .d_weight = device().table(DType::kBf16, start)};
    const Tensor narrow = op.d_weight;
    const Values rounded_start = device().read(narrow);
    device().run(op);
    const Values d_x = device().read(op.d_x);
    op.d_weight = device().table(DType::kF32, rounded_start);
    device().run(op);
    expect_close("d_weight", device().read(narrow), device().read(op.d_weight),
                 {.relative = 0x1p-6, .absolute = 0.02});
    expect_same_bits("d_x", d_x, device().read(op.d_x));

    const Tensor total = device().table(DType::kF64, Values(1, 1));
    device().run(SumSquares{narrow, total});
    const double expected = std::pow(device().read(narrow).rms(), 2) * static_cast<double>(narrow.size());
    EXPECT_NEAR(device().read(total)(0, 0), expected, 1e-9 * expected);
  }
}

TEST_P(NarrowGradientTest, SmallIncrementsAddUp) {
  constexpr double kIncrement = 0x1p-10;  // An eighth of BF16's last place at 1.
  LinearBackward op{.d_y = device().activation(DType::kBf16, Values(1, 64, kIncrement)),
                    .x = device().activation(DType::kBf16, Values(1, 64, 1)),
                    .weight = device().packed(Format::kBf16, 1, Values(64, 64)),
                    .d_x = device().activation(DType::kBf16, 1, 64),
                    .d_weight = device().table(DType::kBf16, Values(64, 64, 1))};
  for (int round = 0; round < 256; ++round) {
    op.rounding = RandomKey(round);
    device().run(op);
  }
  const Values sums = device().read(op.d_weight);
  EXPECT_NEAR(std::reduce(sums.data.begin(), sums.data.end()) / 4096, 1 + 256 * kIncrement, 0.003);
  EXPECT_GT(std::ranges::min(sums.data), 1.05);
}

HB_ON_EVERY_DEVICE(LeanTest);
HB_ON_EVERY_DEVICE(NarrowGradientTest);

}  // namespace
}  // namespace halfbyte::test
