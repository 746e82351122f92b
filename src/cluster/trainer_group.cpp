#include "cluster/trainer_group.h"

#include <algorithm>

#include "core/check.h"

namespace halfbyte {

std::shared_ptr<const Job> TrainerGroup::submit(std::vector<Task> tasks) {
  jobs_.push_back(std::make_shared<Job>(Job{std::move(tasks)}));
  if (jobs_.size() == 1) start_job();
  return jobs_.back();
}

void TrainerGroup::start_job() {
  clock_.lap();
  for (int rank = 0; rank < size(); ++rank) {
    outbox_.send(rank, encode(TrainerCommand{.task = std::move(jobs_.front()->tasks[rank])}), {});
  }
}

std::shared_ptr<Job> TrainerGroup::receive(int rank, ByteView body, std::span<const BlobId> blobs) {
  auto reply = decode<TrainerReply>(body);
  ensure(is_busy() && reply.headers.size() == blobs.size(), "trainer ", rank, " has replied to no command");
  for (std::size_t index = 0; index < blobs.size(); ++index) {
    route(rank, reply.headers[index].destination, outbox_.hold(blobs[index], reply.headers[index].bytes));
  }
  RankState& state = ranks_[rank];
  state.awaits_round = reply.awaits_round;
  state.outcome = std::move(reply.outcome);
  if (!state.awaits_round && !state.outcome) outbox_.send(rank, encode(TrainerCommand{}), {});
  if (std::ranges::all_of(ranks_, &RankState::awaits_round)) end_round();
  const bool is_over =
      std::ranges::all_of(ranks_, [](const RankState& one) { return one.outcome.has_value(); });
  return is_over ? end_job(reply.sent_version) : nullptr;
}

void TrainerGroup::route(int sender, int destination, const BlobRef& blob) {
  if (destination == kSamplers) {
    jobs_.front()->weight_bytes += jobs_.front()->pieces.emplace_back(blob).bytes;
    return;
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == destination || (destination == kOtherTrainers && rank != sender))
      ranks_[rank].inbox.emplace(sender, blob);
  }
}

void TrainerGroup::end_round() {
  for (int rank = 0; rank < size(); ++rank) {
    std::vector<int> senders;
    std::vector<BlobRef> blobs;
    for (const auto& [sender, blob] : std::exchange(ranks_[rank], {}).inbox) {
      senders.push_back(sender);
      blobs.push_back(blob);
    }
    outbox_.send(rank, encode(TrainerCommand{.senders = senders}), blobs);
  }
}

std::shared_ptr<Job> TrainerGroup::end_job(Version sent_version) {
  std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  for (RankState& state : ranks_)
    job->outcomes.push_back(std::exchange(state, {}).outcome.value_or(Outcome{}));
  job->is_done = true;
  job->seconds = clock_.seconds();
  job->sent_version = sent_version;
  if (is_busy()) start_job();
  return job;
}

}  // namespace halfbyte
