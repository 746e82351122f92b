#pragma once

#include "rl/episodes.h"

namespace halfbyte {

/// Samples every prompt once, in order, and trains nothing. It may share its source with an `RlLoop` that is
/// between steps.
class Evaluation final : public EpisodeLoop {
 public:
  Evaluation(RolloutSource& source, const ModelConfig& config, const Curriculum& curriculum,
             const SamplingSettings& sampling, int samples, std::int64_t seed);

  /// A group's ticket is its prompt's index.
  Events step() override;
  Episodes& episodes() override { return episodes_; }

 private:
  RolloutSource& source_;
  Episodes episodes_;
  RandomKey key_;
  std::int64_t prompts_;
  int samples_;
  std::int64_t opened_ = 0;
  std::int64_t finished_ = 0;
};

}  // namespace halfbyte
