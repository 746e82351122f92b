#pragma once

#include <deque>
#include <map>

#include "cluster/messages.h"
#include "cluster/outbox.h"

namespace halfbyte {

/// A task for every trainer, and what came of it.
struct Job {
  template <typename Kind>
  bool is() const {
    return std::holds_alternative<Kind>(tasks.front());
  }

  std::vector<Task> tasks{};  ///< By rank, as are the outcomes.
  bool is_done = false;
  std::vector<Outcome> outcomes{};
  double seconds = 0;
  std::vector<BlobRef> pieces{};  ///< Of new weights, for the rollout workers.
  Index weight_bytes = 0;         ///< In those pieces.
  Version sent_version = 0;       ///< Their version.
};

/// The driver's side of the trainers, which are data parallel and shard the optimizer's state as ZeRO-1 does.
/// It runs their jobs in order. On CPUs it also routes the blobs of each round of a collective.
class TrainerGroup {
 public:
  TrainerGroup(Outbox& outbox, int size) : outbox_(outbox), ranks_(size) {}

  int size() const { return static_cast<int>(ranks_.size()); }
  bool is_busy() const { return !jobs_.empty(); }

  std::shared_ptr<const Job> submit(std::vector<Task> tasks);
  std::shared_ptr<const Job> submit_to_all(const Task& task) {
    return submit(std::vector(ranks_.size(), task));
  }

  /// Returns the job, if this reply has ended it.
  std::shared_ptr<Job> receive(int rank, ByteView body, std::span<const BlobId> blobs);

 private:
  struct RankState {
    bool awaits_round = false;
    std::map<int, BlobRef> inbox{};  ///< By sender.
    std::optional<Outcome> outcome{};
  };

  void start_job();
  void route(int sender, int destination, const BlobRef& blob);
  void end_round();
  std::shared_ptr<Job> end_job(Version sent_version);

  Outbox& outbox_;
  std::vector<RankState> ranks_;
  std::deque<std::shared_ptr<Job>> jobs_;  ///< The first is running.
  Stopwatch clock_;
};

}  // namespace halfbyte
