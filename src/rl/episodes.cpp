#include "rl/episodes.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "rl/statistics.h"

namespace halfbyte {
namespace {

/// How long `sample` may go on when it has nothing to report.
constexpr double kSamplingSeconds = 0.02;

}  // namespace

Episodes::~Episodes() {
  for (const auto& [id, owner] : owners_) sampler_.cancel(id);
}

void Episodes::open(Ticket ticket, RandomKey key) {
  open_groups_.emplace(
      ticket, OpenGroup{{ticket, std::vector<Episode>(group_size_)}, key, std::vector<State>(group_size_)});
  ++unbegun_;
  unfinished_ += group_size_;
}

void Episodes::abandon(Ticket ticket) {
  const auto open = open_groups_.find(ticket);
  if (open == open_groups_.end()) return;
  mark_begun(open->second);
  unfinished_ -= group_size_ - std::ranges::count(open->second.states, State::kFinished);
  open_groups_.erase(open);
  std::erase_if(owners_, [&](const auto& entry) {
    if (entry.second.ticket == ticket) sampler_.cancel(entry.first);
    return entry.second.ticket == ticket;
  });
}

void Episodes::demonstrate(Ticket ticket, const std::vector<Demonstration>& demonstrations) {
  if (!open_groups_.contains(ticket)) return;
  Group group{ticket, {}};
  for (const Demonstration& each : demonstrations) group.episodes.push_back({rollout_of(each, config_)});
  abandon(ticket);
  finished_.push_back(std::move(group));
}

void Episodes::mark_begun(OpenGroup& open) {
  if (!std::exchange(open.has_begun, true)) --unbegun_;
}

Episodes::OpenGroup* Episodes::find(Ticket ticket, int sample, std::initializer_list<State> allowed,
                                    const char* verb) {
  require(sample >= 0 && sample < group_size_, "cannot ", verb, " sample ", sample, " of a group of ",
          group_size_);
  const auto open = open_groups_.find(ticket);
  if (open == open_groups_.end()) return nullptr;
  constexpr const char* kStates[] = {"has not begun", "is being sampled", "has begun", "is finished"};
  const State state = open->second.states[sample];
  require(std::ranges::count(allowed, state) > 0, "cannot ", verb, " sample ", sample, " of group ", ticket,
          ", which ", kStates[static_cast<int>(state)]);
  return &open->second;
}

void Episodes::submit(OpenGroup& open, int first, int count, Request request) {
  for (int sample = first; sample < first + count; ++sample) request.keys.push_back(open.key.child(sample));
  SampleId id = sampler_.submit(request);
  for (int sample = first; sample < first + count; ++sample) {
    owners_.emplace(id++, Owner{open.group.ticket, sample});
    open.states[sample] = State::kSampling;
  }
  mark_begun(open);
}

void Episodes::begin_all(Ticket ticket, const Tokens& prompt, const std::vector<int>& limits) {
  OpenGroup* open = nullptr;
  for (int sample = 0; sample < group_size_; ++sample)
    open = find(ticket, sample, {State::kUnbegun}, "begin");
  if (open != nullptr) submit(*open, 0, group_size_, {prompt, {}, sampling_, limits});
}

void Episodes::begin(Ticket ticket, int sample, const Tokens& prompt, int role) {
  OpenGroup* open = find(ticket, sample, {State::kUnbegun}, "begin");
  if (open == nullptr) return;
  submit(*open, sample, 1, {prompt, {}, sampling_});
  open->group.episodes[sample].role = role;
}

bool Episodes::extend(Ticket ticket, int sample, const Tokens& tokens) {
  OpenGroup* open = find(ticket, sample, {State::kBetweenTurns}, "extend");
  if (open == nullptr) return false;
  Rollout& rollout = open->group.episodes[sample].rollout;
  const Index room = std::min(sampling_.max_tokens - std::ssize(rollout.records),
                              config_.max_positions - std::ssize(rollout.tokens)) -
                     std::ssize(tokens);
  if (room <= 0) {
    rollout.finish = Finish::kLength;
    return false;
  }
  Request request{rollout.tokens, {}, sampling_};
  request.prompt.insert(request.prompt.end(), tokens.begin(), tokens.end());
  request.sampling.max_tokens = static_cast<int>(room);
  submit(*open, sample, 1, std::move(request));
  rollout.records.resize(rollout.records.size() + tokens.size(), {.in_loss = false});
  return true;
}

void Episodes::finish(Ticket ticket, int sample, double reward) {
  OpenGroup* open = find(ticket, sample, {State::kUnbegun, State::kBetweenTurns}, "finish");
  if (open == nullptr) return;
  mark_begun(*open);
  open->group.episodes[sample].reward = reward;
  open->states[sample] = State::kFinished;
  --unfinished_;
  if (std::ranges::count(open->states, State::kFinished) < group_size_) return;
  finished_.push_back(std::move(open->group));
  open_groups_.erase(ticket);
}

Index Episodes::sample(Events& events) {
  const Stopwatch watch;
  Index drawn = 0;
  collect(events.turns);
  const auto has_work = [&] { return events.turns.empty() && !owners_.empty() && sampler_.works_here(); };
  while (has_work() && watch.seconds() < kSamplingSeconds) {
    drawn += sampler_.step();
    collect(events.turns);
  }
  events.idle = events.turns.empty() && !has_work();
  return drawn;
}

void Episodes::collect(std::vector<Turn>& turns) {
  std::vector<SampleId> ended;
  for (const auto& [id, rollout] : sampler_.finished()) {
    if (owners_.contains(id)) ended.push_back(id);
  }
  for (const SampleId id : ended) {
    const auto [ticket, sample] = owners_.extract(id).mapped();
    Rollout turn = *sampler_.take(id);  // NOLINT(*-unchecked-optional-access): it has finished.
    turns.push_back({ticket, sample, {turn.response().begin(), turn.response().end()}, turn.finish});
    OpenGroup& open = open_groups_.at(ticket);
    open.states[sample] = State::kBetweenTurns;
    merge(open.group.episodes[sample].rollout, std::move(turn));
  }
}

/// A later turn is sampled as a new request whose prompt is everything so far.
void Episodes::merge(Rollout& whole, Rollout turn) {
  // Newer weights may have routed the earlier turns otherwise. Those turns keep the routes that they were
  // drawn under, so replay gives this turn a context that the sampler never saw.
  if (!std::equal(whole.routes.begin(), whole.routes.end(), turn.routes.begin())) {
    std::ranges::copy(whole.routes, turn.routes.begin());
    for (TokenRecord& record : turn.records) record.context_version = kUncheckable;
  }
  turn.records.insert(turn.records.begin(), whole.records.begin(), whole.records.end());
  whole = std::move(turn);
}

}  // namespace halfbyte
