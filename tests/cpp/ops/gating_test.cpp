// The small ops of Qwen3.5, Gemma 3 and gpt-oss.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "support/devices.h"
#include "support/reference.h"

namespace halfbyte::test {
namespace {

double sigmoid_at(double x) { return 1 / (1 + std::exp(-x)); }

/// The derivative of `f` at x. No input here lies so close to a kink.
double slope_at(const auto& f, double x) { return (f(x + 1e-6) - f(x - 1e-6)) / 2e-6; }

Values zipped(Values a, const Values& b, const auto& f) {
  std::ranges::transform(a.data, b.data, a.data.begin(), f);
  return a;
}

using GatingTest = DeviceTest;

TEST_P(GatingTest, GeluAndClampedSwiGlu) {
  constexpr Index kRows = 5;
  constexpr Index kWidth = 88;
  const DType type = device().activation_types().back();
  for (const Gating gating : {Gating{Gating::Kind::kGelu}, Gating{Gating::Kind::kClamped, 1.702F, 1.3F}}) {
    const bool is_gelu = gating.kind == Gating::Kind::kGelu;
    const auto combine = [&](double gate, double up) {
      if (is_gelu)
        return up * gate / 2 *
               (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3))));
      const double held = std::min<double>(gate, gating.limit);
      return held * sigmoid_at(gating.alpha * held) *
             (std::clamp<double>(up, -gating.limit, gating.limit) + 1);
    };
    const Values x = normal(kRows, 2 * kWidth, 1, 2);
    const Values d_y = normal(kRows, kWidth, 2);
    Values y(kRows, kWidth);
    Values d_x(kRows, 2 * kWidth);
    for (Index row = 0; row < kRows; ++row) {
      for (Index col = 0; col < kWidth; ++col) {
        const Index gate = is_gelu ? col : 2 * col;
        const Index up = gate + (is_gelu ? kWidth : 1);
        y(row, col) = combine(x(row, gate), x(row, up));
        d_x(row, gate) =
            d_y(row, col) * slope_at([&](double at) { return combine(at, x(row, up)); }, x(row, gate));
        d_x(row, up) =
            d_y(row, col) * slope_at([&](double at) { return combine(x(row, gate), at); }, x(row, up));
      }
    }
    const SwiGlu forward{device().activation(type, x), device().activation(type, kRows, kWidth), {}, gating};
    const SwiGluBackward op{device().activation(type, d_y), forward.gate_up,
                            device().activation(type, kRows, 2 * kWidth), gating};
    device().run(forward);
    device().run(op);
    expect_close(concat("y, GELU ", is_gelu), device().read(forward.y), y, stored_as(type, 1e-4));
    expect_close(concat("d_x, GELU ", is_gelu), device().read(op.d_gate_up), d_x, stored_as(type, 1e-4));
  }
}

TEST_P(GatingTest, ExpertsBiases) {
  constexpr Index kWidth = 136;
  const Indices offsets{0, 0, 3, 3, 4, 9, 9};
  const Index experts = std::ssize(offsets) - 1;
  const Values x = normal(9, kWidth, 1);
  const Values bias = normal(1, experts * kWidth, 2);
  const AddExpertBias forward{device().indices(offsets), device().table(DType::kF32, bias),
                              device().activation(DType::kBf16, x)};
  const ExpertBiasBackward op{forward.offsets, device().activation(DType::kBf16, x),
                              device().table(DType::kF32, bias)};
  device().run(forward);
  device().run(op);
  Values y = x;
  Values d_bias = bias;
  for (Index expert = 0; expert < experts; ++expert) {
    for (Index row = offsets[expert]; row < offsets[expert + 1]; ++row) {
      y.paste(row, 0, x.slice(row, 1) + bias.columns(expert * kWidth, kWidth));
      d_bias.paste(0, expert * kWidth, d_bias.columns(expert * kWidth, kWidth) + x.slice(row, 1));
    }
  }
  expect_close("y", device().read(forward.y), y, stored_as(DType::kBf16));
  expect_close("d_bias", device().read(op.d_bias), d_bias, stored_as(DType::kF32));
}

