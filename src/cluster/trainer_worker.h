#pragma once

#include <future>

#include "cluster/relay.h"
#include "cluster/weight_sync.h"
#include "rl/trainer.h"

namespace halfbyte {

/// One of a cluster's trainers. A task may take minutes and wait for other ranks, so it runs on a thread of
/// its own. Every call returns in about a second, which lets the driver tell a slow trainer from a lost one.
class TrainerWorker {
 public:
  /// `nccl_library` is opened only on a GPU.
  explicit TrainerWorker(std::string nccl_library) : nccl_library_(std::move(nccl_library)) {}
  TrainerWorker(const TrainerWorker&) = delete;
  TrainerWorker& operator=(const TrainerWorker&) = delete;
  ~TrainerWorker();

  /// Takes a `TrainerCommand`, and returns a `TrainerReply`. Throws what the task threw.
  Message exchange(ByteView body, std::span<const ByteView> blobs);

 private:
  void start(Task task);
  Outcome run(const task::Open& open);
  Outcome run(const task::Resume& resume);
  Outcome run(const task::Train& train);
  Outcome run(const task::SendWeights& send);
  Outcome run(const task::Save& save);
  std::unique_ptr<Collective> join_peers(Rank rank, Device device);
  void reset_sender();
  WeightSender::Sink to_samplers();

  std::string nccl_library_;
  Relay relay_;
  std::unique_ptr<Collective> peers_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<WeightSender> sender_;
  std::future<Outcome> running_;  ///< Last, so that the task ends before what it uses.
};

}  // namespace halfbyte
