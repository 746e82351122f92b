#pragma once

#include "cluster/cluster.h"

namespace halfbyte {

/// The RL loop on a cluster, where sampling goes on during an update as far as the staleness bound allows. It
/// is answered as `RlLoop` is, and never waits: `idle` may also mean that it needs a worker's reply.
class ClusterLoop {
 public:
  /// The cluster's trainers must be fresh.
  ClusterLoop(Cluster& cluster, const Curriculum& curriculum);

  Events step();
  Episodes& episodes() { return ledger_.episodes(); }
  int steps_taken() const { return ledger_.steps_taken(); }
  void restart_clock() { ledger_.restart_clock(); }
  bool is_updating() const { return ledger_.is_updating(); }

  /// Each trainer writes its own state, before it takes the next batch.
  void start_saving(const std::filesystem::path& folder);
  /// Writes the manifest, once all of them have.
  bool is_saved();
  /// It has taken effect once the trainers are no longer busy.
  void resume(const std::filesystem::path& folder);

 private:
  struct Saving {
    std::filesystem::path folder;
    Ledger::Progress progress;
    std::shared_ptr<const Job> job;
  };

  void advance(TrainingBatch& batch, Events& events);
  void order_update(TrainingBatch& batch, std::optional<Rollout> probe);
  void close(TrainingBatch& batch, Events& events);

  Cluster& cluster_;
  Ledger ledger_;
  std::optional<TrainingBatch> batch_;
  std::optional<SampleId> probe_;      ///< What the batch waits for first...
  std::shared_ptr<const Job> update_;  ///< ...and then.
  std::optional<Saving> saving_;
};

}  // namespace halfbyte
