#include "cluster/rollout_pool.h"

#include <algorithm>

namespace halfbyte {
namespace {

/// With a second call waiting, a sampler does not idle while its reply travels.
constexpr int kCallsInFlight = 2;
constexpr Index kCallBytes = Index{1} << 28;
/// A sampler that is further behind starts again from the full weights, so it cannot pin blobs without
/// bound.
constexpr std::size_t kMostBacklog = 4;
/// Calls are long enough to cost a sampler little, and few enough, from all samplers, for one driver.
constexpr double kLeastCallSeconds = 0.1;
constexpr double kMostCallsASecond = 200;

}  // namespace

void RolloutPool::lose(WorkerId worker) {
  const auto replica = replicas_.extract(worker);
  if (replica.empty()) return;
  Queue lost;
  for (const SampleId id : replica.mapped().samples) {
    if (lost.empty() || lost.back() != samples_.at(id)) lost.push_back(samples_.at(id));
    ++counters_.reissued_samples;
  }
  waiting_.insert(waiting_.begin(), lost.begin(), lost.end());
}

bool RolloutPool::wants_full_weights() const {
  return active() > 0 &&
         std::ranges::any_of(replicas_, [](const auto& replica) { return !replica.second.has_weights; });
}

void RolloutPool::publish(const WeightTransfer& update) {
  if (!update.is_full) prefix_owners_.clear();
  for (auto& [worker, replica] : replicas_) {
    if (replica.has_weights == update.is_full) continue;
    replica.backlog.push_back(update);
    replica.has_weights = replica.backlog.size() <= kMostBacklog;
    if (!replica.has_weights) replica.backlog.clear();
  }
}

void RolloutPool::dispatch() {
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Replica* replica = choose_replica(waiting_.front()->request);
    if (replica == nullptr) break;
    const std::vector<SampleId> ids = what_remains_of(*waiting_.front()).ids;
    replica->samples.insert(ids.begin(), ids.end());
    replica->unsent.push_back(waiting_.front());
  }
  for (auto& [worker, replica] : replicas_) {
    while (replica.calls < kCallsInFlight && call(worker, replica)) ++replica.calls;
  }
}

Assignment RolloutPool::what_remains_of(const Submission& submission) const {
  const Request& whole = submission.request;
  Assignment rest{{}, {whole.prompt, {}, whole.sampling, {}, whole.urgent}};
  for (Index index = 0; index < std::ssize(whole.keys); ++index) {
    if (!samples_.contains(submission.first + index)) continue;
    rest.ids.push_back(submission.first + index);
    rest.request.keys.push_back(whole.keys[index]);
    if (!whole.limits.empty()) rest.request.limits.push_back(whole.limits[index]);
  }
  return rest;
}

/// The replica of the request's last turn if that has room, and otherwise the least loaded.
RolloutPool::Replica* RolloutPool::choose_replica(const Request& request) {
  const auto owner = prefix_owners_.find(request.keys.front().bits());
  Replica* best = nullptr;
  for (auto& [worker, replica] : replicas_) {
    if (!replica.has_weights || (std::ssize(replica.samples) >= sequences_each_ && !request.urgent)) continue;
    if (owner != prefix_owners_.end() && owner->second == worker) return &replica;
    if (best == nullptr || replica.samples.size() < best->samples.size()) best = &replica;
  }
  return best;
}

/// Queues one call, and returns false if the worker needs none.
bool RolloutPool::call(WorkerId worker, Replica& replica) {
  if (!replica.has_weights) return false;
  if (replica.backlog.empty() && replica.samples.empty() && replica.cancelled.empty()) return false;
  RolloutCommand command{
      .sequences = sequences_,
      .length = length_,
      .cancelled = std::exchange(replica.cancelled, {}),
      .seconds = std::max(kLeastCallSeconds, static_cast<double>(size()) / kMostCallsASecond)};
  const std::vector<BlobRef> pieces = take_pieces(replica, command);
  if (replica.backlog.empty()) {
    for (const auto& submission : std::exchange(replica.unsent, {}))
      command.assigned.push_back(what_remains_of(*submission));
  } else {
    command.seconds = 0;  // One decode step, and then more of the weights.
  }
  outbox_.send(worker, encode(command), pieces);
  return true;
}

std::vector<BlobRef> RolloutPool::take_pieces(Replica& replica, RolloutCommand& command) {
  std::vector<BlobRef> pieces;
  for (Index bytes = 0; !replica.backlog.empty() && bytes < kCallBytes;) {
    WeightTransfer& update = replica.backlog.front();
    bytes += pieces.emplace_back(std::move(update.pieces.front())).bytes;
    update.pieces.pop_front();
    if (!update.pieces.empty()) continue;
    if (replica.backlog.size() == 1) command.swap_to = update.version;
    replica.backlog.pop_front();
  }
  return pieces;
}

void RolloutPool::receive(WorkerId worker, ByteView body) {
  const auto replica = replicas_.find(worker);
  if (replica == replicas_.end()) return;
  auto reply = decode<RolloutReply>(body);
  --replica->second.calls;
  reply.stats.seconds /= static_cast<double>(size());
  counters_.stats.add(reply.stats);
  for (std::size_t index = 0; index < reply.ids.size(); ++index) {
    const SampleId id = reply.ids[index];
    if (replica->second.samples.erase(id) == 0) continue;  // It was cancelled meanwhile.
    const auto submission = samples_.extract(id).mapped();
    prefix_owners_[submission->request.keys[id - submission->first].bits()] = worker;
    finished_.emplace(id, std::move(reply.rollouts[index]));
  }
}

void RolloutPool::reserve(Index sequences, Index length) {
  sequences_ = std::max(sequences_, sequences);
  length_ = std::max(length_, length);
}

SampleId RolloutPool::submit(const Request& request) {
  check_prompt(config_, request.prompt, "the prompt");
  const auto submission = std::make_shared<const Submission>(Submission{next_id_, request});
  for (std::size_t index = 0; index < request.keys.size(); ++index) samples_.emplace(next_id_++, submission);
  waiting_.insert(request.urgent ? waiting_.begin() : waiting_.end(), submission);
  return submission->first;
}

void RolloutPool::cancel(SampleId id) {
  finished_.erase(id);
  samples_.erase(id);
  for (auto& [worker, replica] : replicas_) {
    if (replica.samples.erase(id) > 0) replica.cancelled.push_back(id);
  }
}

std::optional<Rollout> RolloutPool::take(SampleId id) {
  auto node = finished_.extract(id);
  return node.empty() ? std::nullopt : std::optional(std::move(node.mapped()));
}

}  // namespace halfbyte
