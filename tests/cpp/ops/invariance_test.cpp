// The promise, op by op. Results are compared in FP32 wherever an op can give it, since rounding to BF16
// hides nearly every change of order.

#include <map>

#include "support/attention_case.h"
#include "support/linear_case.h"

namespace halfbyte::test {
namespace {

using Results = std::map<std::string, Values>;

constexpr Index kTokens = 300;
constexpr Index kHidden = 160;
constexpr Index kWidth = 96;
constexpr int kExperts = 6;
constexpr Index kTopK = 2;
constexpr Index kVocabulary = 1100;
constexpr AttentionShape kAttention{6, 2, 32};

Indices range(int first, int count) {
  Indices rows(count);
  for (int i = 0; i < count; ++i) rows[i] = first + i;
  return rows;
}

/// A mixture-of-experts block and a head, on some of a fixed set of tokens.
class Block {
 public:
  Block(Device& device, const LinearMode& mode, Scope scope = Scope::kRow)
      : device_(device),
        mode_(mode),
        scope_(scope),
        type_(mode.activation_type()),
        plain_(mode.format == Format::kFp32 ? Format::kFp32 : Format::kBf16),
        input_(uneven(kTokens, kHidden, 1)),
        norm_(device.table(DType::kF32, normal(1, kHidden, 2))),
        router_(device.packed(plain_, 1, normal(kExperts, kHidden, 3, 0.1))),
        gate_up_(device.packed(mode.format, kExperts, uneven(kExperts * 2 * kWidth, kHidden, 4, 0.1))),
        down_(device.packed(mode.format, kExperts, uneven(kExperts * kHidden, kWidth, 5, 0.1))),
        head_(device.packed(plain_, 1, normal(kVocabulary, kHidden, 6, 0.2))) {}

  /// Each result has a row for each token.
  Results forward(const Indices& tokens) {
    const Index count = std::ssize(tokens);
    const Index rows = count * kTopK;
    const AddNorm first{.residual = device_.activation(type_, input_.gather(tokens)),
                        .weight = norm_,
                        .epsilon = 1e-6F,
                        .y = activation(count, kHidden)};
    const Route route{
        .logits = device_.activation(DType::kF32, count, kExperts),
        .experts = kExperts,
        .chosen = device_.table(DType::kI32, count, kTopK),
        .weights = device_.table(DType::kF32, count, kTopK),
        .dispatch = {device_.table(DType::kI32, kExperts + 1, 1), device_.table(DType::kI32, rows, 1),
                     device_.table(DType::kI32, count, kTopK)},
        .upcoming = gate_up_};
    Linear up = produce(first, gate_up_);
    device_.run(Linear{.x = first.y, .weight = router_, .y = route.logits});
    device_.run(route);
    up.source = route.dispatch.tokens;
    up.offsets = route.dispatch.offsets;
    up.y = activation(rows, 2 * kWidth);
    device_.run(up);
    Linear down = produce(SwiGlu{up.y, activation(rows, kWidth)}, down_);
    down.offsets = up.offsets;
    down.y = activation(rows, kHidden);
    device_.run(down);
    const AddNorm second{first.residual,
                         {down.y, route.dispatch.positions, route.weights},
                         norm_,
                         1e-6F,
                         activation(count, kHidden),
                         activation(count, kHidden)};
    device_.run(second);

    Indices sorted_rows;
    for (const double row : device_.read(route.dispatch.positions).data)
      sorted_rows.push_back(static_cast<std::int32_t>(row));
    const auto by_token = [&](const Linear& op) {
      Values values = run_linear(device_, op, rows).gather(sorted_rows);
      values.rows = count;
      values.cols *= kTopK;
      return values;
    };
    Results results{{"1 norm", device_.read(first.y)},
                    {"2 router", device_.read(route.logits)},
                    {"3 route weights", device_.read(route.weights)},
                    {"4 gate_up", by_token(up)},
                    {"5 down", by_token(down)},
                    {"6 add and norm", device_.read(second.y)}};
    if (mode_.format == plain_) run_head(tokens, second.y, results);
    return results;
  }

 private:
  Tensor activation(Index rows, Index cols) { return device_.activation(type_, rows, cols); }

  /// Runs `op`, and returns a product that reads its result.
  template <typename Op>
  Linear produce(Op op, const Matrix& weight) {
    if (!mode_.quantizes_input) {
      device_.run(op);
      return {.x = op.y, .weight = weight};
    }
    const QuantizedRows rows = device_.quantized_rows({mode_.format, scope_}, op.y.rows, op.y.cols);
    if (scope_ == Scope::kRow) op.quantized = rows;
    device_.run(op);
    if (scope_ != Scope::kRow) device_.run(QuantizeRows{op.y, rows});
    return {.quantized = rows, .weight = weight};
  }

