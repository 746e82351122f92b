#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "support/devices.h"
#include "support/reference.h"

namespace halfbyte::test {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

struct RouteShape {
  Index tokens;
  int experts;
  Index top_k;
  bool has_shared;
};

constexpr RouteShape kRouteShapes[] = {{1, 2, 1, false},   {5, 4, 4, true},      {33, 8, 2, false},
                                       {70, 60, 4, true},  {600, 128, 8, false}, {3, 256, 8, false},
                                       {2100, 8, 2, false}};

Route make_route(Device& device, const RouteShape& shape, const Values& logits, bool renormalize) {
  return {.logits = device.activation(DType::kF32, logits),
          .experts = shape.experts,
          .renormalize = renormalize,
          .chosen = device.table(DType::kI32, shape.tokens, shape.top_k),
          .weights = device.table(DType::kF32, shape.tokens, shape.top_k),
          .shared_weight = shape.has_shared ? device.table(DType::kF32, shape.tokens, 1) : Tensor{},
          .dispatch = {device.table(DType::kI32, shape.experts + 1, 1),
                       device.table(DType::kI32, shape.tokens * shape.top_k, 1),
                       device.table(DType::kI32, shape.tokens, shape.top_k)}};
}

/// On a coarse grid, so that ties are common.
Values random_logits(const RouteShape& shape) {
  Values logits = normal(shape.tokens, shape.experts + (shape.has_shared ? 1 : 0), 1, 2);
  for (double& logit : logits.data) logit = std::round(logit * 4) / 4;
  return logits;
}

Values top_experts(const Values& logits, const RouteShape& shape) {
  Values chosen(shape.tokens, shape.top_k);
  for (Index token = 0; token < shape.tokens; ++token) {
    Indices order(shape.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](Index expert) { return logits(token, expert); });
    for (Index slot = 0; slot < shape.top_k; ++slot) chosen(token, slot) = order[slot];
  }
  return chosen;
}

Values pick(const Values& values, const Values& chosen) {
  Values picked(chosen.rows, chosen.cols);
  for (Index token = 0; token < chosen.rows; ++token) {
    for (Index slot = 0; slot < chosen.cols; ++slot)
      picked(token, slot) = values(token, static_cast<Index>(chosen(token, slot)));
  }
  return picked;
}

Values weights_of(const Values& logits, const Values& chosen, const Route& op) {
  return op.renormalize ? softmax(pick(logits, chosen))
                        : pick(softmax(logits.columns(0, op.experts)), chosen);
}

void expect_dispatch(Device& device, const std::string& name, const Route& op, const Values& chosen) {
  Indices offsets{0};
  Indices tokens;
  Values positions(chosen.rows, chosen.cols);
  for (int expert = 0; expert < op.experts; ++expert) {
    for (Index i = 0; i < std::ssize(chosen.data); ++i) {
      if (chosen.data[i] != expert) continue;
      positions.data[i] = static_cast<double>(tokens.size());
      tokens.push_back(static_cast<std::int32_t>(i / chosen.cols));
    }
    offsets.push_back(static_cast<std::int32_t>(tokens.size()));
  }
  expect_same_bits(name + " offsets", device.read(op.dispatch.offsets), column_of(offsets));
  expect_same_bits(name + " tokens", device.read(op.dispatch.tokens), column_of(tokens));
  expect_same_bits(name + " positions", device.read(op.dispatch.positions), positions);
}

using ExpertsTest = DeviceTest;

TEST_P(ExpertsTest, Route) {
  for (const RouteShape& shape : kRouteShapes) {
    for (const auto& [renormalize, replays] :
         {std::pair{false, false}, {true, false}, {false, true}, {true, true}}) {
      const std::string name =
          concat("experts ", shape.experts, renormalize ? " renormalized" : "", replays ? " forced" : "");
      const Values logits = random_logits(shape);
      Route op = make_route(device(), shape, logits, renormalize);
      Values chosen = top_experts(logits, shape);
      if (replays) {
        Values forced(shape.tokens, shape.top_k, -1);
        for (Index token = 0; token < shape.tokens; token += 2) {
          const Values row = column_of(permutation(shape.experts, token)).slice(0, shape.top_k).transposed();
          forced.paste(token, 0, row);
          chosen.paste(token, 0, row);
        }
        op.forced = device().table(DType::kI32, forced);
      }
      device().run(op);
      expect_same_bits(name + " chosen", device().read(op.chosen), chosen);
      expect_close(name + " weights", device().read(op.weights), weights_of(logits, chosen, op),
                   {.relative = 1e-5});
      expect_dispatch(device(), name, op, chosen);
      if (!shape.has_shared) continue;
      Values shared = logits.columns(shape.experts, 1);
      for (double& value : shared.data) value = sigmoid(value);
      expect_close(name + " shared weight", device().read(op.shared_weight), shared, {.relative = 1e-5});
    }
  }
}

