#include <algorithm>

#include "support/devices.h"
#include "support/reference.h"

namespace halfbyte::test {
namespace {

constexpr float kResidualEpsilon = 1e-2F;

struct BranchShape {
  Index tokens;
  Index hidden;
  Index top_k;  ///< 0 for no routed half.
  bool has_direct;
  bool is_weighted;
  float multiplier = 1;
};

constexpr BranchShape kBranchShapes[] = {{1, 8, 0, true, false},        {3, 72, 1, false, true},
                                         {33, 128, 2, false, true},     {70, 576, 0, true, false},
                                         {5, 2048, 8, true, true},      {600, 64, 2, true, true},
                                         {37, 96, 3, true, false},      {2, 5128, 2, false, true},
                                         {9, 72, 2, true, true, 0.22F}, {9, 72, 0, true, false, 0.22F}};

struct BranchCase {
  BranchCase(Device& device, DType type, const BranchShape& shape)
      : name(concat(name_of(type), " top_k ", shape.top_k, shape.has_direct ? " direct" : "",
                    shape.is_weighted ? " weighted " : " ")),
        routed(normal(shape.tokens * shape.top_k, shape.hidden, 1)),
        direct(normal(shape.tokens, shape.hidden, 2)),
        positions(permutation(routed.rows, 3)),
        weights(shape.is_weighted ? normal(shape.tokens, shape.top_k, 4)
                                  : Values(shape.tokens, shape.top_k, 1)),
        direct_weight(shape.is_weighted ? normal(shape.tokens, 1, 5) : Values(shape.tokens, 1, 1)),
        sum(shape.tokens, shape.hidden) {
    for (Index token = 0; token < shape.tokens; ++token) {
      Values row = direct.slice(token, 1) * (shape.has_direct ? direct_weight(token, 0) : 0);
      for (Index slot = 0; slot < shape.top_k; ++slot) {
        row = row + routed.slice(positions[token * shape.top_k + slot], 1) * weights(token, slot);
      }
      sum.paste(token, 0, row * shape.multiplier);
    }
    branch.multiplier = shape.multiplier;
    if (shape.top_k > 0) {
      branch.routed = device.activation(type, routed);
      branch.positions = dense(device.indices(positions).data, DType::kI32, shape.tokens, shape.top_k);
      if (shape.is_weighted) branch.weights = device.table(DType::kF32, weights);
    }
    if (shape.has_direct) {
      branch.direct = device.activation(type, direct);
      if (shape.is_weighted) branch.direct_weight = device.table(DType::kF32, direct_weight);
    }
  }

