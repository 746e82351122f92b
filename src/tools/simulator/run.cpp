#include "tools/simulator/run.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <map>
#include <queue>
#include <unordered_map>
#include <utility>

#include "core/check.h"
#include "core/random.h"
#include "rl/coordinator.h"
#include "settings/checks.h"
#include "tools/simulator/sampler.h"

namespace halfbyte::simulator {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr Index kTimelineBars = 2000;

/// Samplers by some key, least first.
template <typename Key>
using Queue = std::priority_queue<std::pair<Key, int>, std::vector<std::pair<Key, int>>, std::greater<>>;

/// A group between its admission and its step.
struct Flight {
  int sampler = 0;
  Version admitted_under = 0;
  std::vector<int> lengths{};
  std::vector<int> replayed{};  ///< How far each response had come at each change of weights.
  int finished = 0;
  Index version_sum = 0;
  Version oldest = std::numeric_limits<Version>::max();
};

class Simulation {
 public:
  Simulation(const Scenario& scenario, const Model& model, const Placement& placement)
      : scenario_(scenario),
        rl_(scenario.settings.rl),
        costs_(scenario, model, placement),
        coordinator_({rl_.steps, rl_.prompts, rl_.max_staleness, rl_.at_bound}, {}),
        samplers_(std::max(scenario.setup.samplers, 1), SimulatedSampler(scenario, placement, costs_)) {
    const Index rollouts = Index{rl_.prompts} * rl_.group * (kTimelineSteps + rl_.max_staleness);
    const Index samplers = std::ssize(samplers_);
    timeline_stride_ =
        ceil_div(rollouts * std::min<Index>(samplers, kTimelineSamplers), samplers * kTimelineBars);
  }

  Run finish() {
    restart_samplers();
    while (!coordinator_.is_done() || is_training()) {
      if (!changes_.empty() && changes_.top().first < trainer_event_) {
        change_batch();
      } else {
        ensure(is_training(), "the simulation has stalled at step ", coordinator_.step());
        now_ = trainer_event_;
        is_syncing_ ? end_step() : publish();
      }
    }
    for (const SimulatedSampler& sampler : samplers_) {
      run_.sampling_seconds += sampler.busy_seconds();
      run_.preemptions += sampler.preemptions();
    }
    return std::move(run_);
  }

 private:
  bool is_training() const { return trainer_event_ != kNever; }

  /// A sampler has reached the step at which a response ends or its cache is full.
  void change_batch() {
    const auto [time, index] = changes_.top();
    changes_.pop();
    now_ = std::max(now_, time);
    finished_.clear();
    samplers_[index].run(finished_);
    bool has_new_group = false;
    for (const Response& response : finished_) has_new_group |= collect(response, index);
    if (has_new_group && !is_training() && start_step()) return;
    while (admit(index)) {
    }
    schedule(index);
  }

  /// Returns whether it completes its group.
  bool collect(const Response& response, int sampler) {
    if (sampler < kTimelineSamplers && RandomKey(response.ticket).bits() % timeline_stride_ == 0 &&
        (std::ssize(run_.steps) < kTimelineSteps || response.start < run_.steps[kTimelineSteps - 1].end)) {
      run_.timeline.push_back({sampler, response.start, now_});
    }
    Flight& flight = flights_.at(response.ticket);
    flight.version_sum += response.version_sum;
    flight.oldest = std::min(flight.oldest, response.first_version);
    if (++flight.finished < rl_.group) return false;
    coordinator_.mark_ready(response.ticket);
    forget_unfinished(flight);
    return true;
  }

  void forget_unfinished(const Flight& flight) {
    if (--unfinished_[flight.admitted_under] == 0) unfinished_.erase(flight.admitted_under);
  }

  /// As in `RlLoop`, a group starts only when its sampler has room.
  bool admit(int index) {
    SimulatedSampler& sampler = samplers_[index];
    if (sampler.load() >= scenario_.settings.engine.max_sequences) return false;
    const std::optional<Ticket> ticket = coordinator_.admit(sampler_version_);
    if (!ticket) return false;
    Flight& flight = flights_[*ticket] = {index, sampler_version_};
    for (int sample = 0; sample < rl_.group; ++sample) {
      sampler.add(*ticket, flight.lengths.emplace_back(scenario_.response_length(*ticket, sample)));
    }
    ++unfinished_[sampler_version_];
    return true;
  }

  void schedule(int index) {
    if (const double time = samplers_[index].schedule(); time != kNever) changes_.emplace(time, index);
  }

  void interrupt_samplers(double resume) {
    for (SimulatedSampler& sampler : samplers_) sampler.interrupt(now_, resume);
    changes_ = {};
  }