TEST_P(ExpertsTest, RoutesAreValidWhateverTheLogits) {
  const RouteShape shape{6, 40, 4, false};
  Values logits = random_logits(shape);
  logits.paste(0, 0, Values(1, 40, NAN));
  logits.paste(1, 0, Values(1, 40, -INFINITY));
  logits.paste(2, 0, Values(1, 38, NAN));
  logits.paste(3, 2, Values(1, 38, NAN));
  logits(4, 7) = INFINITY;
  const Route op = make_route(device(), shape, logits, true);
  device().run(op);
  const Values chosen = device().read(op.chosen);
  for (Index token = 0; token < shape.tokens; ++token) {
    const Values row = chosen.slice(token, 1);
    const std::set<double> experts(row.data.begin(), row.data.end());
    ASSERT_TRUE(std::ssize(experts) == shape.top_k && *experts.begin() >= 0 &&
                *experts.rbegin() < shape.experts)
        << "token " << token << " chose " << testing::PrintToString(row.data);
  }
  expect_dispatch(device(), "dispatch", op, chosen);
}

TEST_P(ExpertsTest, RouteBackward) {
  constexpr double kStep = 1e-6;
  for (RouteShape shape : kRouteShapes) {
    shape.tokens = std::min<Index>(shape.tokens, 70);
    for (const bool renormalize : {false, true}) {
      const Values logits = random_logits(shape);
      const Values chosen = top_experts(logits, shape);
      const Values d_weights = normal(shape.tokens, shape.top_k, 2);
      const Values d_shared = normal(shape.tokens, 1, 3);
      const Route route = make_route(device(), shape, logits, renormalize);
      device().run(route);

      // Central differences, with the choices held fixed.
      Values expected(logits.rows, logits.cols);
      for (Index col = 0; col < logits.cols; ++col) {
        for (const double step : {kStep, -kStep}) {
          Values moved = logits;
          moved.paste(0, col, logits.columns(col, 1) + Values(logits.rows, 1, step));
          const Values weights = weights_of(moved, chosen, route);
          for (Index token = 0; token < shape.tokens; ++token) {
            double loss = shape.has_shared ? d_shared(token, 0) * sigmoid(moved(token, shape.experts)) : 0;
            for (Index slot = 0; slot < shape.top_k; ++slot)
              loss += d_weights(token, slot) * weights(token, slot);
            expected(token, col) += loss / (2 * step);
          }
        }
      }
      for (const DType type : device().activation_types()) {
        const RouteBackward op{route, device().table(DType::kF32, d_weights),
                               shape.has_shared ? device().table(DType::kF32, d_shared) : Tensor{},
                               device().activation(type, logits.rows, logits.cols)};
        device().run(op);
        expect_close(concat(name_of(type), renormalize ? " renormalized" : ""), device().read(op.d_logits),
                     expected, stored_as(type, 0, 2e-6));
      }
    }
  }
}

TEST_P(ExpertsTest, SwiGluAndItsBackward) {
  for (const DType type : device().activation_types()) {
    for (const auto& [rows, width] : {std::pair{1, 8}, {3, 72}, {600, 64}, {33, 768}, {2, 12296}}) {
      Values gate_up = normal(rows, Index{2} * width, 1, 3);
      gate_up.paste(0, 0, row_of({0, 100, -100, 1e30, -1e30}).rounded(DType::kBf16));
      const Values d_y = normal(rows, width, 2);
      Values y(rows, width);
      Values d_gate_up(rows, gate_up.cols);
      for (Index row = 0; row < rows; ++row) {
        for (Index col = 0; col < width; ++col) {
          const double gate = gate_up(row, col);
          const double up = gate_up(row, width + col);
          y(row, col) = gate * sigmoid(gate) * up;
          d_gate_up(row, col) = d_y(row, col) * up * sigmoid(gate) * (1 + gate * sigmoid(-gate));
          d_gate_up(row, width + col) = d_y(row, col) * gate * sigmoid(gate);
        }
      }
      const SwiGlu op{device().activation(type, gate_up), device().activation(type, rows, width)};
      const SwiGluBackward backward{device().activation(type, d_y), op.gate_up,
                                    device().activation(type, rows, gate_up.cols)};
      device().run(op);
      device().run(backward);
      expect_close(concat(name_of(type), " y"), device().read(op.y), y, stored_as(type, 0, 1e-6));
      expect_close(concat(name_of(type), " d_gate_up"), device().read(backward.d_gate_up), d_gate_up,
                   stored_as(type, 0, 2e-5));
    }
  }
}

TEST_P(ExpertsTest, SwiGluQuantizesItsRoundedResult) {
  for (const Quantizer& quantizer :
       {Quantizer{}, {.four_over_six = {.enabled = false}}, {.format = Format::kMxfp8}}) {
    for (const auto& [rows, width] : {std::pair{1, 32}, {300, 64}, {9, 768}, {2, 1536}, {3, 8224}}) {
      SwiGlu op{device().activation(DType::kBf16, uneven(rows, Index{2} * width, 1)),
                device().activation(DType::kBf16, rows, width),
                device().quantized_rows(quantizer, rows, width)};
      device().run(op);
      const Values expected = quantized(device().read(op.y), quantizer);
      expect_close(name_of(quantizer.format), device().read(op.quantized), expected, {.relative = 1e-6});
      if (width > 768) continue;
      op = {.gate_up = op.gate_up, .quantized = device().quantized_rows(quantizer, rows, width)};
      device().run(op);
      expect_close(concat(name_of(quantizer.format), " with no y"), device().read(op.quantized), expected,
                   {.relative = 1e-6});
    }
  }
}

HB_ON_EVERY_DEVICE(ExpertsTest);

}  // namespace
}  // namespace halfbyte::test