TEST_P(GatingTest, GatedHeads) {
  constexpr Index kRows = 70;
  constexpr Index kHeads = 3;
  const DType type = device().activation_types().back();
  for (const auto& [dim, has_norm] : {std::pair{256, false}, {24, false}, {128, true}, {40, true}}) {
    const int stride = has_norm ? dim : 2 * dim;
    const Values x = uneven(kRows, kHeads * dim, 1);
    const Values gates = normal(kRows, kHeads * stride, 2, 2);
    const Values d_y = normal(kRows, x.cols, 3);
    const Values weight = normal(1, dim, 4);
    const GateHeads forward{device().activation(type, x),
                            device().activation(type, gates),
                            dim,
                            stride,
                            has_norm ? device().table(DType::kF32, weight) : Tensor{},
                            1e-3F,
                            device().activation(type, kRows, x.cols)};
    const GateHeadsBackward op{forward, device().activation(type, d_y), device().activation(type, gates),
                               has_norm ? device().table(DType::kF32, weight) : Tensor{}};
    device().run(forward);
    device().run(op);

    const auto open = [&](double gate) { return sigmoid_at(gate) * (forward.norm ? gate : 1); };
    const auto gated = [&](double value, double gate) { return value * open(gate); };
    Values y = x, d_x = x, d_gates = gates, d_weight = weight;
    for (Index head = 0; head < kHeads; ++head) {
      const Values own = x.columns(head * dim, dim);
      const Values own_gates = gates.columns(head * stride, dim);
      const Values normed = has_norm ? rms_norm(own, weight, 1e-3) : own;
      const Values d_normed = zipped(d_y.columns(head * dim, dim), own_gates, gated);
      const NormGradients d = rms_norm_backward(own, weight, 1e-3, d_normed);
      y.paste(0, head * dim, zipped(normed, own_gates, gated));
      d_x.paste(0, head * dim, has_norm ? d.d_x : d_normed);
      d_gates.paste(0, head * stride,
                    zipped(zipped(normed, d_y.columns(head * dim, dim), std::multiplies()), own_gates,
                           [&](double value, double gate) { return value * slope_at(open, gate); }));
      d_weight = d_weight + d.d_weight;
    }
    expect_close(concat("y of ", dim), device().read(forward.y), y, stored_as(type, 1e-4));
    expect_close(concat("d_x of ", dim), device().read(op.d_y), d_x, stored_as(type, 1e-4));
    expect_close(concat("d_gate of ", dim), device().read(op.d_gate), d_gates, stored_as(type, 1e-4));
    if (has_norm)
      expect_close(concat("d_norm of ", dim), device().read(op.d_norm), d_weight,
                   stored_as(DType::kF32, 1e-4));
  }
}

