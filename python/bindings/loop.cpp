#include "rl/loop.h"

#include "bindings.h"
#include "checkpoint/model_folder.h"
#include "cluster/cluster.h"
#include "rl/evaluation.h"

namespace halfbyte::python {
namespace {

/// A loop that is made, used and destroyed under the lock of its engine or cluster, which it keeps alive.
class SharedLoop {
 public:
  template <typename Host, typename Make>
  SharedLoop(const std::shared_ptr<Shared<Host>>& host, Make make) : lock_(host), loop_(host->use(make)) {}
  SharedLoop(const SharedLoop&) = delete;
  SharedLoop& operator=(const SharedLoop&) = delete;
  ~SharedLoop() {
    lock_->run([&] { loop_.reset(); });
  }

  template <typename Work>
  auto use(Work&& work) {
    return lock_->run([&] { return work(*loop_); });
  }

 private:
  std::shared_ptr<Lock> lock_;
  std::unique_ptr<EpisodeLoop> loop_;
};

/// It frees its teacher under the engine's lock.
class SharedSupervision {
 public:
  SharedSupervision(const std::shared_ptr<SharedEngine>& shared,
                    const std::optional<std::filesystem::path>& teacher, const std::string& adapter)
      : engine_(shared), supervision_(shared->use([&](Engine& engine) {
          return std::make_unique<Supervision>(
              engine, teacher ? std::optional(Origin::in_folder(*teacher).merged(
                                    {.recipe = Recipe::named("bf16"), .lora = {.adapter = adapter}}))
                              : std::nullopt);
        })) {}
  SharedSupervision(const SharedSupervision&) = delete;
  SharedSupervision& operator=(const SharedSupervision&) = delete;
  ~SharedSupervision() {
    engine_->run([&] { supervision_.reset(); });
  }

  const std::shared_ptr<SharedEngine>& engine() const { return engine_; }
  const Supervision* get() const { return supervision_.get(); }

  std::vector<double> evaluate(const std::vector<Demonstration>& demonstrations) {
    return engine_->run([&] { return supervision_->evaluate(demonstrations); });
  }

 private:
  std::shared_ptr<SharedEngine> engine_;
  std::unique_ptr<Supervision> supervision_;
};

Index teacher_bytes(const std::filesystem::path& folder, const Settings& settings, const Capacity& capacity,
                    int longest_prompt) {
  return Supervision::measure(read_model_config(folder), settings, capacity, longest_prompt);
}

struct SharedRlLoop : SharedLoop {
  SharedRlLoop(const SharedSupervision& supervision, const Curriculum& curriculum)
      : SharedLoop(supervision.engine(), [&](Engine& engine) {
          return std::make_unique<RlLoop>(engine, curriculum, supervision.get());
        }) {}

