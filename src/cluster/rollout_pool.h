#pragma once

#include <deque>
#include <map>
#include <set>

#include "cluster/messages.h"
#include "cluster/outbox.h"

namespace halfbyte {

/// One version of the weights: in full, or as a delta from the update before.
struct WeightTransfer {
  Version version = 0;
  bool is_full = false;
  std::deque<BlobRef> pieces{};
};

/// The driver's side of the rollout workers, which it makes look like one sampler.
///
/// It keeps every request until its rollouts are back, so a lost sampler costs only time: its unfinished
/// samples go to the others under the same ids and random keys, and nobody above sees them twice. A sampler
/// gets a request only after all the weight updates published before it, which is what the staleness rules
/// assume.
class RolloutPool final : public RolloutSource {
 public:
  struct Counters {
    SamplingStats stats{};
    Index reissued_samples = 0;
  };

  RolloutPool(Outbox& outbox, const ModelConfig& config, int sequences_each)
      : outbox_(outbox), config_(config), sequences_each_(sequences_each) {}

  void join(WorkerId worker) { replicas_.try_emplace(worker); }
  /// Later replies from it are ignored.
  void lose(WorkerId worker);
  Index size() const { return std::ssize(replicas_); }

  /// Whether there is work, and a sampler that needs the full weights before it can take any.
  bool wants_full_weights() const;
  void publish(const WeightTransfer& update);

  /// Hands out requests, and queues the calls that are due.
  void dispatch();
  void receive(WorkerId worker, ByteView body);
  Counters take_counters() { return std::exchange(counters_, {}); }

  void reserve(Index sequences, Index length) override;
  SampleId submit(const Request& request) override;
  void cancel(SampleId id) override;
  bool works_here() const override { return false; }
  Index step() override { return 0; }
  const std::map<SampleId, Rollout>& finished() const override { return finished_; }
  std::optional<Rollout> take(SampleId id) override;
  Index active() const override { return std::ssize(samples_); }
  Index capacity() const override { return std::max<Index>(size(), 1) * sequences_each_; }

 private:
  /// A request, whose samples have the ids from `first` on.
  struct Submission {
    SampleId first = 0;
    Request request{};
  };

  using Queue = std::deque<std::shared_ptr<const Submission>>;

  struct Replica {
    bool has_weights = false;  ///< Or will have, once its backlog is through.
    std::deque<WeightTransfer> backlog{};
    std::set<SampleId> samples{};
    Queue unsent{};
    std::vector<SampleId> cancelled{};
    int calls = 0;  ///< Unanswered.
  };

  Assignment what_remains_of(const Submission& submission) const;
  Replica* choose_replica(const Request& request);
  bool call(WorkerId worker, Replica& replica);
  static std::vector<BlobRef> take_pieces(Replica& replica, RolloutCommand& command);

  Outbox& outbox_;
  const ModelConfig& config_;
  int sequences_each_;
  Index sequences_ = 0;  ///< With the next, the most that was reserved.
  Index length_ = 0;
  std::map<WorkerId, Replica> replicas_;
  Queue waiting_;
  std::map<SampleId, std::shared_ptr<const Submission>> samples_;  ///< Those that are unfinished.
  std::map<SampleId, Rollout> finished_;
  /// By a sample's key: the worker whose prefix cache has its last turn. New weights empty those caches.
  std::map<std::uint64_t, WorkerId> prefix_owners_;
  SampleId next_id_ = 0;
  Counters counters_;
};

}  // namespace halfbyte
