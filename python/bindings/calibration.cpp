#include "calibration/calibration.h"

#include "bindings.h"

namespace halfbyte::python {
namespace {

void construct_calibration(Calibration* place, const std::filesystem::path& folder, const Settings& settings,
                           std::optional<std::int64_t> random_seed, std::vector<Tokens> prompts,
                           Token first_token, int vocabulary, Tokens end_tokens, std::filesystem::path file,
                           bool measures, const std::optional<Workload>& workload) {
  new (place) Calibration(origin_of(folder, random_seed), settings,
                          {std::move(prompts), first_token, vocabulary, std::move(end_tokens)},
                          std::move(file), measures, workload);
}

OwnRounding rounding_of(const Calibration& calibration) {
  const auto file = std::dynamic_pointer_cast<const RoundingFile>(calibration.origin().config.rounding);
  if (!file || calibration.settings().recipe.calibration_tokens == 0) return std::nullopt;
  return std::const_pointer_cast<RoundingFile>(file);
}

}  // namespace

void bind_calibration(nb::module_& module) {
  nb::class_<RoundingFile>(module, "Rounding")
      .def(nb::init<const std::filesystem::path&>())
      .def_prop_ro("fingerprint", &RoundingFile::fingerprint)
      .def("save", &RoundingFile::save, ReleaseGil());
  module.attr("ROUNDING_FILE") = kRoundingFile;
  module.attr("ACCEPTABLE_KL") = kAcceptableKl;

  nb::class_<MeasuredRecipe>(module, "MeasuredRecipe")
      .def_prop_ro("settings", [](const MeasuredRecipe& self) { return Settings{.recipe = self.recipe}; })
      .def_prop_ro("kl", [](const MeasuredRecipe& self) { return self.kl.mean; })
      .def_ro("kl_on_a_larger_card", &MeasuredRecipe::kl_on_a_larger_card)
      .def_prop_ro("kl_error", [](const MeasuredRecipe& self) { return self.kl.error; });

  nb::class_<Calibration>(module, "Calibration")
      .def("__init__", &construct_calibration, "folder"_a, "settings"_a, "random_seed"_a, "prompts"_a,
           "first_token"_a, "vocabulary"_a, "end_tokens"_a, "file"_a, "measures"_a, "workload"_a = nb::none())
      .def("step", &Calibration::step, ReleaseGil())
      .def_prop_ro("is_done", &Calibration::is_done)
      .def_prop_ro("progress", &Calibration::progress)
      .def_prop_ro("settings", &Calibration::settings, nb::rv_policy::copy)
      .def_prop_ro("fits", &Calibration::fits)
      .def_prop_ro("shrinks", &Calibration::shrinks)
      .def_prop_ro("rounding", &rounding_of)
      .def_prop_ro("measured", &Calibration::measured, nb::rv_policy::copy)
      .def_prop_ro("chosen", &Calibration::chosen)
      .def_prop_ro("measured_tokens", &Calibration::measured_tokens);
}

}  // namespace halfbyte::python