  template <typename Host>
  SharedRlLoop(const std::shared_ptr<Shared<Host>>& shared, const Curriculum& curriculum)
      : SharedLoop(shared, [&](Host& host) { return std::make_unique<RlLoop>(host, curriculum); }) {}
};

struct SharedEvaluation : SharedLoop {
  template <typename Host>
  SharedEvaluation(const std::shared_ptr<Shared<Host>>& shared, const Curriculum& curriculum,
                   const SamplingSettings& sampling, int samples, std::int64_t seed)
      : SharedLoop(shared, [&](Host& host) {
          return std::make_unique<Evaluation>(host.sampler(), host.model().config, curriculum, sampling,
                                              samples, seed);
        }) {}
};

/// Binds a method of a loop's episodes.
template <typename... Arguments>
auto of_episodes(auto method) {
  return [method](SharedLoop& self, Arguments... arguments) {
    return self.use([&](EpisodeLoop& loop) { return (loop.episodes().*method)(arguments...); });
  };
}

template <typename... Arguments>
auto of_rl_loop(auto method) {
  return [method](SharedRlLoop& self, Arguments... arguments) {
    return self.use([&](EpisodeLoop& loop) { return (static_cast<RlLoop&>(loop).*method)(arguments...); });
  };
}

template <typename Host>
void bind_constructors(nb::class_<SharedRlLoop, SharedLoop>& loop,
                       nb::class_<SharedEvaluation, SharedLoop>& evaluation) {
  using Held = std::shared_ptr<Shared<Host>>;
  loop.def(nb::init<Held, const Curriculum&>(), "host"_a, "curriculum"_a);
  evaluation.def(nb::init<Held, const Curriculum&, const SamplingSettings&, int, std::int64_t>(), "host"_a,
                 "curriculum"_a, "sampling"_a, "samples"_a, "seed"_a);
}

void bind_events(nb::module_& module) {
  nb::class_<PromptWanted>(module, "PromptWanted")
      .def_ro("ticket", &PromptWanted::ticket)
      .def_ro("prompt", &PromptWanted::prompt)
      .def_ro("epoch", &PromptWanted::epoch);
  nb::class_<Turn>(module, "Turn")
      .def_ro("ticket", &Turn::ticket)
      .def_ro("sample", &Turn::sample)
      .def_ro("tokens", &Turn::tokens)
      .def_prop_ro("truncated", [](const Turn& self) { return self.finish == Finish::kLength; });
  nb::class_<Events>(module, "Events")
      .def_ro("wanted", &Events::wanted)
      .def_ro("turns", &Events::turns)
      .def_ro("update", &Events::update)
      .def_ro("trained", &Events::trained)
      .def_ro("discarded", &Events::discarded)
      .def_rw("idle", &Events::idle)
      .def_ro("done", &Events::done);
}

}  // namespace

void bind_loop(nb::module_& module) {
  bind_events(module);
  nb::class_<Curriculum>(module, "Curriculum")
      .def(nb::init<std::int64_t, int>(), "prompts"_a, "longest_prompt"_a);

  nb::class_<SharedLoop>(module, "EpisodeLoop", "include/halfbyte/loop.h describes the methods.")
      .def("step", [](SharedLoop& self) { return self.use(std::mem_fn(&EpisodeLoop::step)); })
      .def_prop_ro("awaits_caller", of_episodes(&Episodes::awaits_caller))
      .def("begin_all", of_episodes<Ticket, const Tokens&, const std::vector<int>&>(&Episodes::begin_all),
           "ticket"_a, "prompt"_a, "limits"_a = std::vector<int>())
      .def("begin", of_episodes<Ticket, int, const Tokens&, int>(&Episodes::begin), "ticket"_a, "sample"_a,
           "prompt"_a, "role"_a = 0)
      .def("extend", of_episodes<Ticket, int, const Tokens&>(&Episodes::extend), "ticket"_a, "sample"_a,
           "tokens"_a)
      .def("finish", of_episodes<Ticket, int, double>(&Episodes::finish), "ticket"_a, "sample"_a, "reward"_a)
      .def("demonstrate", of_episodes<Ticket, const std::vector<Demonstration>&>(&Episodes::demonstrate),
           "ticket"_a, "demonstrations"_a);

  nb::class_<SharedSupervision>(module, "Supervision", "src/rl/supervision.h describes the methods.")
      .def(nb::init<std::shared_ptr<SharedEngine>, std::optional<std::filesystem::path>, std::string>(),
           "engine"_a, "teacher"_a = nb::none(), "adapter"_a = "")
      .def_static("teacher_bytes", &teacher_bytes, "folder"_a, "settings"_a, "capacity"_a, "longest_prompt"_a)
      .def("evaluate", &SharedSupervision::evaluate, "demonstrations"_a);

  using Folder = const std::filesystem::path&;
  nb::class_<SharedRlLoop, SharedLoop> loop(module, "Loop");
  loop.def(nb::init<const SharedSupervision&, const Curriculum&>(), "supervision"_a, "curriculum"_a,
           nb::keep_alive<1, 2>())
      .def_prop_ro("steps_taken", of_rl_loop(&RlLoop::steps_taken))
      .def_prop_ro("is_updating", of_rl_loop(&RlLoop::is_updating))
      .def("restart_clock", of_rl_loop(&RlLoop::restart_clock))
      .def("start_saving", of_rl_loop<Folder>(&RlLoop::start_saving))
      .def("is_saved", of_rl_loop<bool>(&RlLoop::is_saved), "wait"_a)
      .def("resume", of_rl_loop<Folder>(&RlLoop::resume));
  nb::class_<SharedEvaluation, SharedLoop> evaluation(module, "Evaluation");
  bind_constructors<Engine>(loop, evaluation);
  bind_constructors<Cluster>(loop, evaluation);

  nb::borrow<nb::class_<SharedEngine>>(module.attr("Engine"))
      .def("start_loop", [](const std::shared_ptr<SharedEngine>& self,
                            const Curriculum& curriculum) { return new SharedRlLoop(self, curriculum); })
      .def("start_evaluation", [](const std::shared_ptr<SharedEngine>& self, const Curriculum& curriculum,
                                  const SamplingSettings& sampling, int samples, std::int64_t seed) {
        return new SharedEvaluation(self, curriculum, sampling, samples, seed);
      });
}

}  // namespace halfbyte::python
