#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "engine/learner.h"
#include "rl/loop.h"
#include "rl/statistics.h"
#include "tools/bench/bench.h"
#include "tools/bench/measure.h"

namespace halfbyte::bench {
namespace {

/// Two for each multiply-add, with causal attention at half of the full square. Backward has two products for
/// each of forward's, and for a frozen weight one.
double training_flops(const Model& model, double sequences, double length) {
  const ModelConfig& config = model.config;
  double weights = 0;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (!model.parameters.is_multiplied(id) && parameter.role != Role::kAdapter) continue;
    weights += static_cast<double>(parameter.rows * parameter.cols) * parameter.active_experts *
               (parameter.is_trainable ? 3 : 2);
  }
  return 2 * sequences * length * (weights + 6 * config.attention_work(length / 2));
}

}  // namespace

Metrics train(Engine& engine, int sequences, int length) {
  std::vector<Tokens> prompts;
  std::vector<Tokens> completions;
  for (int index = 0; index < sequences; ++index) {
    prompts.push_back({index});
    completions.push_back(random_tokens(RandomKey(index), length, engine.model().config.vocabulary));
  }
  const double learning_rate = engine.model().has_adapters() ? 1e-4 : 1e-5;
  EngineLearner learner(engine);
  // While B is zero, half of an adapter's gradients are too.
  if (engine.model().has_adapters()) learner.supervise(prompts, completions, learning_rate);
  double loss = 0;
  const double seconds =
      median_seconds(engine.backend(), [&] { loss = learner.accumulate_likelihood(prompts, completions); });
  const double expert_load = engine.scorer().expert_load();

  // The gradient is right only if a small step along it lowers the loss.
  const Stopwatch watch;
  learner.update(learning_rate);
  engine.backend().synchronize();
  const double update_seconds = watch.seconds();
  double loss_after = learner.accumulate_likelihood(prompts, completions);
  // Any update draws the rounding afresh, which on a few tokens can outweigh so small a step.
  for (const double factor : {4.0, 16.0}) {
    if (loss_after < loss) break;
    learner.update(factor * learning_rate);
    loss_after = learner.accumulate_likelihood(prompts, completions);
  }
  ensure(loss_after < loss, "an update took the loss from ", loss, " to ", loss_after);
  return {{"tokens", sequences * length},
          {"loss", loss},
          {"loss_after_update", loss_after},
          {"expert_load", expert_load},
          {"flops", training_flops(engine.model(), sequences, length)},
          {"seconds", seconds},
          {"update_seconds", update_seconds},
          {"tokens_per_second", sequences * length / seconds}};
}

std::vector<Metrics> loop(Engine& engine, const Load& load, int steps) {
  const Settings& settings = engine.settings();
  const RandomKey key(settings.rl.seed);
  make_adapters_count(engine);
  RlLoop loop(engine, {.prompts = Index{settings.rl.prompts} * (steps + settings.rl.max_staleness + 1),
                       .longest_prompt = load.prompt_tokens});
  std::vector<Metrics> rows;
  while (std::ssize(rows) < std::min(steps, settings.rl.steps)) {
    Events events = loop.step();
    for (const PromptWanted& wanted : events.wanted) {
      const RandomKey own = key.child(wanted.ticket);
      std::vector<int> lengths;
      for (int sample = 0; sample < settings.rl.group; ++sample) {
        const double length = load.median_length * std::exp(load.sigma * own.child(sample).normal());
        lengths.push_back(
            static_cast<int>(std::clamp<double>(std::round(length), 1, settings.sampling.max_tokens)));
      }
      loop.episodes().begin_all(
          wanted.ticket,
          random_tokens(own.child(settings.rl.group), load.prompt_tokens, engine.model().config.vocabulary),
          lengths);
    }
    // Rewards alternate, so that every rollout has a gradient.
    for (const Turn& turn : events.turns) loop.episodes().finish(turn.ticket, turn.sample, turn.sample % 2);
    if (events.update) rows.push_back(std::move(*events.update));
  }
  return rows;
}

Metrics summarize_loop(const std::vector<Metrics>& steps, int skipped) {
  std::map<std::string, Tally> all;
  std::map<std::string, Tally> timed;
  for (int step = 0; step < std::ssize(steps); ++step) {
    for (const auto& [name, value] : steps[step]) {
      if (name != "logprob_diff_max" || steps[step].at("tokens_checked") > 0) all[name].add(value);
      if (step >= skipped) timed[name].add(value);
    }
  }
  const auto rate = [&](const char* count, const char* time) {
    return timed[count].sum() / timed[time].sum();
  };
  return {{"steps", timed["seconds"].count()},
          {"tokens_checked", all["tokens_checked"].sum()},
          {"logprob_diff_max", all["logprob_diff_max"].most()},
          {"staleness_mean", timed["staleness_mean"].mean()},
          {"staleness_max", all["staleness_max"].most()},
          {"length_max", all["length_max"].most()},
          {"preemptions", timed["preemptions"].sum()},
          {"step_seconds", timed["seconds"].mean()},
          {"sampling_tokens_per_second", rate("tokens_sampled", "seconds_sampling")},
          {"training_tokens_per_second", rate("tokens", "seconds_training")},
          {"tokens_per_second", rate("tokens", "seconds")}};
}

}  // namespace halfbyte::bench
