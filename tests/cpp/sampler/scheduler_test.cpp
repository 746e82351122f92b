#include "sampler/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "core/check.h"
#include "support/dice.h"

namespace halfbyte::test {
namespace {

constexpr int kLongestPrompt = 3 * kPageTokens;
constexpr int kLongestResponse = kPageTokens + 8;
constexpr int kLeastPages = 5;

/// Stands in for the model: a KV slot holds a hash of the tokens up to it, and the weights that wrote it.
/// A state holds the hash of all its tokens.
/// Its checks throw, so that a seed stops at its first fault.
class Simulation {
 public:
  explicit Simulation(std::uint64_t seed, bool has_states = false) : dice_(seed) {
    resize({.pages = dice_.between(kLeastPages, 24),
            .sequences = dice_.between(1, 12),
            .rows = dice_.between(16, 300),
            .prefix_cache = dice_.chance(0.8),
            .states = has_states ? dice_.between(1, 12) : 0,
            .span_rows = has_states ? dice_.between(0, 2) * kPageTokens : 0});
  }

  Dice& dice() { return dice_; }
  const Scheduler& scheduler() const { return scheduler_; }
  int live() const { return static_cast<int>(live_.size()); }
  int mixed_draws() const { return mixed_draws_; }
  /// Changes whenever the oldest sequence draws a token or leaves.
  std::pair<const SampleId, int> oldest() const { return *live_.begin(); }

  void resize(Scheduler::Limits limits) {
    scheduler_.reset(limits);
    slots_.assign(Index{limits.pages} * kPageTokens, {});
    states_.assign(limits.states, RandomKey());
  }

  /// Prompts often share whole pages, and often end at or beside a page's edge.
  void submit(bool urgent) {
    const int length = dice_.chance(0.5) ? dice_.between(1, kLongestPrompt)
                                         : (dice_.between(1, 2) * kPageTokens) + dice_.between(-1, 1);
    Tokens prompt;
    while (std::ssize(prompt) < length) prompt.resize(prompt.size() + kPageTokens, dice_.between(0, 1));
    prompt.resize(length);
    const auto make = [&] {
      live_[next_id_] = dice_.between(1, dice_.chance(0.2) ? kLongestResponse : 6);
      return Sequence{.id = next_id_++, .rollout = {prompt, {}, {}}};
    };
    Sequence leader = make();
    for (int count = dice_.between(0, 4); count > 0; --count) leader.followers.push_back(make());
    urgent ? scheduler_.add_first(std::move(leader)) : scheduler_.add(std::move(leader));
  }

  void cancel_one() {
    const SampleId id = dice_.pick(live_).first;
    scheduler_.cancel(id);
    live_.erase(id);
  }

  void update_weights(bool recompute) {
    scheduler_.set_version(++version_, recompute);
    if (recompute) oldest_allowed_ = version_;
  }

  void step() {
    const Schedule& schedule = scheduler_.schedule();
    const Batch& batch = schedule.batch;
    check_limits(batch);
    compute(schedule);
    for (std::size_t row = 0; row < batch.head_rows.size(); ++row) {
      check_context(batch, batch.head_rows[row], *schedule.drawing.at(row));
    }
    scheduler_.advance();
    for (std::size_t row = 0; row < batch.head_rows.size(); ++row) draw(batch, row, *schedule.drawing[row]);
    ensure(scheduler_.active() == live(), "a sequence was lost or doubled");
  }

