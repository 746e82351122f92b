#include "tools/audit/audit.h"

#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "checkpoint/model_folder.h"

namespace halfbyte::python {
namespace {

using audit::Audit;
using audit::Report;

void construct(Audit* place, const std::filesystem::path& folder, const Settings& settings,
               std::optional<std::int64_t> random_seed, const std::vector<Tokens>& prompts,
               const std::vector<Tokens>& responses, bool is_sampled, Index budget,
               const OwnRounding& rounding) {
  new (place) Audit(origin_of(folder, random_seed, rounding).merged(settings), settings, prompts, responses,
                    is_sampled, budget);
}

void check(const std::filesystem::path& folder, const Settings& settings, Index budget) {
  Audit::checked_budget(read_model_config(folder), settings.recipe, budget);
}

}  // namespace

void bind_audit(nb::module_& module) {
  nb::class_<Report>(module, "AuditReport")
      .def_ro("recipes", &Report::recipes)
      .def_ro("layers", &Report::layers)
      .def_ro("backward", &Report::backward)
      .def_ro("choices", &Report::choices)
      .def_ro("last", &Report::last)
      .def_ro("sensitive", &Report::sensitive)
      .def_ro("totals", &Report::totals)
      .def_prop_ro("settings", [](const Report& report) { return Settings{.recipe = report.recipe}; });
  nb::class_<Audit>(module, "Audit")
      .def("__init__", &construct, "folder"_a, "settings"_a, "random_seed"_a, "prompts"_a, "responses"_a,
           "is_sampled"_a, "budget"_a, "rounding"_a = nb::none())
      .def_static("check", &check)
      .def("step", &Audit::step, ReleaseGil())
      .def_prop_ro("steps_left", &Audit::steps_left)
      .def_prop_ro("report", &Audit::report)
      .def_prop_ro("warnings", &Audit::warnings)
      .def_prop_ro("device", &Audit::device);
}

}  // namespace halfbyte::python
