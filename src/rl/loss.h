#pragma once

// The losses, as pure functions of log-probs. docs/algorithms.md has the formulas.

#include <optional>
#include <span>
#include <vector>

#include "halfbyte/settings.h"

namespace halfbyte {

struct TokenLogProbs {
  double current = 0;
  double old = 0;      ///< The trainer's, before this batch's updates.
  double sampled = 0;  ///< The sampler's.
  std::optional<double> reference{};
};

/// What a token's loss needs of its whole response. The last two matter to Surrogate::kSequenceClip alone.
struct ResponseTerms {
  double advantage = 0;
  double mean_log_ratio = 0;
  double mean_importance = 1;
};

struct TokenLoss {
  double value = 0;
  double gradient = 0;  ///< With respect to this token's current log-prob.
  double kl = 0;
  bool is_clipped = false;
};

/// The constant that corrects a token for having been drawn by older weights. Here kAuto is kTruncate.
double importance_weight(const Algorithm& algorithm, const TokenLogProbs& token);

ResponseTerms response_terms(const Algorithm& algorithm, double advantage,
                             std::span<const TokenLogProbs> tokens);

TokenLoss token_loss(const Algorithm& algorithm, const ResponseTerms& response, const TokenLogProbs& token);

/// The factor of each response's tokens in the loss of one update, given how many each has. It is fixed
/// before the update is cut into micro-batches, so the cut cannot change the gradient.
std::vector<double> token_shares(Averaging averaging, std::span<const int> lengths, int length_limit);

}  // namespace halfbyte
