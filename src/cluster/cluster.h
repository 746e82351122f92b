#pragma once

#include <filesystem>

#include "cluster/rollout_pool.h"
#include "cluster/trainer_group.h"

namespace halfbyte {

/// The driver's view of remote workers. It has no device, thread or socket: its caller starts the workers,
/// makes its calls, and says which rollout workers came and went. After a lost trainer, a new cluster must
/// resume from a checkpoint.
class Cluster final : public Workers {
 public:
  /// The first calls open the trainers, which are workers 0 to `trainers` - 1.
  Cluster(const WorkerSpec& spec, int trainers);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  /// Takes on a `RolloutWorker` that was made from `spec()`.
  WorkerId join_sampler();
  void lose_sampler(WorkerId worker) { samplers_.lose(worker); }

  std::vector<Call> take_calls();
  /// Takes a worker's messages in order. The caller has numbered their blobs.
  void receive(WorkerId worker, ByteView body, std::span<const BlobId> blobs);
  /// Call it after the calls have been made.
  std::vector<BlobId> take_released() { return outbox_.take_released(); }

  /// Starts to write a Hugging Face folder, which is whole once the trainers are no longer busy.
  void start_saving_model(const std::filesystem::path& folder);

  /// Whether `spec()` still waits for the trainers' choice of kernels, which the samplers are to follow.
  bool awaits_kernels() const {
    return settings_.engine.device == Device::kCuda && settings_.engine.gpu_kernels == GpuKernels::kAuto &&
           opened_.gpu_kernels.empty();
  }
  const WorkerSpec& spec() const { return spec_; }
  /// Once the trainers have opened: the first one's device and plan, and the state of them all.
  const outcome::Opened& opened() const { return opened_; }
  bool is_busy() const { return trainers_.is_busy(); }

  const Settings& settings() const override { return settings_; }
  const Model& model() const override { return model_; }
  RolloutSource& sampler() override { return samplers_; }
  bool can_sample() const override { return samplers_.size() > 0; }
  void start_step(TrainTask& task) override;
  std::optional<StepResult> take_step() override;
  /// Each trainer writes its own state. `is_saved` writes the manifest once they all have, and cannot wait.
  void start_saving(const std::filesystem::path& folder, Json progress) override;
  bool is_saved(bool wait) override;
  /// It has taken effect once the trainers are no longer busy.
  void resume(const std::filesystem::path& folder, Version version, Index optimizer_updates) override;

 private:
  struct Saving {
    std::filesystem::path folder;
    Json progress;
    std::shared_ptr<const Job> job;
  };

  void check_opened(const Job& job);
  void publish(Job& job);

  WorkerSpec spec_;
  Settings settings_;
  Model model_;
  Outbox outbox_;
  RolloutPool samplers_;
  TrainerGroup trainers_;
  WorkerId next_worker_;
  outcome::Opened opened_;
  bool awaits_full_weights_ = false;
  std::shared_ptr<const Job> step_;
  std::optional<Saving> saving_;
};

}  // namespace halfbyte