  void drain() {
    for (int steps = 0; live() > 0; ++steps) {
      ensure(steps < 100'000, "the work never ends");
      step();
    }
    ensure(scheduler_.pool().available() == scheduler_.pool().size(), "a page leaked");
    ensure(scheduler_.states().available() == scheduler_.states().size(), "a state leaked");
  }

 private:
  struct Slot {
    RandomKey context{};
    Version version = -1;
  };

  Slot& slot(const Batch& batch, const Span& span, int position) {
    return slots_.at(slot_of(span, batch.pages.data(), position));
  }

  static const Span& span_ending_at(const Batch& batch, int row) {
    const auto span =
        std::ranges::find(batch.spans, row + 1, [](const Span& s) { return s.first_row + s.rows; });
    ensure(span != batch.spans.end(), "a head row is not the last of its span");
    return *span;
  }

  void check_limits(const Batch& batch) const {
    const Scheduler::Limits& limits = scheduler_.limits();
    ensure(!batch.spans.empty(), "there is work, but none was scheduled");
    ensure(std::ssize(batch.tokens) <= limits.rows && std::ssize(batch.spans) <= limits.sequences &&
               std::ssize(batch.head_rows) <= limits.sequences + Scheduler::kMaxFollowers,
           "the batch is too large");
  }

  void compute(const Schedule& schedule) {
    const Batch& batch = schedule.batch;
    for (const PageCopy& copy : schedule.copies) {
      std::copy_n(&slots_.at(Index{copy.from} * kPageTokens), copy.tokens,
                  &slots_.at(Index{copy.to} * kPageTokens));
    }
    for (const StateCopy& copy : schedule.state_copies) states_.at(copy.to) = states_.at(copy.from);
    for (const Span& span : batch.spans) {
      RandomKey context = span.start == 0 ? RandomKey() : slot(batch, span, span.start - 1).context;
      ensure(states_.empty() || span.start == 0 || states_.at(span.state).bits() == context.bits(),
             "a state holds other tokens");
      for (int row = 0; row < span.rows; ++row) {
        context = context.child(batch.tokens[span.first_row + row]);
        slot(batch, span, span.start + row) = {context, version_};
      }
      if (!states_.empty()) states_.at(span.state) = context;
    }
  }

  void check_context(const Batch& batch, int row, const Sequence& sequence) {
    const Span& span = span_ending_at(batch, row);
    ensure(span.start + span.rows == sequence.length(), "a draw from the wrong position");
    RandomKey context;
    for (int position = 0; position < sequence.length(); ++position) {
      context = context.child(sequence.rollout.tokens[position]);
      if (slot(batch, span, position).context.bits() != context.bits())
        ensure(false, "a page holds other tokens");
    }
  }

  void draw(const Batch& batch, std::size_t row, Sequence& sequence) {
    const Span& span = span_ending_at(batch, batch.head_rows[row]);
    Version oldest = version_;
    for (int position = 0; position < sequence.length(); ++position) {
      oldest = std::min(oldest, slot(batch, span, position).version);
    }
    ensure(sequence.context_version == oldest, "the context's version is misreported");
    ensure(oldest >= oldest_allowed_, "a page outlived an update that was to recompute it");
    mixed_draws_ += oldest < version_ ? 1 : 0;
    sequence.rollout.tokens.push_back(dice_.between(0, 1));
    if (--live_.at(sequence.id) > 0) return;
    live_.erase(sequence.id);
    scheduler_.retire(sequence);
  }

  Dice dice_;
  Scheduler scheduler_;
  std::vector<Slot> slots_;
  std::vector<RandomKey> states_;
  std::map<SampleId, int> live_;  ///< The tokens that each has yet to draw.
  SampleId next_id_ = 0;
  Version version_ = 0;
  Version oldest_allowed_ = 0;
  int mixed_draws_ = 0;
};

void check_random_histories(bool has_states) {
  Index preemptions = 0;
  Index cached_tokens = 0;
  Index mixed_draws = 0;
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed, has_states);
    Dice& dice = simulation.dice();
    for (int step = 0; step < 200; ++step) {
      if (dice.chance(0.05)) simulation.update_weights(dice.chance(0.3));
      if (simulation.live() < 20 && dice.chance(0.3)) simulation.submit(dice.chance(0.1));
      if (simulation.live() > 0 && dice.chance(0.1)) simulation.cancel_one();
      if (dice.chance(0.005)) simulation.resize(simulation.scheduler().limits());
      if (simulation.live() == 0) continue;
      ASSERT_NO_THROW(simulation.step());
    }
    ASSERT_NO_THROW(simulation.drain());
    preemptions += simulation.scheduler().counters().preemptions;
    cached_tokens += simulation.scheduler().counters().cached_tokens;
    mixed_draws += simulation.mixed_draws();
  }
  EXPECT_GT(preemptions, 100);
  EXPECT_GT(cached_tokens, 100 * kPageTokens);
  EXPECT_GT(mixed_draws, 100);
}

TEST(SchedulerTest, EveryDrawSeesItsOwnContextAndNoPageLeaks) { check_random_histories(false); }
TEST(SchedulerTest, EverySpanGoesOnFromItsOwnStateAndNoStateLeaks) { check_random_histories(true); }

TEST(SchedulerTest, TheOldestSequenceWaitsForNothingButItsOwnPrefill) {
  for (int seed = 0; seed < 50; ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed);
    const Index longest_wait =
        ceil_div(kLongestPrompt + kLongestResponse, simulation.scheduler().limits().rows);
    for (int step = 0, waited = 0; step < 300; ++step) {
      while (simulation.live() < 30) simulation.submit(false);
      if (simulation.dice().chance(0.05)) simulation.update_weights(false);
      const auto before = simulation.oldest();
      ASSERT_NO_THROW(simulation.step());
      waited = simulation.live() > 0 && simulation.oldest() == before ? waited + 1 : 0;
      ASSERT_LT(waited, longest_wait);
    }
  }
}

}  // namespace
}  // namespace halfbyte::test