  void run_head(const Indices& tokens, const Tensor& x, Results& results) {
    std::vector<HeadQuery> queries;
    for (const std::int32_t token : tokens)
      queries.push_back({.temperature = 0.8F, .uniform = RandomKey(token).uniform()});
    std::vector<HeadResult> drawn(tokens.size());
    const Head op{device_.activation(DType::kF32, x.rows, kVocabulary), device_.array(queries), kVocabulary,
                  device_.array(drawn)};
    device_.run(Linear{.x = x, .weight = head_, .y = op.logits});
    device_.run(op);
    download<HeadResult>(device_.backend(), drawn, op.results);
    results["7 logits"] = device_.read(op.logits);
    Values& head = results["8 token, log_prob, entropy"] = Values(x.rows, 3);
    for (Index row = 0; row < x.rows; ++row) {
      head.paste(row, 0,
                 row_of({static_cast<double>(drawn[row].token), drawn[row].log_prob, drawn[row].entropy}));
    }
  }

  Device& device_;
  LinearMode mode_;
  Scope scope_;
  DType type_;
  Format plain_;
  Values input_;
  Tensor norm_;
  Matrix router_;
  Matrix gate_up_;
  Matrix down_;
  Matrix head_;
};

/// Later results follow from earlier ones, so only the first that differs is reported.
void expect_same_results(const std::string& name, const Results& actual, const Results& expected) {
  for (const auto& [key, values] : expected) {
    expect_same_bits(concat(name, ": ", key), actual.at(key), values);
    if (!same_bits(actual.at(key), values)) return;
  }
}

AttentionCase& with_a_family(AttentionCase& batch) {
  const int parent = batch.add_packed(random_qkv(70, kAttention, 1), 0, 70);
  for (const int rows : {100, 3, 27})
    batch.add_packed(random_qkv(70 + rows, kAttention, rows), 70, rows, parent);
  return batch;
}

void expect_same_forward(const std::string& name, Device& device, Device& other) {
  for (const LinearMode& mode : linear_modes(device)) {
    for (const int tokens : {3, 100}) {
      expect_same_results(concat(name, ", ", mode.name), Block(device, mode).forward(range(0, tokens)),
                          Block(other, mode).forward(range(0, tokens)));
    }
  }
  AttentionCase ours(device, kAttention, DType::kBf16, 200);
  AttentionCase theirs(other, kAttention, DType::kBf16, 200);
  expect_same_bits(name + ": attention", with_a_family(ours).run(), with_a_family(theirs).run());
}

/// The ops that sum over rows.
Results backward_results(Device& device) {
  constexpr DType kType = DType::kBf16;
  const auto gradient = [&](Index rows, Index cols) { return device.table(DType::kF32, Values(rows, cols)); };
  const auto random = [&](Index rows, Index cols) {
    return device.activation(kType, uneven(rows, cols, rows + cols));
  };
  Results results;
  for (const Indices& counts : {Indices{400}, {0, 250, 1, 149}}) {
    const LinearCase linear(device, linear_modes(device)[counts.size() == 1 ? 0 : 1], {counts, 200, 96, 90});
    LinearBackward op = linear.backward(random(400, 200), device.activation(kType, 400, 96));
    op.d_weight = gradient(linear.weights.rows, 96);
    if (counts.size() == 1) op.d_bias = gradient(1, 200);
    device.run(op);
    results[linear.name + " d_x"] = device.read(op.d_x);
    results[linear.name + " d_weight"] = device.read(op.d_weight);
    if (op.d_bias) results["d_bias"] = device.read(op.d_bias);
  }

  const NormBackward norm{{.direct = random(600, 96)},
                          random(600, 96),
                          device.table(DType::kF32, normal(1, 96, 1)),
                          1e-6F,
                          random(600, 96),
                          gradient(1, 96)};
  device.run(norm);
  results["norm d_weight"] = device.read(norm.d_weight);

  AttentionCase batch(device, kAttention, kType, 200);
  with_a_family(batch).run(kType);
  const AttentionBackward attend{batch.op(), random(200, kAttention.query_width()),
                                 device.activation(kType, 200, kAttention.qkv_width())};
  device.run(attend);
  results["attention d_qkv"] = device.read(attend.d_qkv);

  const Tensor head_norm = device.table(DType::kF32, normal(1, kAttention.head_dim, 2));
  const RotateBackward rotate{{batch.op().batch, random(200, kAttention.qkv_width()),
                               device.activation(DType::kF32, normal(200, kAttention.head_dim, 3)), head_norm,
                               head_norm, 1e-6F, batch.op().queries, batch.op().kv},
                              attend.d_qkv,
                              gradient(1, kAttention.head_dim),
                              gradient(1, kAttention.head_dim)};
  device.run(rotate);
  results["d_query_norm"] = device.read(rotate.d_query_norm);

  const SumSquares squares{device.table(DType::kF32, uneven(300, 1000, 4) * 1.001),
                           device.table(DType::kF64, Values(1, 1))};
  device.run(squares);
  results["sum of squares"] = device.read(squares.total);
  return results;
}

using InvarianceTest = DeviceTest;

TEST_P(InvarianceTest, ATokenIgnoresItsBatch) {
  for (const LinearMode& mode : linear_modes(device())) {
    Block block(device(), mode);
    const Results whole = block.forward(range(0, kTokens));
    for (const Indices& tokens :
         {Indices{299}, {7, 7, 0}, range(5, 8), range(100, 33), random_indices(130, kTokens, 1)}) {
      Results expected;
      for (const auto& [key, values] : whole) expected[key] = values.gather(tokens);
      expect_same_results(concat(mode.name, " in a batch of ", tokens.size()), block.forward(tokens),
                          expected);
    }
  }
}

/// The control for the test above.
TEST_P(InvarianceTest, ASharedScaleLetsBatchMatesIn) {
  Block block(device(), linear_modes(device())[1], Scope::kTensor);
  const Results whole = block.forward(range(0, kTokens));
  const Results part = block.forward(range(5, 8));
  expect_same_bits("norm", part.at("1 norm"), whole.at("1 norm").slice(5, 8));
  EXPECT_FALSE(same_bits(part.at("4 gate_up"), whole.at("4 gate_up").slice(5, 8)));
}

TEST_P(InvarianceTest, ADenseRowIgnoresTheBatchSize) {
  const Index outputs = device().is_gpu() ? 520 : 24;
  const Values x = uneven(device().is_gpu() ? 600 : 200, 2048, 1);
  const Values weights = uneven(outputs, x.cols, 2);
  for (const LinearMode& mode : linear_modes(device())) {
    Linear op{.weight = device().packed(mode.format, 1, weights)};
    set_input(device(), op, mode, x);
    const Values whole = run_linear(device(), op, x.rows);
    for (const Index rows : {1, 2, 4, 9, 17, 64, 129}) {
      set_input(device(), op, mode, x.slice(rows, rows / 2 + 1));
      op.source = device().indices(random_indices(rows, rows / 2 + 1, 3));
      expect_same_bits(concat(mode.name, " rows ", rows), run_linear(device(), op, rows),
                       whole.slice(rows, rows / 2 + 1).gather(random_indices(rows, rows / 2 + 1, 3)));
    }
  }
}

TEST_P(InvarianceTest, KernelFamiliesAgree) {
  const std::string portable = device().is_gpu() ? "cuda_portable" : "portable";
  if (GetParam() == portable) GTEST_SKIP() << "this is the family that the others are compared with";
  if (backend().kernels().starts_with("fp4")) GTEST_SKIP() << "FP4 tensor cores agree only on exact sums";
  Device other(open_device(portable));
  expect_same_forward("against " + portable, device(), other);
}

TEST_P(InvarianceTest, ThreadsChangeNoBit) {
  if (device().is_gpu()) GTEST_SKIP() << "a GPU has no thread count";
  Device one(open_device(GetParam(), 1));
  Device many(open_device(GetParam(), 5));
  expect_same_forward("5 threads", many, one);
  expect_same_results("5 threads", backward_results(many), backward_results(one));
}

TEST_P(InvarianceTest, BackwardRepeatsItsBits) {
  const Results first = backward_results(device());
  for (const auto& [key, values] : backward_results(device())) expect_same_bits(key, values, first.at(key));
}

TEST_P(InvarianceTest, ReplayFollowsTheStagedBatch) {
  const Values sequence = random_qkv(700, kAttention, 1);
  const Indices pages = permutation(11, 2);
  AttentionCase batch(device(), kAttention, DType::kBf16, 700);
  batch.add_paged(sequence, 0, 700, pages);
  const Values prefill = batch.run();
  const Values queries = sequence.columns(0, kAttention.query_width());
  Attention op{.queries = device().activation(DType::kBf16, 2, queries.cols),
               .kv = batch.op().kv,
               .y = device().activation(DType::kF32, 2, queries.cols)};
  for (const Indices& positions : {Indices{3, 9}, {4, 10}, {63, 64}, {699, 0}, {520, 600}}) {
    device().write(op.queries, queries.gather(positions));
    op.batch = backend().stage({{0, 0}, {{0, 1, positions[0], 0}, {1, 1, positions[1], 0}}, pages, {0, 1}},
                               kAttention);
    backend().replay(1, [&] { device().run(op); });
    expect_same_bits(concat("positions ", positions[0], " and ", positions[1]), device().read(op.y),
                     prefill.gather(positions));
  }
}

HB_ON_EVERY_DEVICE(InvarianceTest);

}  // namespace
}  // namespace halfbyte::test
