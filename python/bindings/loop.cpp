#include "rl/loop.h"

#include <nanobind/stl/unique_ptr.h>

#include "passive.h"

namespace halfbyte::python {
namespace {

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

  bind_passive<RlLoop, Engine>(module, "Loop")
      .def(nb::init<std::shared_ptr<SharedEngine>, const Curriculum&>(), "engine"_a, "curriculum"_a)
      .def_prop_ro(
          "steps_taken",
          [](SharedLoop<RlLoop, Engine>& self) { return self.use(std::mem_fn(&RlLoop::steps_taken)); })
      .def_prop_ro(
          "is_updating",
          [](SharedLoop<RlLoop, Engine>& self) { return self.use(std::mem_fn(&RlLoop::is_updating)); })
      .def("restart_clock", locked<Engine>(&RlLoop::restart_clock))
      .def("start_saving", locked<Engine>(&RlLoop::start_saving))
      .def("is_saved", locked<Engine>(&RlLoop::is_saved), "wait"_a)
      .def("resume", locked<Engine>(&RlLoop::resume));

  bind_evaluation<Engine>(module, "Evaluation");
  nb::borrow<nb::class_<SharedEngine>>(module.attr("Engine"))
      .def("start_loop",
           [](std::shared_ptr<SharedEngine> self, const Curriculum& curriculum) {
             return std::make_unique<SharedLoop<RlLoop, Engine>>(std::move(self), curriculum);
           })
      .def("start_evaluation", [](std::shared_ptr<SharedEngine> self, const Curriculum& curriculum,
                                  const SamplingSettings& sampling, int samples, std::int64_t seed) {
        return std::make_unique<SharedLoop<EvaluationOn<Engine>, Engine>>(std::move(self), curriculum,
                                                                          sampling, samples, seed);
      });
}

}  // namespace halfbyte::python
