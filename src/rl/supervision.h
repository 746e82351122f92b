#pragma once

// The losses that need no reward. They train through the same loop and trainer as RL does.

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "rl/loss.h"

namespace halfbyte {

/// Tokens, and the ranges [first, end) of them that are in the loss, in order.
using Demonstration = std::pair<Tokens, std::vector<std::pair<int, int>>>;

/// Checks a demonstration. Its prompt is all that comes before the first token in the loss.
Rollout rollout_of(const Demonstration& demonstration, const ModelConfig& config);

/// A token's loss is its negative log-prob (SFT) or, with a teacher, the KL to it there (distillation).
class Supervision {
 public:
  /// The engine must outlive it.
  Supervision(Engine& engine, const std::optional<Origin>& teacher);

  /// The bytes that a teacher takes on the device, at most, beside a student with these settings.
  static Index measure(const ModelConfig& teacher, const Settings& settings, Capacity capacity,
                       int longest_prompt);

  /// Null in SFT.
  Teacher* teacher() const { return teacher_.get(); }
  /// Its gradient is with respect to what the scorer shows: the log-prob, or the KL.
  TokenLoss loss(const Scores& scores, std::size_t token) const;
  float slope() const { return teacher_ ? 1.0F : -1.0F; }
  /// The sum of each demonstration's tokens' losses. It adds no gradient.
  std::vector<double> evaluate(const std::vector<Demonstration>& demonstrations) const;

 private:
  Engine& engine_;
  std::unique_ptr<Teacher> teacher_;
};

}  // namespace halfbyte
