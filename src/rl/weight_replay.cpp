#include "rl/weight_replay.h"

#include <set>

#include "settings/checks.h"

namespace halfbyte {
namespace {

constexpr Version kNoVersion = -1;

}  // namespace

WeightReplay::WeightReplay(Engine& engine) : current_(engine.weights()) {
  for (int slot = 0; slot < replayed_versions(engine.settings()); ++slot) {
    kept_.push_back(std::make_unique<Weights>(engine.backend(), engine.trainer_model(), current_));
    kept_.back()->set_version(kNoVersion);
  }
}

void WeightReplay::keep_current() {
  if (!kept_.empty()) kept_[current_.version() % kept_.size()]->copy_from(current_);
}

const Weights* WeightReplay::find(Version version) const {
  if (kept_.empty() || version >= current_.version()) return nullptr;
  const Weights& slot = *kept_[version % kept_.size()];
  return slot.version() == version ? &slot : nullptr;
}

Version WeightReplay::version_for(const TokenRecord& record) const {
  return find(record.version) != nullptr ? record.version : current_.version();
}

Rollout WeightReplay::part_for(const Rollout& rollout, Version version) const {
  Rollout part = rollout;
  for (TokenRecord& record : part.records) record.in_loss &= version_for(record) == version;
  while (!part.records.empty() && !part.records.back().in_loss) {
    part.records.pop_back();
    part.tokens.pop_back();
  }
  return part;
}

std::vector<Scores> WeightReplay::backward(EngineLearner& learner, Scorer::Rollouts rollouts,
                                           const std::vector<bool>& has_gradient, double temperature,
                                           const TokenGradient& gradient) const {
  if (kept_.empty()) return learner.backward(rollouts, has_gradient, temperature, gradient);
  std::set versions = {current_.version()};
  std::vector<Scores> scores;
  for (const Rollout* rollout : rollouts) {
    for (const TokenRecord& record : rollout->records) versions.insert(version_for(record));
    const std::vector<float> zeros(rollout->records.size());
    scores.push_back({zeros, zeros, {}});
  }
  for (const Version version : versions) {
    std::vector<Rollout> parts;
    for (const Rollout* rollout : rollouts) parts.push_back(part_for(*rollout, version));
    const std::vector<Scores> scored =
        learner.backward(addresses_of(parts), has_gradient, temperature, gradient, nullptr, find(version));
    for (std::size_t index = 0; index < parts.size(); ++index) {
      for (std::size_t token = 0; token < parts[index].records.size(); ++token) {
        if (!parts[index].records[token].in_loss) continue;
        scores[index].log_probs[token] = scored[index].log_probs[token];
        scores[index].entropies[token] = scored[index].entropies[token];
      }
    }
  }
  return scores;
}

}  // namespace halfbyte
