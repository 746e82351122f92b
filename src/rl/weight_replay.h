#pragma once

#include <memory>
#include <vector>

#include "engine/learner.h"

namespace halfbyte {

/// Trains each token through the weights that drew it. A stale token then has the sampler's very log-prob,
/// and the gradient that a synchronous step would have taken. Only the update comes late.
class WeightReplay {
 public:
  /// Takes room for `replayed_versions` of the engine's settings. The engine must outlive it.
  explicit WeightReplay(Engine& engine);

  /// Copies the trainer's weights over the oldest that are kept. Call it before they move.
  void keep_current();

  /// The version that `backward` scores this token with: its own if that is kept, and else the current one.
  Version version_for(const TokenRecord& record) const;

  /// As the learner's, in one pass for each version. A pass takes each rollout as far as that version drew
  /// it.
  std::vector<Scores> backward(EngineLearner& learner, Scorer::Rollouts rollouts,
                               const std::vector<bool>& has_gradient, double temperature,
                               const TokenGradient& gradient) const;

 private:
  const Weights* find(Version version) const;
  /// The rollout up to its last token for `version`, with those alone in the loss. It may have none.
  Rollout part_for(const Rollout& rollout, Version version) const;

  const Weights& current_;
  std::vector<std::unique_ptr<Weights>> kept_;  ///< Version v lies at v modulo their number.
};

}  // namespace halfbyte
