#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "core/json.h"
#include "rl/trainer.h"

namespace halfbyte {

struct SamplingStats {
  void add(const SamplingStats& other) {
    seconds += other.seconds;
    tokens += other.tokens;
    preemptions += other.preemptions;
  }

  double seconds = 0;
  Index tokens = 0;
  Index preemptions = 0;
};

struct StepResult {
  StepReport report{};
  Metrics metrics{};         ///< Those that the workers measure themselves.
  SamplingStats sampling{};  ///< Since the last step, apart from what the loop's own calls sampled.
};

/// The rollout source and the trainers that an `RlLoop` directs: one `Engine`, or a `Cluster`. Local workers
/// do a piece of work within the call that starts it. Remote ones never block, and are asked again later.
class Workers {
 public:
  virtual ~Workers() = default;

  virtual const Settings& settings() const = 0;
  virtual const Model& model() const = 0;
  virtual RolloutSource& sampler() = 0;
  /// False while a cluster has lost all its rollout workers.
  virtual bool can_sample() const = 0;

  /// May take the rollouts out of `task`.
  virtual void start_step(TrainTask& task) = 0;
  virtual std::optional<StepResult> take_step() = 0;

  /// Writes the optimizer's state, then a manifest of `progress` and the optimizer's count of updates.
  virtual void start_saving(const std::filesystem::path& folder, Json progress) = 0;
  virtual bool is_saved(bool wait) = 0;
  virtual void resume(const std::filesystem::path& folder, Version version, Index optimizer_updates) = 0;
};

/// Colocated workers: the engine samples and trains in turn. Its weights become version 0, with fresh
/// moments.
std::unique_ptr<Workers> local_workers(Engine& engine, int longest_prompt, const Supervision* supervision);

}  // namespace halfbyte
