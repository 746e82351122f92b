#include "rl/step_report.h"

#include "rl/advantages.h"

namespace halfbyte {
namespace {

double one_if(bool condition) { return condition ? 1 : 0; }

}  // namespace

void StepReport::add_group(const Group& group) {
  tallies_[kDead].add(one_if(is_dead(group)));
  for (const Episode& episode : group.episodes) {
    if (episode.rollout.records.empty()) continue;
    tallies_[kFailed].add(one_if(!episode.counts()));
    if (episode.counts()) tallies_[kReward].add(episode.reward);
    tallies_[kLength].add(static_cast<double>(episode.rollout.records.size()));
    tallies_[kTruncated].add(one_if(episode.rollout.finish == Finish::kLength));
  }
}

void StepReport::add_token(const TokenRecord& record, const TokenLogProbs& log_probs, const TokenLoss& loss,
                           double share) {
  tallies_[kStaleness].add(version_ - record.version);
  tallies_[kEntropy].add(record.entropy);
  tallies_[kClipped].add(one_if(loss.is_clipped));
  if (log_probs.reference) tallies_[kKl].add(loss.kl);
  tallies_[kLoss].add(share * loss.value);
}

void StepReport::add_gap(const TokenLogProbs& log_probs, bool must_be_zero) {
  const double gap = std::abs(log_probs.old - log_probs.sampled);
  tallies_[kGap].add(gap);
  if (must_be_zero) tallies_[kCheckedGap].add(gap);
  tallies_[kImportance].add(std::exp(log_probs.old - log_probs.sampled));
}

void StepReport::add_probe(const TokenRecord& record, float trainer_log_prob) {
  tallies_[kCheckedGap].add(std::abs(double{trainer_log_prob} - record.log_prob));
  tallies_[kProbed].add(1);
}

void StepReport::add_update(double gradient_norm) {
  tallies_[kNorm].add(gradient_norm);
  tallies_[kSkipped].add(one_if(!std::isfinite(gradient_norm)));
}

void StepReport::add_expert_load(double load) {
  if (!std::isnan(load)) tallies_[kExpertLoad].add(load);
}

void StepReport::add(const StepReport& other) {
  for (std::size_t name = 0; name < kNames; ++name) tallies_[name].add(other.tallies_[name]);
}

Metrics StepReport::metrics(const Algorithm& algorithm) const {
  return {{"step", version_ + 1},
          {"reward", tallies_[kReward].mean()},
          {"rewards_failed", tallies_[kFailed].sum()},
          {"dead_groups", tallies_[kDead].sum()},
          {"length_mean", tallies_[kLength].mean()},
          {"length_max", tallies_[kLength].most()},
          {"truncated_fraction", tallies_[kTruncated].mean()},
          {"tokens", tallies_[kStaleness].count()},
          {"staleness_mean", tallies_[kStaleness].mean()},
          {"staleness_max", tallies_[kStaleness].most()},
          {"tokens_checked", tallies_[kCheckedGap].count()},
          {"tokens_probed", tallies_[kProbed].count()},
          {"logprob_diff_max", tallies_[kCheckedGap].most()},
          {"logprob_diff_mean", tallies_[kGap].mean()},
          {"importance_mean", tallies_[kImportance].mean()},
          {"importance_min", tallies_[kImportance].least()},
          {"importance_max", tallies_[kImportance].most()},
          {"entropy", tallies_[kEntropy].mean()},
          {"clip_fraction", tallies_[kClipped].mean()},
          {"kl", tallies_[kKl].mean()},
          {"loss", tallies_[kLoss].sum() / algorithm.updates_per_batch},
          {"grad_norm", tallies_[kNorm].mean()},
          {"updates_skipped", tallies_[kSkipped].sum()},
          {"expert_load", tallies_[kExpertLoad].mean()}};
}

}  // namespace halfbyte
