#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "tools/simulator/costs.h"

namespace halfbyte::simulator {

/// A response, of which only the length is known.
struct Response {
  Ticket ticket = 0;
  int length = 0;
  int drawn = 0;          ///< Before it last started.
  Index age = 0;          ///< Its place in the order of arrival.
  Index last_step = 0;    ///< While it runs: the decode step that will end it.
  Index version_sum = 0;  ///< Over its tokens, once it has stopped.
  Version first_version = 0;
  double start = 0;
};

/// One GPU's continuous batching, by the `Scheduler`'s policy: oldest first, and the youngest gives way when
/// the KV cache is full. Between changes to the batch a step's time grows linearly, so it jumps from one
/// change to the next.
class SimulatedSampler {
 public:
  SimulatedSampler(const Scenario& scenario, const Placement& placement, const Costs& costs);

  void add(Ticket ticket, int length);
  /// Drops what is left of a group.
  void cancel(Ticket ticket);
  /// Returns the responses that it has stopped, to compute their context again.
  std::vector<Response> set_version(Version version, bool recompute);

  /// Fills the batch. Returns when it will next change, or infinity if it is empty.
  double schedule();
  /// Runs until then, and appends the responses that have ended.
  void run(std::vector<Response>& finished);
  /// Stops before then, at the end of the last step that is over by `time`, and does nothing until `resume`.
  void interrupt(double time, double resume);

  int load() const { return static_cast<int>(running_.size() + waiting_.size()); }
  double busy_seconds() const { return busy_seconds_; }
  Index preemptions() const { return preemptions_; }

 private:
  /// Of the next `steps` decode steps.
  double seconds_for(Index steps) const;
  void advance(Index steps);
  Index free_tokens() const;
  bool start(Response response);
  void draw_first_tokens(Ticket ticket);
  Response stop(Response response);
  void preempt_youngest();

  const Costs& costs_;
  Index prompt_tokens_;
  Index shared_tokens_;  ///< The prompt's whole pages, which a group holds once.
  Index kv_tokens_;
  int max_sequences_;

  std::vector<Response> running_;  ///< A heap, with the first to end in front.
  std::deque<Response> waiting_;
  std::unordered_map<Ticket, int> running_in_group_;
  Index arrivals_ = 0;
  Index context_tokens_ = 0;  ///< Summed over `running_`.
  double prefill_rows_ = 0;   ///< What the next step has to compute beside its draws.
  double prefill_pairs_ = 0;

  double now_ = 0;
  Index step_ = 0;
  Index planned_steps_ = 0;
  Version version_ = 0;
  Index version_sum_ = 0;  ///< Over all its steps so far.
  double busy_seconds_ = 0;
  Index preemptions_ = 0;
};

}  // namespace halfbyte::simulator
