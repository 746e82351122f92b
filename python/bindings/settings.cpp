#include "backend/open.h"
#include "bindings.h"
#include "checkpoint/recipe_file.h"
#include "settings/checks.h"

namespace halfbyte::python {

void bind_settings(nb::module_& module) {
  nb::class_<SamplingSettings>(module, "Sampling");  // NOLINT(bugprone-unused-raii)

  nb::class_<Settings>(module, "Settings")
      .def(
          "__init__",
          [](Settings* self, std::string_view json) { new (self) Settings(Settings::from_json(json)); },
          "json"_a = "{}")
      .def(
          "sections",
          [](const Settings& self) { return nb::module_::import_("json").attr("loads")(self.to_json()); },
          nb::sig("def sections(self) -> dict[str, dict[str, typing.Any]]"), "Every field, by section.")
      .def("training_warnings", &training_warnings)
      .def_ro("sampling", &Settings::sampling);

  nb::class_<BackendOptions>(module, "BackendOptions")
      .def(
          "__init__",
          [](BackendOptions* self, std::string kernels, bool poison) {
            new (self) BackendOptions{.kernels = std::move(kernels), .poison = poison};
          },
          "kernels"_a = "", "poison"_a = false);

  module.def("recorded_settings", [](const std::filesystem::path& folder) {
    const std::optional<Recipe> recipe = read_recipe_file(folder);
    return recipe ? std::optional(Settings{.recipe = *recipe}) : std::nullopt;
  });
  module.def("cpu_kernel_families", &cpu_kernel_families);
  module.def("gpu_is_present", &gpu_is_present, ReleaseGil());
}

}  // namespace halfbyte::python
