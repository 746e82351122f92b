#include "cluster/cluster.h"

#include "checkpoint/run_state.h"
#include "core/check.h"
#include "settings/choice.h"

namespace halfbyte {

Cluster::Cluster(const WorkerSpec& spec, int trainers)
    : spec_(spec),
      settings_(Settings::from_json(spec.settings)),
      model_(spec.origin().model(settings_)),
      samplers_(outbox_, model_.config, settings_.engine.max_sequences),
      trainers_(outbox_, trainers),
      next_worker_(trainers) {
  ensure(settings_.engine.device != Device::kAuto, "a cluster's workers must be told their kind of device");
  require(!model_.trainer_differs(),
          "on a cluster the samplers get the trainers' own weights, so recipe.trainer_format "
          "cannot differ from recipe.format; unset it, or leave out --ray");
  require(trainers >= 1 && trainers <= model_.parameters.size(), "cluster.trainers is ", trainers,
          "; each owns whole parameters, so this model can use from 1 to ", model_.parameters.size());
  std::vector<Task> tasks;
  for (int rank = 0; rank < trainers; ++rank) tasks.emplace_back(task::Open{spec, {rank, trainers}});
  trainers_.submit(std::move(tasks));
}

WorkerId Cluster::join_sampler() {
  samplers_.join(next_worker_);
  return next_worker_++;
}

std::vector<Call> Cluster::take_calls() {
  if (samplers_.wants_full_weights() && !std::exchange(awaits_full_weights_, true)) {
    trainers_.submit_to_all(task::SendWeights{});
  }
  samplers_.dispatch();
  return outbox_.take_calls();
}

void Cluster::receive(WorkerId worker, ByteView body, std::span<const BlobId> blobs) {
  if (worker >= trainers_.size()) return samplers_.receive(worker, body);
  const std::shared_ptr<Job> job = trainers_.receive(worker, body, blobs);
  if (job && job->is<task::Open>()) check_opened(*job);
  if (job && !job->pieces.empty()) publish(*job);
}

void Cluster::check_opened(const Job& job) {
  opened_ = std::get<outcome::Opened>(job.outcomes.front());
  for (int rank = 1; rank < trainers_.size(); ++rank) {
    const auto& other = std::get<outcome::Opened>(job.outcomes[rank]);
    opened_.state_bytes += other.state_bytes;
    require(other.plan.state.leanness.gradients == opened_.plan.state.leanness.gradients, "trainers 0 and ",
            rank,
            " have planned their memory differently, and only one keeps its gradients in BF16; set "
            "optimizer.lean_gradients to on");
    // Hopper's kernels and their portable twins are one choice: they sum in the same order.
    require((other.gpu_kernels == "fp4") == (opened_.gpu_kernels == "fp4"), "trainer 0 has the ",
            opened_.gpu_kernels, " kernels, and trainer ", rank, " the ", other.gpu_kernels,
            " ones, which round otherwise; set engine.gpu_kernels to portable");
  }
  if (opened_.gpu_kernels.empty()) return;
  Settings for_samplers = settings_;
  for_samplers.engine.gpu_kernels = choose<GpuKernels>("engine.gpu_kernels", opened_.gpu_kernels);
  spec_.settings = for_samplers.to_json();
}

void Cluster::publish(Job& job) {
  WeightTransfer update{job.sent_version, job.is<task::SendWeights>()};
  std::ranges::move(std::exchange(job.pieces, {}), std::back_inserter(update.pieces));
  if (update.is_full) awaits_full_weights_ = false;
  samplers_.publish(update);
}

void Cluster::start_step(TrainTask& task) {
  std::vector<Responses> updates = std::exchange(task.updates, {});
  std::vector<TrainTask> tasks(trainers_.size(), task);
  for (int rank = 1; rank < trainers_.size(); ++rank) {
    tasks[rank].probe.reset();
    tasks[rank].reports_norms = false;
  }
  for (Responses& update : updates) {
    std::vector<Responses> shards = shard(std::move(update), trainers_.size(), settings_.algorithm);
    for (int rank = 0; rank < trainers_.size(); ++rank)
      tasks[rank].updates.push_back(std::move(shards[rank]));
  }
  step_ = trainers_.submit({std::make_move_iterator(tasks.begin()), std::make_move_iterator(tasks.end())});
}

std::optional<StepResult> Cluster::take_step() {
  if (!step_->is_done) return std::nullopt;
  const RolloutPool::Counters counters = samplers_.take_counters();
  StepResult result{.metrics = {{"seconds_training", step_->seconds},
                                {"samplers", samplers_.size()},
                                {"turns_reissued", counters.reissued_samples},
                                {"weight_bytes", step_->weight_bytes}},
                    .sampling = counters.stats};
  for (const Outcome& outcome : step_->outcomes) result.report.add(std::get<StepReport>(outcome));
  return result;
}

void Cluster::start_saving(const std::filesystem::path& folder, Json progress) {
  saving_ = {folder, std::move(progress),
             trainers_.submit_to_all(task::Save{std::filesystem::absolute(folder)})};
}

bool Cluster::is_saved(bool /*wait*/) {
  if (!saving_) return true;
  if (!saving_->job->is_done) return false;
  auto [folder, progress, job] = std::move(*saving_);
  saving_.reset();
  Json tensors = Json::object();
  for (const Outcome& result : job->outcomes) {
    const auto& saved = std::get<outcome::Saved>(result);
    tensors.update(Json::parse(saved.tensors));
    progress["optimizer_updates"] = saved.optimizer_updates;
  }
  write_manifest(folder, tensors, progress);
  return true;
}

void Cluster::resume(const std::filesystem::path& folder, Version version, Index optimizer_updates) {
  trainers_.submit_to_all(task::Resume{std::filesystem::absolute(folder), version, optimizer_updates});
}

void Cluster::start_saving_model(const std::filesystem::path& folder) {
  trainers_.submit_to_all(task::Save{std::filesystem::absolute(folder), true});
}

}  // namespace halfbyte
