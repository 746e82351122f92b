#pragma once

#include <filesystem>

#include "checkpoint/run_state.h"
#include "rl/ledger.h"
#include "rl/trainer.h"

namespace halfbyte {

/// The RL loop on one device, where sampling and training take turns. `Loop` is its public face.
class RlLoop {
 public:
  RlLoop(Engine& engine, const Curriculum& curriculum);

  Events step();
  /// Takes the caller's answers.
  Episodes& episodes() { return ledger_.episodes(); }
  int steps_taken() const { return ledger_.steps_taken(); }
  /// Between calls of `step`, only after an update that failed.
  bool is_updating() const { return ledger_.is_updating(); }
  void restart_clock() { ledger_.restart_clock(); }

  void start_saving(const std::filesystem::path& folder);
  bool is_saved(bool wait) { return writer_.is_done(wait); }
  void resume(const std::filesystem::path& folder);

 private:
  void sample(Events& events);
  void update(TrainingBatch& batch, Events& events);
  Rollout draw(const Request& probe);
  void publish(Version version, bool reaches_sampler);

  Engine& engine_;
  Ledger ledger_;
  Trainer trainer_;
  Effort sampling_;  ///< Since the last update.
  Index preemptions_before_ = 0;
  StateWriter writer_;
};

}  // namespace halfbyte
