#include "support/attention_case.h"
#include "support/reference.h"

namespace halfbyte::test {
namespace {

/// A prompt and the responses that continue it.
struct Group {
  int prompt;
  std::vector<int> responses;
};

struct Scenario {
  AttentionShape shape;
  std::vector<Group> groups;
  Values sinks{};
};

std::vector<Scenario> scenarios(const Device& device) {
  std::vector<Scenario> all{{{1, 1, 16}, {{1, {}}, {2, {1}}, {64, {1, 64}}, {65, {}}}},
                            {{4, 2, 32}, {{8, {5, 5, 1, 4}}, {13, {}}, {7, {6, 6}}}},
                            {{9, 3, 64}, {{70, {3, 61}}, {17, {33}}}},
                            {{7, 1, 128}, {{30, {40, 1}}}},
                            {{16, 2, 16}, {{129, {20}}, {5, {}}}},
                            {{2, 2, 80}, {{33, {70}}}},
                            {{4, 2, 64, 1.0F / 64}, {{33, {40}}}},
                            {{4, 1, 256}, {{70, {3, 61}}, {9, {}}}},
                            {{2, 2, 144, 0, 20}, {{90, {30, 2}}}},
                            {{4, 2, 64, 0, 3}, {{66, {3}}}},
                            {{8, 2, 64, 0, 40}, {{130, {5, 50}}, {7, {}}}, normal(1, 8, 1, 3)},
                            {{2, 1, 128}, {{33, {40}}}, normal(1, 2, 1, 3)},
                            {{1, 1, 16, 0, 200}, {{460, {70, 13}}}},
                            {{1, 1, 32}, {{500, {600, 13}}}}};
  if (device.is_gpu()) {
    all.push_back({{8, 1, 128}, {{520, {70}}}});
    all.push_back({{2, 1, 256}, {{520, {70, 2}}}});
    all.push_back({{2, 1, 256, 0, 130}, {{520, {70, 2}}}});
    all.push_back({{3, 1, 64}, {{1030, {3}}}});
  } else {
    all.push_back({{2, 1, 6}, {{21, {9, 2}}}});
  }
  return all;
}

/// A group's whole sequences, which share their first rows. One with no responses has its prompt alone.
std::vector<Values> sequences_of(const Group& group, const AttentionShape& shape) {
  const Values prompt = random_qkv(group.prompt, shape, group.prompt);
  std::vector<Values> sequences;
  for (const int response : group.responses) {
    sequences.push_back(random_qkv(group.prompt + response, shape, 1000 + sequences.size()));
    sequences.back().paste(0, 0, prompt);
  }
  if (sequences.empty()) sequences.push_back(prompt);
  return sequences;
}

/// A sequence, and the batch row of each of its positions.
struct Placed {
  Values qkv;
  Indices rows;
};

Indices& append_rows(Indices& rows, int first, int count) {
  for (int row = first; row < first + count; ++row) rows.push_back(row);
  return rows;
}

Index tokens_of(const Scenario& scenario) {
  Index tokens = 0;
  for (const Group& group : scenario.groups) {
    tokens += group.prompt;
    for (const int response : group.responses) tokens += response;
  }
  return tokens;
}

std::vector<Placed> pack(AttentionCase& batch, const Scenario& scenario) {
  std::vector<Placed> placed;
  for (const Group& group : scenario.groups) {
    const std::vector<Values> sequences = sequences_of(group, scenario.shape);
    const int parent = batch.add_packed(sequences[0], 0, group.prompt);
    for (const Values& sequence : sequences) {
      const int response = static_cast<int>(sequence.rows) - group.prompt;
      Indices rows;
      append_rows(rows, parent, group.prompt);
      if (response > 0)
        append_rows(rows, batch.add_packed(sequence, group.prompt, response, parent), response);
      placed.push_back({sequence, rows});
    }
  }
  return placed;
}

using AttentionTest = DeviceTest;

TEST_P(AttentionTest, Packed) {
  for (const Scenario& scenario : scenarios(device())) {
    Values expected;
    for (const DType output : {DType::kF32, DType::kBf16}) {
      const DType type = output == DType::kF32 ? device().activation_types().back() : output;
      AttentionCase batch(device(), scenario.shape, type, tokens_of(scenario), scenario.sinks);
      const std::vector<Placed> placed = pack(batch, scenario);
      if (expected.rows == 0) {
        expected = Values(tokens_of(scenario), scenario.shape.query_width());
        for (const Placed& sequence : placed) {
          const Values y = attention(sequence.qkv, scenario.shape, scenario.sinks);
          for (Index i = 0; i < y.rows; ++i) expected.paste(sequence.rows[i], 0, y.slice(i, 1));
        }
      }
      expect_close(concat(name_of(scenario.shape), " to ", name_of(output)), batch.run(output), expected,
                   attention_tolerance(device(), output));
    }
  }
}

/// As the sampler does it: the prompt in chunks, then each response on the prompt's full pages and a copy of
/// its last one, ending with a step of decode for all. Every bit must be the trainer's.
TEST_P(AttentionTest, PagedHasThePackedBits) {
  constexpr int kPages = 40;
  for (const Scenario& scenario : scenarios(device())) {
    const Group& group = scenario.groups[0];
    const std::string name = name_of(scenario.shape);
    AttentionCase packed(device(), scenario.shape, DType::kBf16, tokens_of(scenario), scenario.sinks);
    std::vector<Placed> placed = pack(packed, scenario);
    placed.resize(group.responses.size());
    const Values all = packed.run();

    AttentionCase paged(device(), scenario.shape, DType::kBf16, Index{kPages} * kPageTokens, scenario.sinks);
    Indices free_pages = permutation(kPages, 1);
    const auto grown = [&](Indices pages, Index positions) {
      for (; std::ssize(pages) < ceil_div(positions, kPageTokens); free_pages.pop_back())
        pages.push_back(free_pages.back());
      return pages;
    };
    const Indices prompt_pages = grown({}, group.prompt);
    const Values prompt = sequences_of(group, scenario.shape)[0];
    for (int start = 0, chunk = 3; start < group.prompt; start += chunk, chunk = chunk * 4 + 1) {
      const int rows = std::min(chunk, group.prompt - start);
      paged.add_paged(prompt, start, rows, prompt_pages);
      expect_same_bits(concat(name, " prompt from ", start), paged.run(), all.slice(start, rows));
    }
    if (placed.empty()) continue;

    std::vector<Indices> tables;
    Indices rows;
    const int shared = group.prompt / kPageTokens;
    for (const Placed& sequence : placed) {
      tables.push_back(grown({prompt_pages.begin(), prompt_pages.begin() + shared}, sequence.qkv.rows));
      if (const int tail = group.prompt % kPageTokens; tail > 0) {
        const PageCopy copy{prompt_pages[shared], tables.back()[shared], tail};
        device().run(CopyPages{paged.op().kv, {&copy, 1}});
      }
      const int count = static_cast<int>(sequence.qkv.rows) - 1 - group.prompt;
      if (count == 0) continue;
      paged.add_paged(sequence.qkv, group.prompt, count, tables.back());
      append_rows(rows, sequence.rows[group.prompt], count);
    }
    if (!rows.empty()) expect_same_bits(name + " responses", paged.run(), all.gather(rows));
    rows.clear();
    for (std::size_t i = 0; i < placed.size(); ++i) {
      paged.add_paged(placed[i].qkv, static_cast<int>(placed[i].qkv.rows) - 1, 1, tables[i]);
      rows.push_back(placed[i].rows.back());
    }
    expect_same_bits(name + " decode", paged.run(), all.gather(rows));
  }
}

TEST_P(AttentionTest, DecodeHasThePrefillBits) {
  constexpr int kLength = 1100;
  const Indices positions{0, 1, 15, 16, 62, 63, 64, 65, 127, 128, 255, 256, 511, 512, 513, 1023, 1024, 1099};
  for (const AttentionShape& shape :
       {AttentionShape{2, 2, 16}, {3, 1, 64}, {7, 1, 32}, {8, 1, 128}, {2, 1, 256}, {2, 1, 64, 0, 300}}) {
    if (GetParam() == "portable" && shape.query_width() > 64) continue;  // Slow with no FMA instruction.
    const Values sequence = random_qkv(kLength, shape, 1);
    const Indices pages = permutation(ceil_div(kLength, kPageTokens), 2);
    AttentionCase batch(device(), shape, DType::kBf16, kLength);
    batch.add_paged(sequence, 0, kLength, pages);
    const Values prefill = batch.run();
    for (const int position : positions) batch.add_paged(sequence, position, 1, pages);
    expect_same_bits(name_of(shape) + " together", batch.run(), prefill.gather(positions));
    batch.add_paged(sequence, kLength - 1, 1, pages);
    expect_same_bits(name_of(shape) + " alone", batch.run(), prefill.slice(kLength - 1, 1));
    batch.add_paged(sequence, 700, 1, pages);
    batch.add_paged(sequence, 500, 30, pages);
    Indices mixed{700};
    expect_same_bits(name_of(shape) + " beside a chunk", batch.run(),
                     prefill.gather(append_rows(mixed, 500, 30)));
  }
}

/// A GPU has another kernel for so many narrow heads.
TEST_P(AttentionTest, ALargeDecodeStepHasThePrefillBits) {
  constexpr int kLength = 300;
  const AttentionShape shape{8, 8, 64};
  const Values sequence = random_qkv(kLength, shape, 1);
  const Indices pages = permutation(ceil_div(kLength, kPageTokens), 2);
  AttentionCase batch(device(), shape, DType::kBf16, kLength);
  batch.add_paged(sequence, 0, kLength, pages);
  const Values prefill = batch.run();
  Indices positions;
  for (int position = 0; position < kLength; position += 3) {
    positions.push_back(position);
    batch.add_paged(sequence, position, 1, pages);
  }
  expect_same_bits("decode", batch.run(), prefill.gather(positions));
}

TEST_P(AttentionTest, ParentSpansChangeNoBit) {
  const AttentionShape shape{3, 1, 32};
  const Values sequence = random_qkv(200, shape, 1);
  AttentionCase batch(device(), shape, DType::kBf16, 256);
  batch.add_packed(sequence, 0, 200);
  const Values whole = batch.run();
  for (const int prompt : {1, 63, 64, 100, 199}) {
    batch.add_packed(random_qkv(11, shape, 2), 0, 11);
    const int parent = batch.add_packed(sequence, 0, prompt);
    batch.add_packed(sequence, prompt, 200 - prompt, parent);
    expect_same_bits(concat("prompt ", prompt), batch.run().slice(parent, 200), whole);
  }
}

TEST_P(AttentionTest, ExtremeScores) {
  const AttentionShape shape{2, 1, 32};
  for (const double sign : {1.0, -1.0}) {  // Every score is near 1,400 times this.
    Values qkv = random_qkv(150, shape, 1);
    for (const Index column : {0, 32}) qkv.paste(0, column, Values(150, 1, 128 * sign));
    qkv.paste(0, 64, Values(150, 1, 64));
    AttentionCase batch(device(), shape, DType::kBf16, 150);
    batch.add_packed(qkv, 0, 150);
    expect_close(concat("sign ", sign), batch.run(), attention(qkv, shape), {.of_row = 2e-2});
  }
}

TEST_P(AttentionTest, Backward) {
  for (const Scenario& scenario : scenarios(device())) {
    const AttentionShape& shape = scenario.shape;
    const Index tokens = tokens_of(scenario);
    const DType type = shape.head_dim % 32 == 0 ? DType::kBf16 : device().activation_types().back();
    AttentionCase batch(device(), shape, type, tokens, scenario.sinks);
    const std::vector<Placed> placed = pack(batch, scenario);
    batch.run(type);
    Values d_y = normal(tokens, shape.query_width(), 2);
    const AttentionBackward op{batch.op(), device().activation(type, d_y),
                               device().activation(type, tokens, shape.qkv_width()),
                               batch.op().sinks ? device().table(DType::kF32, scenario.sinks) : Tensor{}};
    device().run(op);

    constexpr double kNudge = 1e-4;
    Values d_sinks = scenario.sinks;
    Values expected(tokens, shape.qkv_width());
    for (const Placed& sequence : placed) {
      const Values d_qkv = attention_backward(sequence.qkv, shape, d_y.gather(sequence.rows), scenario.sinks);
      if (op.d_sinks) {
        const Values change =
            attention(sequence.qkv, shape, scenario.sinks + Values(1, shape.heads, kNudge)) +
            attention(sequence.qkv, shape, scenario.sinks) * -1;
        for (Index i = 0; i < change.rows; ++i) {
          for (Index col = 0; col < change.cols; ++col)
            d_sinks(0, col / shape.head_dim) += change(i, col) / kNudge * d_y(sequence.rows[i], col);
        }
      }
      for (Index i = 0; i < d_qkv.rows; ++i) {
        expected.paste(sequence.rows[i], 0, expected.slice(sequence.rows[i], 1) + d_qkv.slice(i, 1));
        d_y.paste(sequence.rows[i], 0, Values(1, d_y.cols));  // A prompt's own outputs count once.
      }
    }
    const Values actual = device().read(op.d_qkv);
    const double error = !device().is_gpu() ? 5e-5 : op.d_sinks ? 5e-2 : 3e-2;
    if (op.d_sinks)
      expect_close(name_of(shape) + " d_sinks", device().read(op.d_sinks), d_sinks,
                   {.of_row = device().is_gpu() ? error : 1e-3});
    Index first = 0;
    for (const auto& [part, width] : {std::pair{" d_queries", shape.query_width()},
                                      {" d_keys", shape.kv_width()},
                                      {" d_values", shape.kv_width()}}) {
      const Values wanted = expected.columns(first, width);
      expect_close(name_of(shape) + part, actual.columns(first, width), wanted,
                   stored_as(type, error, error * wanted.rms()));
      first += width;
    }
  }
}

TEST_P(AttentionTest, PagesAreCopiedInOrder) {
  constexpr int kPages = 700;
  constexpr int kCols = 16;
  const KvStore kv = device().kv_store(DType::kBf16, Index{kPages} * kPageTokens, {1, 1, kCols});
  const Tensor keys = dense(kv.keys, kv.dtype, kv.slots, kCols);
  std::vector<std::uint16_t> expected(keys.size());
  for (std::size_t index = 0; index < expected.size(); ++index)
    expected[index] = static_cast<std::uint16_t>(index / kCols);
  upload<std::uint16_t>(backend(), keys.data, expected);
  // Copies that read and write what others do, and then more from one page than a launch takes.
  constexpr int kShuffled = 100;
  std::vector<PageCopy> copies;
  for (const std::int32_t pair : random_indices(120, kShuffled * (kShuffled - 1), 1)) {
    const int from = pair % kShuffled;
    copies.push_back({from, (from + 1 + pair / kShuffled) % kShuffled, kPageTokens});
  }
  for (int page = kShuffled; page < kPages; ++page) copies.push_back({0, page, kPageTokens});
  device().run(CopyPages{kv, copies});
  const auto start = [&](int page) { return expected.begin() + Index{page} * kPageTokens * kCols; };
  for (const PageCopy& copy : copies) std::copy_n(start(copy.from), copy.tokens * kCols, start(copy.to));
  std::vector<std::uint16_t> actual(expected.size());
  download<std::uint16_t>(backend(), actual, keys.data);
  EXPECT_TRUE(actual == expected);
}

HB_ON_EVERY_DEVICE(AttentionTest);

}  // namespace
}  // namespace halfbyte::test
