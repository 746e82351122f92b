#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/open.h"
#include "support/devices.h"
#include "support/reference.h"

namespace halfbyte::test {
namespace {

/// Inputs with a few strong directions, as a model's have.
Values correlated(Index rows, Index cols, std::uint64_t seed) {
  return normal(rows, cols, seed) + product(normal(rows, 8, seed + 1), normal(8, cols, 99));
}

struct FitCase {
  /// `grams` is [experts * cols, cols].
  FitCase(Device& on, const Values& given, const Values& grams, double damping)
      : device(on),
        experts(grams.rows / grams.cols),
        weights(given),
        rounding{device.table(DType::kU8, weights.rows, weights.cols),
                 device.table(DType::kU8, weights.rows, weights.cols / 16),
                 device.table(DType::kF32, experts, 1)} {
    device.run(FitRounding{device.table(DType::kBf16, weights), device.table(DType::kF32, grams),
                           device.table(DType::kF32, Values(experts, 1, damping)), rounding});
  }

  Values decode(const Matrix& matrix) const {
    const Tensor decoded = device.table(DType::kF32, weights.rows, weights.cols);
    device.run(Unpack{matrix, decoded});
    return device.read(decoded);
  }

  Values published(const Values& masters) const {
    const Matrix matrix = device.matrix(Format::kNvfp4, experts, weights.rows / experts, weights.cols);
    device.run(PackCalibrated{device.table(DType::kF32, masters), rounding, matrix});
    return decode(matrix);
  }

  Values plain(const Values& masters) const {
    return decode(device.packed(Format::kNvfp4, experts, masters));
  }

