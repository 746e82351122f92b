#include "rl/supervision.h"

#include "core/check.h"
#include "engine/weight_sizes.h"
#include "rl/trainer.h"

namespace halfbyte {

Rollout rollout_of(const Demonstration& demonstration, const ModelConfig& config) {
  const auto& [tokens, ranges] = demonstration;
  config.check_tokens(tokens, "a demonstration");
  require(std::ssize(tokens) <= config.max_positions, "a demonstration has ", tokens.size(),
          " tokens, beyond the model's context of ", config.max_positions);
  require(!ranges.empty(), "a demonstration has no token in the loss");
  Rollout rollout{.tokens = tokens, .records = {}, .routes = {}, .finish = Finish::kEndToken};
  const int start = ranges.front().first;
  int earliest = 1;  // Nothing predicts the first token.
  for (const auto& [first, end] : ranges) {
    require(earliest <= first && first < end && end <= std::ssize(tokens), "a demonstration of ",
            tokens.size(), " tokens cannot have those from ", first, " to ", end, " in the loss");
    rollout.records.resize(first - start, {.context_version = kUncheckable, .in_loss = false});
    rollout.records.resize(end - start, {.context_version = kUncheckable});
    earliest = end;
  }
  rollout.tokens.resize(earliest);
  return rollout;
}

Supervision::Supervision(Engine& engine, const std::optional<Origin>& teacher) : engine_(engine) {
  if (!teacher) return;
  if (engine.backend().is_gpu()) teacher->config.check_gpu_shapes();
  teacher_ = std::make_unique<Teacher>(engine.backend(),
                                       Teacher::model_for(teacher->config, engine.settings().recipe));
  teacher_->load(*teacher->open(teacher_->model()));
}

Index Supervision::measure(const ModelConfig& teacher, const Settings& settings, Capacity capacity,
                           int longest_prompt) {
  const Model model = Teacher::model_for(teacher, settings.recipe);
  // Planned alone, it gets the largest batch that the student's plan may choose.
  const EngineSettings engine =
      plan_memory(model, settings, Purpose::kInference, capacity, longest_prompt).engine;
  const Index longest = longest_rollout(settings, teacher, longest_prompt);
  const Index total = Index{settings.rl.prompts} * settings.rl.group * longest;
  return weight_bytes(model) + Weights::measure_staging(model) +
         Scorer::measure(model, engine, capacity.is_gpu,
                         Scorer::sizes_for(engine, false, false, total, longest));
}

TokenLoss Supervision::loss(const Scores& scores, std::size_t token) const {
  return {.value = teacher_ ? scores.kls[token] : -scores.log_probs[token], .gradient = slope()};
}

std::vector<double> Supervision::evaluate(const std::vector<Demonstration>& demonstrations) const {
  std::vector<Rollout> rollouts;
  for (const Demonstration& each : demonstrations)
    rollouts.push_back(rollout_of(each, engine_.model().config));
  std::vector<double> sums;
  for (const Scores& scores : engine_.scorer().score(addresses_of(rollouts), 1, {}, teacher())) {
    double& sum = sums.emplace_back();
    for (std::size_t token = 0; token < scores.log_probs.size(); ++token) sum += loss(scores, token).value;
  }
  return sums;
}

}  // namespace halfbyte
