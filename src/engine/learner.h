#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/run_state.h"
#include "engine/engine.h"

namespace halfbyte {

/// Where a saved learner keeps its masters and moments, inside a Hugging Face folder. At the top, other
/// programs would take them for weights.
inline constexpr const char* kOptimizerFolder = "optimizer";

/// What learning adds to an engine's `generate` and `score`. Every way of training goes through it: the
/// public `Learner`, and the trainer of RL, SFT and distillation, on one machine or many.
class EngineLearner {
 public:
  /// The engine must be open for training, and outlive the learner.
  explicit EngineLearner(Engine& engine) : engine_(engine) {}

  /// Adds a loss's gradient. Rollouts whose `has_gradient` is false only go forward.
  std::vector<Scores> backward(Scorer::Rollouts rollouts, const std::vector<bool>& has_gradient,
                               double temperature, const TokenGradient& gradient, Teacher* teacher = nullptr,
                               const Weights* older = nullptr);
  /// Adds the gradient of -sum(weights * log-probs), and returns the log-probs. What it refuses adds nothing.
  std::vector<std::vector<float>> backward(std::span<const Tokens> prompts,
                                           std::span<const Tokens> completions,
                                           std::span<const std::vector<float>> weights, double temperature);
  /// Adds the gradient of the completions' mean negative log-prob, and returns that loss.
  double accumulate_likelihood(std::span<const Tokens> prompts, std::span<const Tokens> completions);
  /// Whether `backward` has run since the last update.
  bool has_gradient() const { return has_gradient_; }

  /// Clips, updates and publishes. Returns the gradient's norm; if that is not finite, no weight changes.
  double update(double learning_rate);
  /// As `update`, and gives the sampler the new weights as the next version.
  double step(double learning_rate);
  /// One step on that loss. Returns the loss before it.
  double supervise(std::span<const Tokens> prompts, std::span<const Tokens> completions,
                   double learning_rate);
  Version steps() const { return engine_.weights().version(); }
  /// The rate that the settings give the next step.
  double learning_rate() const;

  /// For sampling that was given no seed. `advance_seed` makes it another.
  std::int64_t seed() const;
  void advance_seed() { ++draws_; }

  /// Writes the optimizer's state, then a manifest of `progress` and the optimizer's count of updates.
  void start_saving(const std::filesystem::path& folder, Json progress);
  bool is_saved(bool wait) { return writer_.is_done(wait); }
  /// Takes the masters and moments of a checkpoint, and publishes them to the trainer.
  void restore(const std::filesystem::path& folder, Version version, Index optimizer_updates);

  /// Writes a Hugging Face folder or an adapter's and, if asked, all that `reopen` needs. A pending gradient
  /// is not saved.
  void save(const std::filesystem::path& folder, bool with_optimizer);
  /// Goes on from where `save` left off. Returns false, and does nothing, if the folder has no such state.
  bool reopen(const std::filesystem::path& folder);

 private:
  /// The buffers' size decides the order of the head's sums, so a step's must not depend on earlier calls.
  void reserve_buffers() { engine_.scorer().reserve(engine_.plan().engine.micro_batch_tokens, 1); }

  Engine& engine_;
  bool has_gradient_ = false;
  Index draws_ = 0;
  StateWriter writer_;
};

}  // namespace halfbyte
