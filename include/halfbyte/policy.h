#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "halfbyte/error.h"
#include "halfbyte/rollout.h"
#include "halfbyte/settings.h"

namespace halfbyte {

class Engine;
class EngineLearner;

/// A model that samples and scores token ids. One thread uses it at a time.
class Policy {
 public:
  /// Opens a Hugging Face folder, a run's checkpoint, or an adapter whose base is a folder here, under the
  /// recipe that it records, if any.
  static Policy load(const std::filesystem::path& folder);
  static Policy load(const std::filesystem::path& folder, const Settings& settings);

  Policy(Policy&&) noexcept;
  Policy& operator=(Policy&&) noexcept;
  ~Policy();

  /// One rollout of each prompt. Repeat a prompt to have several samples of it.
  std::vector<Rollout> generate(std::span<const Tokens> prompts, const SamplingSettings& sampling = {},
                                std::int64_t seed = 0);
  /// The trainer's log-prob of each token of each completion: the same bits that `generate` reports.
  std::vector<std::vector<float>> score(std::span<const Tokens> prompts, std::span<const Tokens> completions,
                                        double temperature = 1);

 protected:
  explicit Policy(std::unique_ptr<Engine> engine);
  Engine& engine() { return *engine_; }

 private:
  friend class Loop;

  std::unique_ptr<Engine> engine_;
};

/// A policy with master weights and an optimizer. Any loss of the log-probs is `score`, its derivative,
/// `backward` and `step`.
class Learner : public Policy {
 public:
  /// A folder that `save` wrote brings back its optimizer's state.
  static Learner load(const std::filesystem::path& folder, const Settings& settings);
  /// Random weights, for the text of a Hugging Face config.json.
  static Learner random(const std::string& config, std::uint64_t seed, const Settings& settings);

  Learner(Learner&&) noexcept;
  Learner& operator=(Learner&&) noexcept;
  ~Learner();

  /// A seed for `generate` that differs at each call, by a counter that `save` keeps.
  std::int64_t next_seed();
  /// Adds the gradient of -sum(weights * log-probs), with a weight for each token of each completion, and
  /// returns the log-probs. Gradients add up across calls, and `generate` may come between.
  std::vector<std::vector<float>> backward(std::span<const Tokens> prompts,
                                           std::span<const Tokens> completions,
                                           std::span<const std::vector<float>> weights,
                                           double temperature = 1);
  /// Clips the gradient, updates the weights and publishes them. Returns the norm before clipping; if that is
  /// not finite, the gradient is dropped and no weight changes.
  double step(double learning_rate);
  /// One supervised update. Returns the completions' mean negative log-prob before it.
  double supervise(std::span<const Tokens> prompts, std::span<const Tokens> completions,
                   double learning_rate);
  /// Writes a Hugging Face folder that records its recipe, with the optimizer's state in a subfolder.
  void save(const std::filesystem::path& folder);
  void save(const std::filesystem::path& folder, bool with_optimizer);

 private:
  friend class Loop;

  explicit Learner(std::unique_ptr<Engine> engine);

  std::unique_ptr<EngineLearner> learner_;
};

}  // namespace halfbyte
