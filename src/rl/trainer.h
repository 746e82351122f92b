#pragma once

#include <memory>
#include <optional>

#include "engine/engine.h"
#include "rl/responses.h"
#include "rl/step_report.h"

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
  /// The engine's weights as they are now become the KL reference, if the algorithm has one.
  Trainer(Engine& engine, int longest_prompt);
  ~Trainer();

  StepReport step(const TrainTask& task);
  /// Takes the masters and moments of a checkpoint, and publishes them.
  void restore(const std::filesystem::path& folder, Version version, Index optimizer_updates);

 private:
  struct Reference;
  struct Item;
  using Items = std::vector<Item>;

  void score_ahead(Items& items, bool is_first) const;
  void set_response_terms(Items& items, bool is_first) const;
  void accumulate(Items& items, StepReport& report) const;

  Engine& engine_;
  const Algorithm& algorithm_;
  double temperature_;
  std::unique_ptr<Reference> reference_;
};

}  // namespace halfbyte