TEST_P(GatingTest, PartlyRotatedHeadsWithGatesAndCentredNorms) {
  constexpr int kRows = 9;
  const DType type = device().activation_types().back();
  for (const auto& [dim, pairs, has_gates] : {std::tuple{256, 32, true}, {256, 128, false}, {32, 3, true}}) {
    const AttentionShape shape{2, 1, dim};
    const Values x = uneven(kRows, shape.qkv_width() + (has_gates ? shape.query_width() : 0), 1);
    const Values factors = normal(kRows, Index{2} * pairs, 2, 0.7);
    const Values weights[] = {normal(1, dim, 3, 0.3), normal(1, dim, 4, 0.3)};
    const Values d_y = normal(kRows, shape.qkv_width(), 5);
    const RotateAndStore forward{backend().stage({Indices(kRows), {{.rows = kRows}}, {}, {}}, shape),
                                 device().activation(type, x),
                                 device().activation(DType::kF32, factors),
                                 device().table(DType::kF32, weights[0]),
                                 device().table(DType::kF32, weights[1]),
                                 1e-3F,
                                 device().activation(type, kRows, shape.query_width()),
                                 device().kv_store(type, kRows, shape),
                                 1,
                                 has_gates};
    const Attention attend{forward.batch, forward.queries, forward.kv,
                           device().activation(DType::kF32, kRows, shape.query_width())};
    const RotateBackward op{forward, device().activation(type, d_y), device().table(DType::kF32, weights[0]),
                            device().table(DType::kF32, weights[1]), device().activation(type, x)};
    device().run(forward);
    device().run(attend);
    device().run(op);

    const auto turned = [&, half = pairs](const Values& head, double direction) {
      Values result = head;
      for (Index row = 0; row < kRows; ++row) {
        for (Index pair = 0; pair < half; ++pair) {
          const double sine = factors(row, half + pair) * direction;
          result(row, pair) = head(row, pair) * factors(row, pair) - head(row, half + pair) * sine;
          result(row, half + pair) = head(row, half + pair) * factors(row, pair) + head(row, pair) * sine;
        }
      }
      return result;
    };
    Values qkv = d_y, d_x = x;
    Values d_weights[] = {weights[0], weights[1]};
    for (Index head = 0; head < 4; ++head) {
      const Index column = (head + (has_gates ? std::min<Index>(head, 2) : 0)) * dim;
      const Values own = x.columns(column, dim);
      const Values gain = weights[head >= 2 ? 1 : 0] + Values(1, dim, 1);
      const NormGradients d = rms_norm_backward(own, gain, 1e-3, turned(d_y.columns(head * dim, dim), -1));
      qkv.paste(0, head * dim, head == 3 ? own : turned(rms_norm(own, gain, 1e-3), 1));
      d_x.paste(0, column, head == 3 ? d_y.columns(head * dim, dim) : d.d_x);
      if (head < 3) d_weights[head / 2] = d_weights[head / 2] + d.d_weight;
    }
    const std::string name = concat(pairs, " pairs of ", dim, ": ");
    expect_close(name + "queries", device().read(forward.queries), qkv.columns(0, shape.query_width()),
                 stored_as(type));
    expect_close(name + "keys and values", device().read(attend.y), attention(qkv, shape),
                 {.of_row = device().is_gpu() ? 6e-2 : 1e-4});
    expect_close(name + "d_qkv", device().read(has_gates ? op.d_gated : op.d_qkv), d_x,
                 stored_as(type, 1e-4));
    expect_close(name + "d_query_norm", device().read(op.d_query_norm), d_weights[0],
                 stored_as(DType::kF32, 1e-4));
    expect_close(name + "d_key_norm", device().read(op.d_key_norm), d_weights[1],
                 stored_as(DType::kF32, 1e-4));
  }
}

TEST_P(GatingTest, ACentredNormIsOneWithItsWeightsRaised) {
  const Values x = uneven(7, 72, 1);
  const Values weight = normal(1, 72, 2, 0.3);
  const auto run = [&](const Values& stored, float offset) {
    const AddNorm forward{.residual = device().activation(DType::kBf16, x),
                          .weight = device().table(DType::kF32, stored),
                          .epsilon = 1e-3F,
                          .y = device().activation(DType::kBf16, x),
                          .weight_offset = offset};
    const NormBackward op{{.direct = device().activation(DType::kBf16, normal(7, 72, 3))},
                          forward.residual,
                          forward.weight,
                          1e-3F,
                          device().activation(DType::kBf16, x),
                          {},
                          offset};
    device().run(forward);
    device().run(op);
    return std::pair(device().read(forward.y), device().read(op.d_sum));
  };
  const auto centred = run(weight, 1);
  const auto plain = run(weight + Values(1, 72, 1), kNoOffset);
  expect_same_bits("y", centred.first, plain.first);
  expect_same_bits("d_sum", centred.second, plain.second);
}

HB_ON_EVERY_DEVICE(GatingTest);

}  // namespace
}  // namespace halfbyte::test
