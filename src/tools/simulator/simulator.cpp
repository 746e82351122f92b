#include "tools/simulator/simulator.h"

#include <algorithm>
#include <array>
#include <exception>
#include <future>
#include <optional>
#include <utility>

#include "core/check.h"
#include "rl/statistics.h"
#include "tools/simulator/stability.h"

namespace halfbyte::simulator {
namespace {

constexpr std::array kPresets = {"bf16", "mxfp8", "nvfp4", "nvfp4-baseline"};
constexpr std::array kBounds = {0, 1, 2, 3, 4, 6, 8, 12, 16};
constexpr std::array kSyncIntervals = {1, 2, 4};
constexpr double kMostExploredRollouts = 1e8;
constexpr double kNearlyAsFast = 0.99;

/// Tokens a second of synchronous BF16 on the same GPUs; NaN if that does not fit on them.
double reference_speed(Scenario scenario) {
  scenario.settings.recipe = Recipe::named("bf16");
  scenario.settings.rl.max_staleness = 0;
  scenario.settings.rl.sync_every = 1;
  const Model model = scenario.model();
  try {
    return run(scenario, model, Placement(scenario, model)).tokens_per_second();
  } catch (const InputError&) {
    return kNoValue;
  }
}

std::vector<Settings> grid(const Settings& own, Freedom freedom) {
  std::vector<Settings> all = {own};
  const auto vary = [&](bool is_free, const auto& values, const auto& assign) {
    if (!is_free) return;
    for (Settings settings : std::exchange(all, {})) {
      for (const auto& value : values) {
        assign(settings, value);
        all.push_back(settings);
      }
    }
  };
  vary(freedom.recipe, kPresets, [](Settings& to, const char* name) { to.recipe = Recipe::named(name); });
  vary(freedom.max_staleness, kBounds, [](Settings& to, int bound) { to.rl.max_staleness = bound; });
  vary(freedom.sync_every, kSyncIntervals, [](Settings& to, int steps) { to.rl.sync_every = steps; });
  std::erase_if(all, [](const Settings& one) { return one.rl.sync_every > one.rl.max_staleness + 1; });
  return all;
}

void rank(std::vector<Candidate>& candidates) {
  double top_speed = 0;
  for (Candidate& candidate : candidates) {
    if (!candidate.is_stable) continue;
    top_speed = std::max(top_speed, candidate.tokens_per_second);
    candidate.is_on_frontier = std::ranges::none_of(candidates, [&](const Candidate& other) {
      return other.tokens_per_second > candidate.tokens_per_second && other.drift <= candidate.drift;
    });
  }
  Candidate* best = nullptr;
  for (Candidate& candidate : candidates) {
    if (!candidate.is_on_frontier || candidate.tokens_per_second < kNearlyAsFast * top_speed) continue;
    if (best == nullptr || candidate.drift < best->drift) best = &candidate;
  }
  if (best != nullptr) best->is_best = true;
}

}  // namespace

Outcome simulate(const Scenario& scenario) {
  scenario.check();
  std::future<double> reference = std::async(std::launch::async, reference_speed, scenario);
  const Model model = scenario.model();
  const Placement placement(scenario, model);
  const Run timing = run(scenario, model, placement);
  const Stability stability(model, timing, scenario.settings.rl.seed);

  Outcome outcome{.totals = {}, .history = {}, .timeline = timing.timeline};
  Tally staleness;
  double staleness_max = 0;
  double training_seconds = 0;
  double spikes = 0;
  for (std::size_t index = 0; index < timing.steps.size(); ++index) {
    const Step& step = timing.steps[index];
    const Health& health = stability.steps[index];
    staleness.add(step.staleness_mean);
    staleness_max = std::max<double>(staleness_max, step.staleness_max);
    training_seconds += step.trained - step.start;
    spikes += health.has_spike ? 1 : 0;
    outcome.history.push_back({{"seconds", step.end - (index > 0 ? timing.steps[index - 1].end : 0)},
                               {"start", step.start},
                               {"trained", step.trained},
                               {"end", step.end},
                               {"syncs", step.syncs ? 1 : 0},
                               {"tokens", step.tokens},
                               {"staleness_mean", step.staleness_mean},
                               {"mismatch", health.mismatch},
                               {"drift", health.drift},
                               {"reward", health.reward},
                               {"grad_spike", health.has_spike ? 1 : 0}});
  }
  const Setup& setup = scenario.setup;
  const double seconds = timing.seconds();
  const double busy_seconds = timing.sampling_seconds + training_seconds * setup.trainers;
  outcome.totals = {
      {"steps", staleness.count()},
      {"seconds", seconds},
      {"step_seconds", seconds / staleness.count()},
      {"tokens_per_second", timing.tokens_per_second()},
      {"speedup", timing.tokens_per_second() / reference.get()},
      {"utilization", std::min(1.0, busy_seconds / seconds / (setup.samplers + setup.trainers))},
      {"sampler_utilization", timing.sampling_seconds / seconds / std::max(setup.samplers, 1)},
      {"trainer_utilization", training_seconds / seconds},
      {"staleness_mean", staleness.mean()},
      {"staleness_max", staleness_max},
      {"kv_tokens", placement.kv_tokens},
      {"shards_gradients", placement.shards_gradients ? 1 : 0},
      {"preemptions", timing.preemptions},
      {"groups_dropped", timing.dropped_groups},
      {"quantization_mismatch", stability.quantization},
      {"gradient_spikes", spikes},
      {"drift", stability.peak_drift},
      {"reward", stability.steps.back().reward},
      {"stable", stability.is_stable() ? 1 : 0}};
  return outcome;
}

std::vector<Candidate> explore(const Scenario& scenario, Freedom freedom) {
  scenario.check();
  const std::vector<Settings> all = grid(scenario.settings, freedom);
  const double rollouts = scenario.rollouts() * static_cast<double>(all.size());
  require(rollouts <= kMostExploredRollouts, "a search of ", all.size(), " settings is ", rollouts,
          " rollouts, and the simulator takes at most ", kMostExploredRollouts, "; lower --steps");

  const double reference = reference_speed(scenario);
  std::vector<Candidate> candidates;
  std::exception_ptr refusal;
  std::optional<Placement> placement;
  std::optional<std::string> preset;
  for (const Settings& settings : all) {
    // A recipe's first setting takes the least memory, and a refusal is slow to word.
    const bool is_first = std::exchange(preset, settings.recipe.preset) != settings.recipe.preset;
    if (!is_first && !placement) continue;
    if (is_first) placement.reset();
    const Scenario own{scenario.config, settings, scenario.setup};
    try {
      own.check();
      const Model model = own.model();
      if (!placement || own.takes_turns()) placement = Placement(own, model);
      const Run timing = run(own, model, *placement);
      const Stability stability(model, timing, settings.rl.seed);
      const double speed = timing.tokens_per_second();
      candidates.push_back({settings, speed, speed / reference, stability.peak_drift, stability.is_stable()});
    } catch (const InputError&) {
      refusal = std::current_exception();
    }
  }
  if (candidates.empty() && refusal) std::rethrow_exception(refusal);
  rank(candidates);
  return candidates;
}

}  // namespace halfbyte::simulator