  Device& device;
  Index experts;
  Values weights;
  Rounding rounding;
};

double output_error(const Values& rounded, const Values& weights, const Values& inputs) {
  return std::pow(product(rounded + weights * -1, inputs.transposed()).rms(), 2);
}

using CalibrationTest = DeviceTest;

TEST_P(CalibrationTest, AFitErrsFarLessOnOtherInputsOfTheSameKind) {
  for (const auto& [rows, cols] : {std::pair<Index, Index>{5, 16}, {70, 80}, {130, 304}}) {
    const Values seen = correlated(8 * cols, cols, 1);
    const FitCase fit(device(), normal(rows, cols, 3, 0.02), product(seen.transposed(), seen), 0.05);
    const Values unseen = correlated(200, cols, 5);
    const double ratio = output_error(fit.published(fit.weights), fit.weights, unseen) /
                         output_error(fit.plain(fit.weights), fit.weights, unseen);
    EXPECT_LT(ratio, cols == 16 ? 0.8 : 0.3) << rows << " x " << cols;
  }
}

TEST_P(CalibrationTest, AnExpertThatSawLittleOrNothingIsAboutAsGoodAsPlain) {
  constexpr Index kRows = 64;
  constexpr Index kCols = 96;
  const Values one = correlated(1, kCols, 1);
  Values grams(3 * kCols, kCols);
  grams.paste(kCols, 0, product(one.transposed(), one));
  Values weights = normal(3 * kRows, kCols, 2, 0.02);
  weights.paste(2 * kRows, 0, Values(kRows, kCols));
  const FitCase fit(device(), weights, grams, 0.6 * kCols);
  const Values errors = fit.published(weights) + weights * -1;
  const Values plain_errors = fit.plain(weights) + weights * -1;
  EXPECT_LT(errors.slice(0, kRows).rms(), plain_errors.slice(0, kRows).rms());
  // One row makes it favour that row's large inputs.
  EXPECT_LT(errors.slice(kRows, kRows).rms(), 1.1 * plain_errors.slice(kRows, kRows).rms());
  EXPECT_EQ(errors.slice(2 * kRows, kRows).rms(), 0);
}

TEST_P(CalibrationTest, PublishedWeightsFollowTheirMastersFromTheFirstSmallStepOn) {
  const Values seen = correlated(1000, 128, 1);
  const FitCase fit(device(), normal(256, 128, 3, 0.02), product(seen.transposed(), seen), 0.05);
  const Values before = fit.published(fit.weights);
  // The search for scales leaves fewer weights near a boundary, so small steps show less than in full. The
  // last step takes most blocks far beyond their fitted scales.
  for (const auto& [size, least] : {std::pair{5e-4, 0.6}, {2e-3, 0.8}, {2e-2, 0.9}}) {
    const Values step = normal(256, 128, 4, size);
    const Values moved = fit.published(fit.weights + step) + before * -1;
    const double along = std::inner_product(moved.data.begin(), moved.data.end(), step.data.begin(), 0.0);
    const double share = along / (static_cast<double>(step.data.size()) * size * size);
    EXPECT_GT(share, least) << size;
    EXPECT_LT(share, 1.1) << size;
  }
}

TEST_P(CalibrationTest, EveryDevicePublishesTheSameCodesUnderOneRounding) {
  const Values seen = correlated(300, 80, 1);
  Values grams(160, 80);
  grams.paste(0, 0, product(seen.transposed(), seen));
  const FitCase own(device(), uneven(2 * 70, 80, 3, 0.02), grams, 0.05);
  Device portable(open_cpu_backend({.threads = 1, .kernels = "portable"}));
  const FitCase other(portable, own.weights, grams, 0.05);
  for (const auto part : {&Rounding::offsets, &Rounding::scales, &Rounding::amax}) {
    portable.write(other.rounding.*part, device().read(own.rounding.*part));
  }
  const Values masters = own.weights + normal(140, 80, 4, 0.01);
  expect_same_bits("published", own.published(masters), other.published(masters));
}

TEST_P(CalibrationTest, WeighRows) {
  constexpr Index kTokens = 37;
  constexpr Index kSlots = 3;
  const Values residual = uneven(kTokens, 1096, 1);
  const Values weights = normal(kTokens, kSlots, 2);
  const Indices positions = permutation(kTokens * kSlots, 3);
  for (const bool is_sorted : {false, true}) {
    const Values x = normal(is_sorted ? kTokens * kSlots : kTokens, 48, 4);
    const WeighRows op{device().activation(DType::kBf16, x),
                       is_sorted,
                       dense(device().indices(positions).data, DType::kI32, kTokens, kSlots),
                       device().table(DType::kF32, weights),
                       device().activation(DType::kBf16, residual),
                       device().activation(DType::kBf16, kTokens * kSlots, 48)};
    device().run(op);
    Values expected(kTokens * kSlots, 48);
    for (Index at = 0; at < kTokens * kSlots; ++at) {
      const Index token = at / kSlots;
      expected.paste(positions[at], 0,
                     x.slice(is_sorted ? positions[at] : token, 1) *
                         (weights.data[at] / residual.slice(token, 1).rms()));
    }
    expect_close("y", device().read(op.y), expected, stored_as(DType::kBf16));
  }
}

TEST_P(CalibrationTest, KlDivergence) {
  constexpr Index kRows = 5;
  for (const Index vocabulary : {7, 5003}) {
    const Values p = normal(kRows, vocabulary, 1, 3);
    const Values q = (p + normal(kRows, vocabulary, 2, 0.3)).rounded(DType::kF32);
    const auto head = [&](const Values& logits) {
      const Head op{device().activation(DType::kF32, logits),
                    device().array(std::vector<HeadQuery>(kRows, {.target = 0})), vocabulary,
                    device().array(std::vector<HeadResult>(kRows))};
      device().run(op);
      return op;
    };
    const Head of_p = head(p);
    const Head of_q = head(q);
    const KlDivergence op{of_p.logits, of_p.results, of_q.logits, of_q.results,
                          device().table(DType::kF32, kRows, 1)};
    device().run(op);
    const Values ps = softmax(p);
    const Values qs = softmax(q);
    Values expected(kRows, 1);
    for (std::size_t at = 0; at < ps.data.size(); ++at)
      expected.data[at / vocabulary] += ps.data[at] * std::log(ps.data[at] / qs.data[at]);
    expect_close("kl", device().read(op.y), expected, {.absolute = 5e-6});

    const Values d_y = normal(kRows, 1, 3, 1).rounded(DType::kF32);
    Values d_logits(kRows, vocabulary);
    for (std::size_t at = 0; at < ps.data.size(); ++at) {
      const std::size_t row = at / vocabulary;
      d_logits.data[at] =
          d_y.data[row] * ps.data[at] * (std::log(ps.data[at] / qs.data[at]) - expected.data[row]);
    }
    for (const DType type : device().activation_types()) {
      const KlBackward back{op, device().table(DType::kF32, d_y),
                            device().activation(type, kRows, vocabulary)};
      device().run(back);
      expect_close("d_logits", device().read(back.d_p_logits), d_logits,
                   {.relative = stored_as(type).relative + 1e-5, .absolute = 1e-5});
    }
  }
}

HB_ON_EVERY_DEVICE(CalibrationTest);

}  // namespace
}  // namespace halfbyte::test
