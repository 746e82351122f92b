#include "rl/loss.h"

#include <algorithm>
#include <cmath>

namespace halfbyte {
namespace {

/// Keeps a ratio of probabilities, and so the gradient, within FP32's range.
double bounded_exp(double log_ratio) {
  constexpr double kLimit = 30;
  return std::exp(std::min(log_ratio, kLimit));
}

/// PPO's pessimistic bound, and its derivative with respect to the logarithm of the ratio.
TokenLoss clipped_surrogate(const Algorithm& algorithm, double advantage, double ratio) {
  double bounded =
      advantage > 0 ? std::min(ratio, 1 + algorithm.clip_high) : std::max(ratio, 1 - algorithm.clip_low);
  if (advantage < 0 && algorithm.dual_clip > 0) bounded = std::min(bounded, algorithm.dual_clip);
  const bool is_clipped = bounded != ratio && advantage != 0;
  return {.value = -advantage * bounded,
          .gradient = is_clipped ? 0 : -advantage * ratio,
          .is_clipped = is_clipped};
}

TokenLoss surrogate(const Algorithm& algorithm, const ResponseTerms& response, const TokenLogProbs& token) {
  if (algorithm.surrogate == Surrogate::kSequenceClip) {
    return clipped_surrogate(algorithm, response.advantage, bounded_exp(response.mean_log_ratio));
  }
  const double ratio = bounded_exp(token.current - token.old);
  if (algorithm.surrogate == Surrogate::kTokenClip)
    return clipped_surrogate(algorithm, response.advantage, ratio);
  const double gradient = -std::min(ratio, algorithm.cispo_cap) * response.advantage;
  return {.value = gradient * token.current, .gradient = gradient, .is_clipped = ratio > algorithm.cispo_cap};
}

/// The square root of the ratio of the odds, under which a gradient has a fresh one's variance. With respect
/// to the logits a gradient is about 1 - p long, and that length is what `most` bounds.
double odds_weight(const TokenLogProbs& token, double most) {
  const auto miss = [](double log_prob) {
    constexpr double kLeast = 1e-8;  // Below what an FP32 probability can tell from certainty.
    return std::max(-std::expm1(log_prob), kLeast);
  };
  const double odds_ratio = bounded_exp(token.old - token.sampled) * miss(token.sampled) / miss(token.old);
  return std::min(std::sqrt(odds_ratio), most / miss(token.current));
}

}  // namespace

double importance_weight(const Algorithm& algorithm, const TokenLogProbs& token) {
  if (algorithm.importance == Importance::kNone) return 1;
  if (algorithm.importance == Importance::kOdds) return odds_weight(token, algorithm.importance_high);
  const double weight = bounded_exp(token.old - token.sampled);
  if (algorithm.importance != Importance::kMask) return std::min(weight, algorithm.importance_high);
  return weight >= algorithm.importance_low && weight <= algorithm.importance_high ? weight : 0;
}

ResponseTerms response_terms(const Algorithm& algorithm, double advantage,
                             std::span<const TokenLogProbs> tokens) {
  double log_ratios = 0;
  double weights = 0;
  for (const TokenLogProbs& token : tokens) {
    log_ratios += token.current - token.old;
    weights += importance_weight(algorithm, token);
  }
  const auto count = static_cast<double>(tokens.size());
  return {advantage, log_ratios / count, weights / count};
}

TokenLoss token_loss(const Algorithm& algorithm, const ResponseTerms& response, const TokenLogProbs& token) {
  TokenLoss loss = surrogate(algorithm, response, token);
  const double weight = importance_weight(algorithm, token);
  // By odds, a token that is all but certain has a vast weight and next to no gradient.
  loss.value *= std::min(weight, algorithm.importance_high);
  // A response's ratio enters every one of its tokens' losses, each under its own weight.
  loss.gradient *= algorithm.surrogate == Surrogate::kSequenceClip ? response.mean_importance : weight;
  if (token.reference) {
    const double gap = *token.reference - token.current;
    loss.kl = bounded_exp(gap) - gap - 1;
    loss.value += algorithm.kl_beta * loss.kl;
    loss.gradient += algorithm.kl_beta * (1 - bounded_exp(gap));
  }
  return loss;
}

std::vector<double> token_shares(Averaging averaging, std::span<const int> lengths, int length_limit) {
  const auto responses = static_cast<double>(lengths.size());
  double tokens = 0;
  for (const int length : lengths) tokens += length;
  std::vector<double> shares;
  for (const int length : lengths) {
    const int counted = averaging == Averaging::kResponse ? length : length_limit;
    shares.push_back(1 / (averaging == Averaging::kToken ? tokens : responses * counted));
  }
  return shares;
}

}  // namespace halfbyte
