#include <cmath>

#include "support/attention_case.h"
#include "support/reference.h"

namespace halfbyte::test {
namespace {

constexpr float kHeadEpsilon = 1e-3F;
constexpr AttentionShape kHeadShapes[] = {{1, 1, 16}, {4, 2, 32}, {9, 3, 64}, {7, 1, 128}, {2, 2, 80}};

/// Rotates [tokens, head_dim], or with a `direction` of -1 applies the transpose.
Values rotated(const Values& x, const Values& rotary, double direction) {
  const Index half = x.cols / 2;
  Values y(x.rows, x.cols);
  for (Index row = 0; row < x.rows; ++row) {
    for (Index i = 0; i < half; ++i) {
      const double sine = rotary(row, half + i) * direction;
      y(row, i) = x(row, i) * rotary(row, i) - x(row, half + i) * sine;
      y(row, half + i) = x(row, half + i) * rotary(row, i) + x(row, i) * sine;
    }
  }
  return y;
}

/// One packed sequence.
struct RotaryCase {
  RotaryCase(Device& device, const AttentionShape& shape, DType type, int tokens, bool normalizes)
      : name(concat(name_of(shape), " ", name_of(type), normalizes ? " with norms " : " ")),
        qkv(uneven(tokens, shape.qkv_width(), 1)),
        rotary(normal(tokens, shape.head_dim, 2, 0.7)),
        norms{normal(1, shape.head_dim, 3), normal(1, shape.head_dim, 4)},
        op{.batch = device.backend().stage({Indices(tokens), {{.rows = tokens}}, {}, {}}, shape),
           .qkv = device.activation(type, qkv),
           .rotary = device.activation(DType::kF32, rotary),
           .query_norm = normalizes ? device.table(DType::kF32, norms[0]) : Tensor{},
           .key_norm = normalizes ? device.table(DType::kF32, norms[1]) : Tensor{},
           .epsilon = kHeadEpsilon,
           .queries = device.activation(type, tokens, shape.query_width()),
           .kv = device.kv_store(type, tokens, shape)} {}

