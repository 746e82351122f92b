#include "sampler/drafter.h"

#include <algorithm>
#include <functional>

namespace halfbyte {
namespace {

constexpr int kLongestNgram = NgramIndex::kOrders.back();

/// Rough rates of decoding, from an H100 and from two cores of a recent CPU. Only their ratios matter.
struct DecodeRates {
  double bytes;
  double flops;
  double layer_seconds;  ///< Whatever the batch.
  double row_seconds;    ///< For each layer, beside its products.
};

constexpr DecodeRates kGpuRates{2.6e12, 5e14, 35e-6, 6e-8};
constexpr DecodeRates kCpuRates{3e10, 2e11, 10e-6, 3e-6};

}  // namespace

NgramIndex::NgramIndex(std::span<const Token> prompt) : entries_(1024) {
  for (std::size_t length = 1; length < prompt.size(); ++length)
    add(hashes_of(prompt.first(length)), prompt[length]);
}

NgramIndex::Hashes NgramIndex::hashes_of(std::span<const Token> context) {
  Hashes hashes{};
  std::uint64_t state = 0;
  std::size_t next = 0;
  for (int length = 1; length <= std::min<Index>(kLongestNgram, std::ssize(context)); ++length) {
    state = (state + static_cast<std::uint64_t>(context[context.size() - length]) + 1) * 0x9E3779B97F4A7C15U;
    state ^= state >> 29;
    if (length == kOrders[next]) hashes[next++] = static_cast<std::uint32_t>(state >> 32) | 1U;
  }
  return hashes;
}

std::size_t NgramIndex::place_of(std::uint32_t hash) const {
  std::size_t place = home_of(hash);
  while (entries_[place].hash != 0 && entries_[place].hash != hash)
    place = (place + 1) & (entries_.size() - 1);
  return place;
}

NgramIndex::Guess NgramIndex::guess(const Hashes& context) const {
  for (int order = static_cast<int>(context.size()) - 1; order >= 0; --order) {
    const Entry& entry = entries_[place_of(context[order])];
    if (entry.hash == 0) continue;
    const int seen = std::min<int>(entry.count, kMostCounted) - 1;
    return {entry.token, (order * kMostCounted + seen) * 2 + (entry.lead == entry.count ? 1 : 0)};
  }
  return {};
}

void NgramIndex::prefetch(const Hashes& context) const {
  for (const std::uint32_t hash : context) __builtin_prefetch(&entries_[home_of(hash)]);
}

void NgramIndex::add(const Hashes& context, Token next) {
  constexpr std::uint16_t kMostVotes = 1024;
  if (2 * (used_ + kOrders.size()) > entries_.size()) {
    for (const Entry& entry : std::exchange(entries_, std::vector<Entry>(4 * entries_.size()))) {
      if (entry.hash != 0) entries_[place_of(entry.hash)] = entry;
    }
  }
  for (const std::uint32_t hash : context) {
    if (hash == 0) break;
    Entry& entry = entries_[place_of(hash)];
    used_ += entry.hash == 0 ? 1 : 0;
    entry.hash = hash;
    if (entry.lead == 0) entry.token = next;
    entry.count = std::min<std::uint16_t>(entry.count + 1, kMostVotes);
    entry.lead = std::min<std::uint16_t>(entry.token == next ? entry.lead + 1 : entry.lead - 1, kMostVotes);
  }
}

Drafter::Drafter(const Model& model, bool is_gpu, int most_rows) {
  const DecodeRates& rates = is_gpu ? kGpuRates : kCpuRates;
  const double depth = model.config.depth();
  for (double rows = 0; std::ssize(step_seconds_) <= most_rows; ++rows) {
    double seconds = depth * (rates.layer_seconds + rows * rates.row_seconds);
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      if (!model.parameters.is_multiplied(id)) continue;
      const Parameter& parameter = model.parameters[id];
      const Matrix matrix{model.precision.format(id), 1, parameter.rows, parameter.cols};
      seconds += static_cast<double>(parameter.experts * matrix.expert_bytes()) * parameter.share_read(rows) /
                     rates.bytes +
                 rows * static_cast<double>(2 * parameter.rows * parameter.cols * parameter.active_experts) /
                     rates.flops;
    }
    step_seconds_.push_back(seconds);
  }
  read_seconds_ = (model.cache.traffic(1) - model.cache.traffic(0)) / rates.bytes;
  attend_seconds_ = 4 * model.config.attention_work(1) / rates.flops;
}

