#pragma once

#include <filesystem>
#include <map>

#include "rl/coordinator.h"
#include "rl/episodes.h"
#include "rl/prompt_order.h"
#include "rl/workers.h"

namespace halfbyte {

/// The RL loop, over local or remote workers. `Loop` is its public face. With remote ones, sampling goes on
/// during an update as far as the staleness bound allows, and `idle` may also mean that a reply is due.
class RlLoop final : public EpisodeLoop {
 public:
  /// With `supervision`, which must outlive it, it is the loop of SFT or distillation.
  RlLoop(Engine& engine, const Curriculum& curriculum, const Supervision* supervision = nullptr);
  /// The workers must be fresh, and outlive the loop.
  RlLoop(Workers& workers, const Curriculum& curriculum) : RlLoop(nullptr, &workers, curriculum) {}

  Events step() override;
  Episodes& episodes() override { return episodes_; }
  int steps_taken() const { return steps_taken_; }
  /// Whether the trainers have a batch, or have failed on one. Meanwhile nothing can be saved.
  bool is_updating() const { return steps_taken_ != coordinator_.step(); }
  /// Leaves the time since the last step, spent on an evaluation say, out of the next step's metrics.
  void restart_clock() { clock_.lap(); }

  /// Rollouts in flight are recorded by their tickets.
  void start_saving(const std::filesystem::path& folder);
  bool is_saved(bool wait) { return workers_.is_saved(wait); }
  void resume(const std::filesystem::path& folder);

 private:
  /// One step, from the choice of its groups until the trainers' result.
  struct Batch {
    TrainTask task;
    StepReport report;
    Coordinator::Choice choice;
    std::optional<SampleId> probe{};  ///< While it is being drawn.
    bool is_training = false;
  };

  RlLoop(std::unique_ptr<Workers> owned, Workers* borrowed, const Curriculum& curriculum);

  bool is_done() const { return steps_taken_ >= settings_.rl.steps; }
  void buffer_finished_groups(Events& events);
  void admit(Events& events);
  void take_batch(Events& events);
  std::optional<SampleId> submit_probe(const Group& group);
  void advance(Batch& batch, Events& events);
  void finish_step(Batch& batch, StepResult result, Events& events);

  std::unique_ptr<Workers> owned_;
  Workers& workers_;
  const Settings& settings_;
  RolloutSource& source_;
  Curriculum curriculum_;
  PromptOrder order_;
  Coordinator coordinator_;
  Episodes episodes_;
  std::map<Ticket, Group> rollout_buffer_;  ///< Groups that have their rewards, and wait for a batch.
  std::optional<Batch> batch_;
  int steps_taken_ = 0;
  Version sampler_version_ = 0;
  int next_probe_ = 0;
  SpikeRule spikes_;
  // Since the last step:
  Index refilled_groups_ = 0;
  SamplingStats sampling_;
  Stopwatch clock_;
};

}  // namespace halfbyte
