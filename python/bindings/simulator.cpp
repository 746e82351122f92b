#include "tools/simulator/simulator.h"

#include "bindings.h"
#include "tools/simulator/cards.h"

namespace halfbyte::python {
namespace {

using simulator::Candidate;
using simulator::Outcome;
using simulator::Scenario;
using simulator::Setup;

std::vector<std::tuple<int, double, double>> timeline(const Outcome& outcome) {
  std::vector<std::tuple<int, double, double>> bars;
  for (const auto& [sampler, start, end] : outcome.timeline) bars.emplace_back(sampler, start, end);
  return bars;
}

nb::typed<nb::dict, nb::str, bool> cards() {
  nb::dict is_measured;
  for (const simulator::Card& card : simulator::Card::all()) {
    is_measured[nb::cast(card.name)] = card.is_measured();
  }
  return is_measured;
}

}  // namespace

void bind_simulator(nb::module_& module) {
  nb::class_<Setup>(module, "Setup")
      .def(nb::init<>())
      .def_rw("card", &Setup::card)
      .def_rw("samplers", &Setup::samplers)
      .def_rw("trainers", &Setup::trainers)
      .def_rw("link", &Setup::link_gbps)
      .def_rw("host_memory", &Setup::host_gib)
      .def_rw("prompt_tokens", &Setup::prompt_tokens)
      .def_rw("median_length", &Setup::median_length)
      .def_rw("sigma", &Setup::sigma);

  nb::class_<Outcome>(module, "Outcome")
      .def_ro("totals", &Outcome::totals)
      .def_ro("history", &Outcome::history)
      .def_prop_ro("timeline", &timeline);

  nb::class_<Candidate>(module, "Candidate")
      .def_ro("settings", &Candidate::settings)
      .def_ro("tokens_per_second", &Candidate::tokens_per_second)
      .def_ro("speedup", &Candidate::speedup)
      .def_ro("drift", &Candidate::drift)
      .def_ro("is_stable", &Candidate::is_stable)
      .def_ro("is_on_frontier", &Candidate::is_on_frontier)
      .def_ro("is_best", &Candidate::is_best);

  nb::class_<Scenario>(module, "Scenario")
      .def("__init__",
           [](Scenario* self, const std::string& config, const std::string& origin, const Settings& settings,
              const Setup& setup) {
             new (self) Scenario{ModelConfig::parse(config, origin), settings, setup};
           })
      .def_prop_ro("has_shared_experts",
                   [](const Scenario& self) {
                     return std::ranges::any_of(self.config.layers,
                                                [](auto& layer) { return layer.mlp.has_shared_expert(); });
                   })
      .def("simulate", &simulator::simulate, ReleaseGil())
      .def(
          "explore",
          [](const Scenario& self, bool recipe, bool max_staleness, bool sync_every) {
            return simulator::explore(self, {recipe, max_staleness, sync_every});
          },
          "recipe"_a, "max_staleness"_a, "sync_every"_a, ReleaseGil());

  module.def("cards", &cards);
  module.def("card_name",
             [](std::string_view text) { return std::string(simulator::Card::named(text).name); });
  module.def(
      "card_capacity",
      [](std::string_view card, double host_gib) { return simulator::Card::named(card).capacity(host_gib); },
      "card"_a, "host_gib"_a);
  module.attr("TIMELINE_STEPS") = simulator::kTimelineSteps;
}

}  // namespace halfbyte::python
