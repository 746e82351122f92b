#pragma once

#include <memory>
#include <optional>

#include "engine/learner.h"
#include "rl/responses.h"
#include "rl/step_report.h"
#include "rl/supervision.h"
#include "rl/weight_replay.h"

namespace halfbyte {

/// One RL step's work for a trainer.
struct TrainTask {
  double learning_rate = 0;
  std::vector<Responses> updates{};  ///< Its mini-batches. Among several trainers, this one's shard of each.
  std::optional<Rollout> probe{};    ///< Drawn by the current weights, and only scored.
  bool syncs_weights = false;        ///< Whether the samplers get the new weights.
  Version version = 0;               ///< Of the weights to train.
  bool reports_norms = true;         ///< All trainers see the same gradient norms, so only one reports them.
};

/// The most tokens that a rollout may have, with its prompt.
Index longest_rollout(const Settings& settings, const ModelConfig& config, int longest_prompt);

/// Turns batches of responses into new weights. It knows nothing of samplers.
class Trainer {
 public:
  /// The engine's weights as they are now become the KL reference, if the algorithm has one. With
  /// `supervision`, which must outlive it, that is the loss, and advantages play no part.
  Trainer(Engine& engine, int longest_prompt, const Supervision* supervision = nullptr);
  ~Trainer();

  StepReport step(const TrainTask& task);
  EngineLearner& learner() { return learner_; }

 private:
  struct Reference;
  struct Item;
  using Items = std::vector<Item>;

  void score_ahead(Items& items, bool is_first) const;
  void set_response_terms(Items& items, bool is_first) const;
  std::vector<bool> choose_scored(const Items& items) const;
  void reinforce(const Items& items, StepReport& report);
  void supervise(const Items& items, StepReport& report);

  Engine& engine_;
  EngineLearner learner_;
  WeightReplay replay_;
  const Supervision* supervision_;
  Algorithm algorithm_;  ///< With `importance` settled.
  double temperature_;
  std::unique_ptr<Reference> reference_;
};

}  // namespace halfbyte
