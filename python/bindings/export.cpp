#include "export/export.h"

#include "bindings.h"
#include "checkpoint/adapter_folder.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/quantization_config.h"
#include "settings/choice.h"

namespace halfbyte::python {
namespace {

ExportReport export_folder(const std::filesystem::path& folder, const Settings& settings,
                           std::string_view format, const std::filesystem::path& out, Index shard_bytes,
                           std::vector<Tokens> prompts, int vocabulary, Tokens end_tokens,
                           const OwnRounding& rounding, Token first_token) {
  const std::optional<QuantizedLayout> layouts[] = {
      {}, QuantizedLayout::kModelOpt, QuantizedLayout::kCompressedTensors, {}};
  const std::size_t chosen =
      choose("--format", format, names("hf", "modelopt", "compressed-tensors", "peft"));
  return export_model(origin_of(folder, {}, rounding), settings,
                      {out, layouts[chosen], shard_bytes, std::move(prompts), vocabulary,
                       std::move(end_tokens), format == "peft", first_token});
}

}  // namespace

void bind_export(nb::module_& module) {
  nb::class_<Drift>(module, "Drift")
      .def_ro("serving", &Drift::serving)
      .def_ro("kl", &Drift::kl)
      .def_ro("standard_error", &Drift::standard_error);

  nb::class_<ExportReport>(module, "ExportReport")
      .def_ro("declares_activations", &ExportReport::declares_activations)
      .def_ro("measured_tokens", &ExportReport::measured_tokens)
      .def_ro("drifts", &ExportReport::drifts)
      .def_ro("warnings", &ExportReport::warnings);

  module.def("export_model", &export_folder, "folder"_a, "settings"_a, "format"_a, "out"_a, "shard_bytes"_a,
             "prompts"_a, "vocabulary"_a, "end_tokens"_a, "rounding"_a = nb::none(), "first_token"_a = 0,
             ReleaseGil());
  module.def("max_positions",
             [](const std::filesystem::path& folder) { return read_model_config(folder).max_positions; });
  module.def("vocabulary",
             [](const std::filesystem::path& folder) { return read_model_config(folder).vocabulary; });
  module.def("parameter_count", [](const std::filesystem::path& folder, const Settings& settings) {
    return count_parameters(Model(read_model_config(folder), settings.recipe));
  });
  module.def("adapter_parameter_count", [](const std::filesystem::path& folder, const Settings& settings) {
    const ParameterTable table = Origin::in_folder(folder).model(settings).parameters;
    Index count = 0;
    for (const Adapter& adapter : table.adapters) count += table[adapter.a].size() + table[adapter.b].size();
    return count;
  });
  module.def("is_adapter", &AdapterFolder::is_in);
  module.def("adapter_base", [](const std::filesystem::path& folder) {
    const BaseModel base = AdapterFolder(folder).base();
    return std::pair(base.name, base.revision);
  });
  module.def("stored_settings", [](const std::filesystem::path& folder) {
    const std::optional<Recipe> recipe = stored_recipe(folder);
    return recipe ? std::optional(Settings{.recipe = *recipe}) : std::nullopt;
  });
}

}  // namespace halfbyte::python