  std::string name;
  Values qkv;
  Values rotary;
  Values norms[2];  ///< For queries, and for keys.
  RotateAndStore op;
};

using RotaryTest = DeviceTest;

TEST_P(RotaryTest, StagesPositionsAndSlots) {
  const Batch paged{{7, 8, 9, 5}, {{0, 3, 63, 0}, {3, 1, 2, 2}}, {4, 1, 6}, {2, 2, 3}};
  StagedBatch staged = backend().stage(paged, kHeadShapes[1]);
  expect_same_bits("tokens", device().read(staged.tokens), column_of(paged.tokens));
  expect_same_bits("positions", device().read(staged.positions), column_of({63, 64, 65, 2}));
  expect_same_bits("slots", device().read(staged.slots), column_of({319, 64, 65, 386}));
  expect_same_bits("head rows", device().read(staged.head_rows), column_of(paged.head_rows));

  staged =
      backend().stage({Indices(5), {{0, 2, 0}, {2, 1, 2, -1, 0}, {3, 2, 2, -1, 0}}, {}, {}}, kHeadShapes[1]);
  expect_same_bits("packed positions", device().read(staged.positions), column_of({0, 1, 2, 2, 3}));
  expect_same_bits("packed slots", device().read(staged.slots), column_of({0, 1, 2, 3, 4}));
}

TEST_P(RotaryTest, Embed) {
  constexpr float kGain = 1.25F;
  for (const auto& [vocabulary, hidden, tokens, start] :
       {std::tuple{40, 8, 1, 0}, {40, 136, 70, 0}, {1001, 576, 300, 32000}}) {
    const AttentionShape& shape = kHeadShapes[tokens % 4];
    const Index half = shape.head_dim / 2;
    Batch batch{random_indices(tokens, vocabulary, 1),
                {{0, tokens, start, 0}},
                permutation(ceil_div(start + tokens, kPageTokens), 2),
                {}};
    batch.tokens[0] = vocabulary - 1;
    Values frequencies(1, half);
    Values rotary(tokens, shape.head_dim);
    for (Index i = 0; i < half; ++i) {
      const float frequency = std::pow(1e4F, -static_cast<float>(i) / static_cast<float>(half));
      frequencies(0, i) = frequency;
      for (int row = 0; row < tokens; ++row) {
        const double angle = static_cast<float>(start + row) * frequency;
        rotary(row, i) = std::cos(angle) * kGain;
        rotary(row, half + i) = std::sin(angle) * kGain;
      }
    }
    const Values table = normal(vocabulary, hidden, 3) * 1.001;
    for (const DType type : device().activation_types()) {
      const Embed op{backend().stage(batch, shape),
                     device().packed(type == DType::kF32 ? Format::kFp32 : Format::kBf16, 1, table), kGain,
                     device().activation(type, tokens, hidden)};
      const RotaryFactors factors{op.batch, device().table(DType::kF32, frequencies), kGain,
                                  device().activation(DType::kF32, tokens, shape.head_dim)};
      device().run(op);
      device().run(factors);
      expect_same_bits(concat("y ", name_of(type)), device().read(op.y),
                       (table.gather(batch.tokens).rounded(type) * kGain).rounded(type));
      expect_close("rotary", device().read(factors.y), rotary, {.absolute = 1e-6});
    }
  }
}

TEST_P(RotaryTest, RotateAndStore) {
  for (const AttentionShape& shape : kHeadShapes) {
    for (const DType type : device().activation_types()) {
      for (const bool normalizes : {false, true}) {
        const int tokens = normalizes ? 67 : 5;
        const RotaryCase rotate(device(), shape, type, tokens, normalizes);
        device().run(rotate.op);
        Values expected = rotate.qkv;
        for (Index head = 0; head < shape.heads + shape.kv_heads; ++head) {
          Values x = expected.columns(head * shape.head_dim, shape.head_dim);
          if (normalizes) x = rms_norm(x, rotate.norms[head < shape.heads ? 0 : 1], kHeadEpsilon);
          expected.paste(0, head * shape.head_dim, rotated(x, rotate.rotary, 1));
        }
        const Values queries = device().read(rotate.op.queries);
        expect_close(rotate.name + "queries", queries, expected.columns(0, shape.query_width()),
                     stored_as(type));

        // Keys and values show only through attention, where a key that rounded the other way moves a score.
        expected = expected.rounded(type);
        expected.paste(0, 0, queries);
        const Tensor y = device().activation(DType::kF32, tokens, shape.query_width());
        device().run(Attention{rotate.op.batch, rotate.op.queries, rotate.op.kv, y});
        expect_close(rotate.name + "attention", device().read(y), attention(expected, shape),
                     {.of_row = type == DType::kF32 ? 1e-4 : 3e-2});
      }
    }
  }
}

TEST_P(RotaryTest, Backward) {
  for (const AttentionShape& shape : kHeadShapes) {
    for (const DType type : device().activation_types()) {
      for (const bool normalizes : {false, true}) {
        const int tokens = normalizes ? 131 : 3;
        const RotaryCase rotate(device(), shape, type, tokens, normalizes);
        Values d_qkv = normal(tokens, shape.qkv_width(), 5);
        Values d_norms[2] = {normal(1, shape.head_dim, 6), normal(1, shape.head_dim, 7)};
        const RotateBackward op{rotate.op, device().activation(type, d_qkv),
                                normalizes ? device().table(DType::kF32, d_norms[0]) : Tensor{},
                                normalizes ? device().table(DType::kF32, d_norms[1]) : Tensor{}};
        device().run(op);
        for (Index head = 0; head < shape.heads + shape.kv_heads; ++head) {
          const Index first = head * shape.head_dim;
          Values d = rotated(d_qkv.columns(first, shape.head_dim), rotate.rotary, -1);
          if (normalizes) {
            const int which = head < shape.heads ? 0 : 1;
            const NormGradients norm = rms_norm_backward(rotate.qkv.columns(first, shape.head_dim),
                                                         rotate.norms[which], kHeadEpsilon, d);
            d = norm.d_x;
            d_norms[which] = d_norms[which] + norm.d_weight;
          }
          d_qkv.paste(0, first, d);
        }
        expect_close(rotate.name + "d_qkv", device().read(op.d_qkv), d_qkv, stored_as(type));
        if (!normalizes) continue;
        expect_close(rotate.name + "d_query_norm", device().read(op.d_query_norm), d_norms[0],
                     stored_as(DType::kF32));
        expect_close(rotate.name + "d_key_norm", device().read(op.d_key_norm), d_norms[1],
                     stored_as(DType::kF32));
      }
    }
  }
}

HB_ON_EVERY_DEVICE(RotaryTest);

}  // namespace
}  // namespace halfbyte::test