  std::string name;
  Values routed;
  Values direct;
  Indices positions;
  Values weights;
  Values direct_weight;
  Values sum;
  Branch branch;
};

using ResidualTest = DeviceTest;

TEST_P(ResidualTest, AddNorm) {
  for (const DType type : device().activation_types()) {
    for (const BranchShape& shape : kBranchShapes) {
      const BranchCase added(device(), type, shape);
      const Values residual = uneven(shape.tokens, shape.hidden, 6);
      const Values weight = normal(1, shape.hidden, 7);
      AddNorm op{.residual = device().activation(type, residual),
                 .weight = device().table(DType::kF32, weight),
                 .epsilon = kResidualEpsilon,
                 .sum = device().activation(type, shape.tokens, shape.hidden),
                 .y = device().activation(type, shape.tokens, shape.hidden)};
      device().run(op);
      expect_close(added.name + "y with no branch", device().read(op.y),
                   rms_norm(residual, weight, kResidualEpsilon), stored_as(type));

      op.branch = added.branch;
      op.gain = shape.multiplier;
      if (shape.tokens % 2 == 1) op.sum = op.residual;
      device().run(op);
      const Values sum = device().read(op.sum);
      expect_close(added.name + "sum", sum, residual + added.sum, stored_as(type));
      expect_close(added.name + "y", device().read(op.y), rms_norm(sum, weight, kResidualEpsilon) * op.gain,
                   stored_as(type));
    }
  }
}

TEST_P(ResidualTest, AddNormQuantizesItsRoundedResult) {
  for (const Quantizer& quantizer :
       {Quantizer{}, {.four_over_six = {.enabled = false}}, {.format = Format::kMxfp8}}) {
    for (const auto& [tokens, hidden] : {std::pair{1, 32}, {130, 96}, {5, 576}, {2, 2048}}) {
      const AddNorm op{.residual = device().activation(DType::kBf16, uneven(tokens, hidden, 1)),
                       .branch = {.direct = device().activation(DType::kBf16, uneven(tokens, hidden, 2))},
                       .weight = device().table(DType::kF32, normal(1, hidden, 3)),
                       .epsilon = kResidualEpsilon,
                       .sum = device().activation(DType::kBf16, tokens, hidden),
                       .y = device().activation(DType::kBf16, tokens, hidden),
                       .quantized = device().quantized_rows(quantizer, tokens, hidden),
                       .upcoming = device().packed(quantizer.format, 1, normal(72, hidden, 4))};
      device().run(op);
      expect_close(name_of(quantizer.format), device().read(op.quantized),
                   quantized(device().read(op.y), quantizer), {.relative = 1e-6});
    }
  }
}

TEST_P(ResidualTest, NormBackward) {
  for (const DType type : device().activation_types()) {
    for (const BranchShape& shape : kBranchShapes) {
      const BranchCase d_y(device(), type, shape);
      const Values sum = uneven(shape.tokens, shape.hidden, 6);
      const Values weight = normal(1, shape.hidden, 7);
      const Values d_sum = normal(shape.tokens, shape.hidden, 8);
      const Values d_weight = normal(1, shape.hidden, 9);
      const NormBackward op{
          d_y.branch,       device().activation(type, sum),   device().table(DType::kF32, weight),
          kResidualEpsilon, device().activation(type, d_sum), device().table(DType::kF32, d_weight)};
      device().run(op);
      const NormGradients expected = rms_norm_backward(sum, weight, kResidualEpsilon, d_y.sum);
      expect_close(d_y.name + "d_sum", device().read(op.d_sum), d_sum + expected.d_x, stored_as(type));
      expect_close(d_y.name + "d_weight", device().read(op.d_weight), d_weight + expected.d_weight,
                   stored_as(DType::kF32));
    }
  }
}

TEST_P(ResidualTest, BranchBackward) {
  for (const DType type : device().activation_types()) {
    for (const BranchShape& shape : kBranchShapes) {
      if (shape.top_k == 0 || !shape.is_weighted) continue;
      const BranchCase added(device(), type, shape);
      const Values d_sum = normal(shape.tokens, shape.hidden, 6);
      const Branch d{
          .routed = device().activation(type, added.routed.rows, shape.hidden),
          .weights = device().table(DType::kF32, shape.tokens, shape.top_k),
          .direct = shape.has_direct ? device().activation(type, shape.tokens, shape.hidden) : Tensor{},
          .direct_weight = shape.has_direct ? device().table(DType::kF32, shape.tokens, 1) : Tensor{}};
      device().run(BranchBackward{device().activation(type, d_sum), added.branch, d});

      BranchCase expected = added;
      for (Index token = 0; token < shape.tokens; ++token) {
        const Values row = d_sum.slice(token, 1) * shape.multiplier;
        for (Index slot = 0; slot < shape.top_k; ++slot) {
          const Index position = added.positions[token * shape.top_k + slot];
          expected.routed.paste(position, 0, row * added.weights(token, slot));
          expected.weights.paste(token, slot, product(added.routed.slice(position, 1), row.transposed()));
        }
        expected.direct.paste(token, 0, row * added.direct_weight(token, 0));
        expected.direct_weight.paste(token, 0, product(added.direct.slice(token, 1), row.transposed()));
      }
      const Tolerance of_dot = stored_as(DType::kF32, 0, 2e-4);
      expect_close(added.name + "d_routed", device().read(d.routed), expected.routed, stored_as(type));
      expect_close(added.name + "d_weights", device().read(d.weights), expected.weights, of_dot);
      if (!shape.has_direct) continue;
      expect_close(added.name + "d_direct", device().read(d.direct), expected.direct, stored_as(type));
      expect_close(added.name + "d_direct_weight", device().read(d.direct_weight), expected.direct_weight,
                   of_dot);
    }
  }
}

TEST_P(ResidualTest, ScatterAdd) {
  for (const auto& [rows, targets, hidden] :
       {std::tuple{1, 3, 8}, {600, 5, 72}, {70, 300, 576}, {40, 1, 2048}}) {
    for (const DType type : device().activation_types()) {
      for (const bool to_parameter : {false, true}) {
        const Values x = normal(rows, hidden, 1);
        const Indices order = permutation(rows, 2);
        Indices sorted = random_indices(rows, targets, 3);
        std::ranges::sort(sorted);
        Values y = normal(targets, hidden, 4);
        const ScatterAdd op{device().activation(type, x), to_parameter ? device().indices(order) : Tensor{},
                            device().indices(sorted),
                            to_parameter ? device().table(DType::kF32, y) : device().activation(type, y),
                            to_parameter ? 12.0F : 1.0F};
        device().run(op);
        for (int i = 0; i < rows; ++i)
          y.paste(sorted[i], 0,
                  y.slice(sorted[i], 1) + x.slice(to_parameter ? order[i] : i, 1) * op.multiplier);
        expect_close(concat(rows, " rows of ", name_of(type), " to ", name_of(op.y.dtype)),
                     device().read(op.y), y, stored_as(op.y.dtype));
      }
    }
  }
}

HB_ON_EVERY_DEVICE(ResidualTest);

}  // namespace
}  // namespace halfbyte::test
