#pragma once

#include <array>

#include "rl/group.h"
#include "rl/loss.h"
#include "rl/statistics.h"

namespace halfbyte {

/// Gathers one RL step's metrics. It is plain bytes, so that a remote trainer's can travel.
class StepReport {
 public:
  /// `version` is that of the weights that the step trains.
  explicit StepReport(Version version = 0) : version_(version) {}

  void add_group(const Group& group);
  /// A token of the batch. `share` is its factor in the step's loss.
  void add_token(const TokenRecord& record, const TokenLogProbs& log_probs, const TokenLoss& loss,
                 double share);
  /// One that the trainer has scored, for the gap between its log-prob and the sampler's.
  void add_gap(const TokenLogProbs& log_probs, bool must_be_zero);
  /// A token that was drawn only to compare the sampler's log-prob with the trainer's.
  void add_probe(const TokenRecord& record, float trainer_log_prob);
  void add_update(double gradient_norm);
  void add_expert_load(double load);
  /// Merges a trainer's report into this one.
  void add(const StepReport& other);

  Metrics metrics(const Algorithm& algorithm) const;

 private:
  // clang-format off
  enum Name : std::uint8_t {
    kReward, kFailed, kDead, kLength, kTruncated,
    kStaleness, kGap, kCheckedGap, kProbed, kImportance, kEntropy, kClipped, kKl, kLoss,
    kNorm, kSkipped, kExpertLoad,
    kNames
  };
  // clang-format on

  Version version_;
  std::array<Tally, kNames> tallies_;  ///< All that is gathered, so `add` cannot miss any.
};

}  // namespace halfbyte