void Drafter::observe(std::shared_ptr<NgramIndex> index, std::span<const Token> context, Token drawn) {
  observations_.push_back({std::move(index), NgramIndex::hashes_of(context), drawn});
}

void Drafter::learn() {
  constexpr float kMemory = 4096;
  for (const auto& [index, context, drawn] : observations_) {
    if (const NgramIndex::Guess guess = index->guess(context); guess.token >= 0) {
      Record& record = records_[guess.kind];
      const float kept = record.tried < kMemory ? 1.0F : 0.5F;
      record = {record.tried * kept + 1, record.right * kept + (guess.token == drawn ? 1.0F : 0.0F)};
    }
    index->add(context, drawn);
  }
  observations_.clear();
}

std::vector<Tokens> Drafter::draft(std::span<const Candidate> sequences, Index exact_rows) const {
  const Index batch = std::ssize(sequences);
  const Index most_rows = std::ssize(step_seconds_) - 1;
  if (batch >= most_rows) return {};
  double context = 0;
  for (const Candidate& sequence : sequences) context += static_cast<double>(sequence.tokens.size());
  const auto seconds = [&](Index rows) {
    return step_seconds_[rows] + context * (read_seconds_ + attend_seconds_ * static_cast<double>(rows) /
                                                                static_cast<double>(batch));
  };
  // A guess pays if its chance of being kept, for the time that it adds, beats the step's tokens a second.
  const auto break_even = [&](Index rows, double tokens) {
    return (seconds(rows + 1) - seconds(rows)) * tokens / seconds(rows);
  };

  struct Row {
    float chance;
    int sequence;
    Token token;
  };
  std::vector<Row> rows;
  const double least = break_even(batch, static_cast<double>(batch));
  // All drafts grow by a token in each round, so that their look-ups' misses overlap.
  struct Growing {
    Row last;
    std::array<Token, kLongestNgram> recent;
    Index length;
    NgramIndex::Hashes context;
  };
  std::vector<Growing> growing;
  const auto prepare = [&](Growing& draft) {
    draft.context =
        NgramIndex::hashes_of(std::span(draft.recent).last(std::min<Index>(draft.length, kLongestNgram)));
    sequences[draft.last.sequence].index->prefetch(draft.context);
  };
  for (int index = 0; index < batch; ++index) {
    const std::span<const Token> tokens = sequences[index].tokens;
    Growing& draft = growing.emplace_back(Growing{{1, index, -1}, {}, std::ssize(tokens), {}});
    std::ranges::copy_backward(tokens.last(std::min<Index>(draft.length, kLongestNgram)), draft.recent.end());
    prepare(draft);
  }
  for (int count = 0; !growing.empty(); ++count) {
    std::size_t kept = 0;
    for (Growing draft : growing) {
      const Candidate& sequence = sequences[draft.last.sequence];
      if (count >= sequence.most) continue;
      const NgramIndex::Guess guess = sequence.index->guess(draft.context);
      draft.last.chance *= records_[guess.kind].right / records_[guess.kind].tried;
      if (guess.token < 0 || draft.last.chance <= least) continue;
      draft.last.token = guess.token;
      rows.push_back(draft.last);
      *std::shift_left(draft.recent.begin(), draft.recent.end(), 1) = guess.token;
      ++draft.length;
      prepare(growing[kept++] = draft);
    }
    growing.resize(kept);
  }
  std::ranges::stable_sort(rows, std::greater(), &Row::chance);  // Each sequence's stay in order.
  Index total = batch;
  for (auto tokens = static_cast<double>(batch); const Row& row : rows) {
    if (total == most_rows || row.chance <= break_even(total, tokens)) break;
    tokens += row.chance;
    ++total;
  }
  if (total > exact_rows) total = std::max(batch, total / kRowMultiple * kRowMultiple);
  std::vector<Tokens> drafts(total > batch ? batch : 0);
  for (const Row& row : std::span(rows).first(total - batch)) drafts[row.sequence].push_back(row.token);
  return drafts;
}

}  // namespace halfbyte
