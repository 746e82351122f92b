#include "rl/workers.h"

#include "core/check.h"
#include "settings/checks.h"

namespace halfbyte {
namespace {

class LocalWorkers final : public Workers {
 public:
  LocalWorkers(Engine& engine, int longest_prompt, const Supervision* supervision)
      : engine_(engine), trainer_(engine, longest_prompt, supervision) {
    if (settings().algorithm.replay_routes) engine.sampler().record_routes();
    engine.optimizer().restart();
    engine.set_version(0);
    sync_weights();
  }

  const Settings& settings() const override { return engine_.settings(); }
  const Model& model() const override { return engine_.model(); }
  RolloutSource& sampler() override { return engine_.sampler(); }
  bool can_sample() const override { return true; }

  void start_step(TrainTask& task) override {
    const Stopwatch watch;
    const StepReport report = trainer_.step(task);
    if (task.syncs_weights) sync_weights();
    engine_.backend().synchronize();
    const Index preemptions = engine_.sampler().scheduler().counters().preemptions;
    result_ = {report,
               {{"seconds_training", watch.seconds()}},
               {.preemptions = preemptions - std::exchange(preemptions_before_, preemptions)}};
  }

  std::optional<StepResult> take_step() override {
    ensure(result_.has_value(), "a loop cannot go on after an update that failed");
    return std::exchange(result_, std::nullopt);
  }

  void start_saving(const std::filesystem::path& folder, Json progress) override {
    trainer_.learner().start_saving(folder, std::move(progress));
  }

  bool is_saved(bool wait) override { return trainer_.learner().is_saved(wait); }

  void resume(const std::filesystem::path& folder, Version version, Index optimizer_updates) override {
    trainer_.learner().restore(folder, version, optimizer_updates);
    sync_weights();
  }

 private:
  void sync_weights() { engine_.sync_sampler(kv_on_update_of(settings())); }

  Engine& engine_;
  Trainer trainer_;
  std::optional<StepResult> result_;
  Index preemptions_before_ = 0;
};

}  // namespace

std::unique_ptr<Workers> local_workers(Engine& engine, int longest_prompt, const Supervision* supervision) {
  return std::make_unique<LocalWorkers>(engine, longest_prompt, supervision);
}

}  // namespace halfbyte
