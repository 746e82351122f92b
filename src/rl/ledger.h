#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "core/json.h"
#include "rl/coordinator.h"
#include "rl/episodes.h"
#include "rl/prompt_order.h"
#include "rl/responses.h"
#include "rl/step_report.h"

namespace halfbyte {

/// One step's work for the trainers.
struct TrainingBatch {
  Version version = 0;  ///< Of the weights to train.
  std::vector<Responses> updates{};
  double learning_rate = 0;
  /// When due: a few tokens for the sampler to draw and the trainer to score, before the weights move.
  std::optional<Request> probe{};
  bool reaches_samplers = false;  ///< Whether they take the new weights.
  StepReport report{};            ///< So far, of the groups.
  std::vector<Ticket> tickets{};
  Index dropped_groups = 0;
};

/// What sampling has cost.
struct Effort {
  double seconds = 0;
  Index tokens = 0;
  Index preemptions = 0;
};

/// The most tokens that a rollout may have, with its prompt.
Index longest_rollout(const Settings& settings, const ModelConfig& config, int longest_prompt);

/// The part of a run that needs no device: where each group is, from its admission to its step. The loop on
/// one device and the loop on a cluster differ only in who samples and who trains.
class Ledger {
 public:
  /// What a checkpoint records beside its tensors.
  struct Progress {
    Coordinator::Position position;
    SpikeRule spikes;
    Index optimizer_updates = 0;
  };

  Ledger(const Settings& settings, const ModelConfig& config, const Curriculum& curriculum,
         RolloutSource& source);

  /// Takes the caller's answers.
  Episodes& episodes() { return episodes_; }
  /// The rollouts of a step, and the most tokens that one may have.
  Index rollouts() const { return Index{settings_.rl.prompts} * settings_.rl.group; }
  Index longest() const { return longest_; }

  /// Hands the groups that have their rewards to the coordinator, or replaces them.
  void sort_finished_groups(Events& events);
  /// Starts groups only as the samplers have room for them, which keeps them as fresh as they can be.
  void admit(Events& events);
  /// The next step's batch, if the rules allow one. It must be closed before another is taken.
  std::optional<TrainingBatch> take_batch(Events& events);
  /// The batch is trained. `figures` join those of its report, in `events.update`.
  void close(const TrainingBatch& batch, const Effort& sampling, Metrics figures, Events& events);

  int steps_taken() const { return steps_taken_; }
  /// Whether a batch has been taken and not closed. Until it is, nothing can be saved.
  bool is_updating() const { return steps_taken_ != coordinator_.step(); }
  bool is_done() const { return steps_taken_ >= settings_.rl.steps; }
  /// Leaves the time since the last step, spent on an evaluation say, out of the next step's figures.
  void restart_clock() { clock_.lap(); }

  /// Rollouts in flight are recorded by their tickets. No batch may be open.
  Progress progress() const;
  Json to_json(const Progress& progress) const;
  /// Refuses what `folder` recorded unless this run can go on from it.
  Progress from_json(const Json& json, const std::filesystem::path& folder) const;
  void resume(const Progress& progress);

 private:
  std::optional<Request> probe_of(const Group& group) const;

  const Settings& settings_;
  Curriculum curriculum_;
  Index longest_;
  RolloutSource& source_;
  PromptOrder order_;
  Coordinator coordinator_;
  Episodes episodes_;
  std::map<Ticket, Group> ready_;
  int steps_taken_ = 0;
  Version sampler_version_ = 0;
  int next_probe_ = 0;
  SpikeRule spikes_;
  Index refilled_groups_ = 0;  ///< Since the last step, as is the clock.
  Stopwatch clock_;
};

}  // namespace halfbyte