  /// Each new group goes to the sampler with the least to do.
  void restart_samplers() {
    Queue<int> loads;
    for (int index = 0; index < std::ssize(samplers_); ++index) loads.emplace(samplers_[index].load(), index);
    while (admit(loads.top().second)) {
      const int index = loads.top().second;
      loads.pop();
      loads.emplace(samplers_[index].load(), index);
    }
    for (int index = 0; index < std::ssize(samplers_); ++index) schedule(index);
  }

  /// Spares the coordinator a sort of every ready group, each time that one more joins them in waiting.
  bool waits_for_straggler() const {
    return rl_.at_bound == AtBound::kWait && !unfinished_.empty() &&
           unfinished_.begin()->first + rl_.max_staleness <= coordinator_.step();
  }

  /// Trains the next batch, if there is one. Returns whether that has interrupted the samplers.
  bool start_step() {
    if (coordinator_.is_done() || waits_for_straggler()) return false;
    const Version version = coordinator_.step();
    const std::optional<Coordinator::Choice> choice = coordinator_.take_batch();
    if (!choice) return false;

    Step step{.start = now_, .syncs = (version + 1) % rl_.sync_every == 0};
    std::vector<int> lengths;
    std::vector<int> replayed;
    double version_sum = 0;
    for (const Ticket ticket : choice->batch) {
      const Flight flight = std::move(flights_.extract(ticket).mapped());
      lengths.insert(lengths.end(), flight.lengths.begin(), flight.lengths.end());
      replayed.insert(replayed.end(), flight.replayed.begin(), flight.replayed.end());
      version_sum += static_cast<double>(flight.version_sum);
      step.staleness_max = std::max(step.staleness_max, version - flight.oldest);
    }
    for (const int length : lengths) step.tokens += length;
    step.staleness_mean = version - version_sum / step.tokens;
    lengths.insert(lengths.end(), replayed.begin(), replayed.end());
    step.trained = now_ + costs_.gradient(lengths, rl_.group) + costs_.update();
    step.end = step.trained + (step.syncs ? costs_.sync() : 0);
    run_.steps.push_back(step);
    trainer_event_ = step.trained;

    if (!scenario_.takes_turns() && choice->expired.empty()) return false;
    interrupt_samplers(scenario_.takes_turns() ? step.end : now_);
    for (const Ticket ticket : choice->expired) drop(ticket);
    if (!scenario_.takes_turns()) restart_samplers();
    return true;
  }

  void drop(Ticket ticket) {
    const Flight flight = std::move(flights_.extract(ticket).mapped());
    if (flight.finished < rl_.group) forget_unfinished(flight);
    samplers_[flight.sampler].cancel(ticket);
    ++run_.dropped_groups;
  }

  /// The samplers' weights are overwritten, so they stand still while new ones arrive.
  void publish() {
    const Step& step = run_.steps.back();
    is_syncing_ = true;
    trainer_event_ = step.end;
    if (!step.syncs) return;
    interrupt_samplers(step.end);
    sampler_version_ = coordinator_.step();
    const bool recomputes = kv_on_update_of(scenario_.settings) == KvOnUpdate::kRecompute;
    for (SimulatedSampler& sampler : samplers_) {
      for (const Response& response : sampler.set_version(sampler_version_, recomputes)) {
        if (scenario_.settings.algorithm.replay_weights && response.drawn > 0)
          flights_.at(response.ticket).replayed.push_back(response.drawn);
      }
    }
  }

  void end_step() {
    const bool samplers_stand_still = run_.steps.back().syncs || scenario_.takes_turns();
    is_syncing_ = false;
    trainer_event_ = kNever;
    if (!start_step() && samplers_stand_still) restart_samplers();
  }

  const Scenario& scenario_;
  const RlSettings& rl_;
  Costs costs_;
  Coordinator coordinator_;
  std::vector<SimulatedSampler> samplers_;
  Version sampler_version_ = 0;
  std::unordered_map<Ticket, Flight> flights_;
  std::map<Version, int> unfinished_;  ///< Groups, by the version that they were admitted under.

  double now_ = 0;
  Queue<double> changes_;
  double trainer_event_ = kNever;
  bool is_syncing_ = false;

  std::vector<Response> finished_;
  Index timeline_stride_ = 1;
  Run run_;
};

}  // namespace

double Run::tokens_per_second() const {
  double tokens = 0;
  for (const Step& step : steps) tokens += step.tokens;
  return tokens / seconds();
}

Run run(const Scenario& scenario, const Model& model, const Placement& placement) {
  return Simulation(scenario, model, placement).finish();
}

}  // namespace halfbyte::simulator
