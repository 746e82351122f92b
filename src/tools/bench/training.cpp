#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "rl/loop.h"
#include "tools/bench/bench.h"
#include "tools/bench/measure.h"

namespace halfbyte::bench {
namespace {

/// Two for each multiply-add of a forward pass, with causal attention at half of the full square.
double forward_flops(const Model& model, double sequences, double length) {
  const ModelConfig& config = model.config;
  double weights = 0;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (model.parameters.is_multiplied(id))
      weights += static_cast<double>(parameter.rows * parameter.cols) * parameter.active_experts;
  }
  return 2 * sequences * length *
         (weights + length * config.attention_shape().query_width() * config.depth());
}

}  // namespace

Metrics train(Engine& engine, int sequences, int length) {
  std::vector<Tokens> prompts;
  std::vector<Tokens> completions;
  for (int index = 0; index < sequences; ++index) {
    prompts.push_back({index});
    completions.push_back(random_tokens(RandomKey(index), length, engine.model().config.vocabulary));
  }
  double loss = 0;
  const double seconds =
      median_seconds(engine.backend(), [&] { loss = engine.accumulate_likelihood(prompts, completions); });
  const double expert_load = engine.scorer().expert_load();

  // The gradient is right only if a small step along it lowers the loss.
  constexpr double kLearningRate = 1e-5;
  const Stopwatch watch;
  engine.optimizer().step(kLearningRate);
  engine.backend().synchronize();
  const double update_seconds = watch.seconds();
  const double loss_after = engine.accumulate_likelihood(prompts, completions);
  ensure(loss_after < loss, "an update took the loss from ", loss, " to ", loss_after);
  return {{"tokens", sequences * length},
          {"loss", loss},
          {"loss_after_update", loss_after},
          {"expert_load", expert_load},
          {"flops", 3 * forward_flops(engine.model(), sequences, length)},
          {"seconds", seconds},
          {"update_seconds", update_seconds},
          {"tokens_per_second", sequences * length / seconds}};
}

std::vector<Metrics> loop(Engine& engine, const Load& load, int steps) {
  const Settings& settings = engine.settings();
  const RandomKey key(settings.rl.seed);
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

}  // namespace halfbyte::bench
