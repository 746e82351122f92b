#include "bindings.h"
#include "checkpoint/model_folder.h"
#include "engine/fit.h"
#include "engine/weight_sizes.h"
#include "settings/fields.h"

namespace halfbyte::python {

nb::dict describe(const MemoryPlan& plan) {
  nb::list lines;
  for (const PlanLine& line : plan.lines) {
    nb::dict row;
    row["name"] = line.name;
    row["precision"] = line.precision;
    row["place"] = line.is_on_host || !plan.capacity.is_gpu ? "host" : "device";
    row["bytes"] = line.bytes;
    lines.append(row);
  }
  nb::dict result;
  result["lines"] = lines;
  result["on_gpu"] = plan.capacity.is_gpu;
  result["device_bytes"] = plan.bytes(false);
  result["device_capacity"] = plan.capacity.device_bytes;
  result["offloaded_bytes"] = plan.bytes(true);
  result["offload_capacity"] = plan.capacity.host_bytes;
  result["kv_tokens"] = plan.kv_tokens;
  result["kv_room_tokens"] = plan.kv_room;
  result["shared_bytes"] = plan.shared_bytes;
  result["micro_batch_tokens"] = plan.engine.micro_batch_tokens;
  result["recompute"] = name_of(plan.engine.recompute);
  result["lean_gradients"] = plan.state.leanness.gradients;
  result["lean_first_moment"] = plan.state.leanness.first_moment;
  result["lean_masters"] = plan.state.leanness.masters;
  result["lean_second_moment"] = plan.state.leanness.second_moment;
  result["leaner_gradients"] = plan.state.leanness.int8_gradients;
  return result;
}

namespace {

Workload workload_of(const Settings& settings, bool training, const Capacity& capacity, int longest_prompt,
                     int trainers) {
  return {settings, training ? Purpose::kTraining : Purpose::kInference, capacity, longest_prompt,
          trainers > 0 ? std::optional(Rank{0, trainers}) : std::nullopt};
}

nb::dict plan(const std::filesystem::path& folder, Settings settings, bool training, const Capacity& capacity,
              int longest_prompt, int trainers) {
  const Workload workload = workload_of(settings, training, capacity, longest_prompt, trainers);
  const Model given = Origin::in_folder(folder).model(settings);
  if (settings.recipe.preset == "auto") settings.recipe = recipe_that_fits(given, workload);
  const Model model = given.under(settings.recipe);
  nb::dict result =
      describe(plan_memory(model, settings, workload.purpose, capacity, longest_prompt, workload.rank));
  result["shrunk"] = weight_bytes(model) < weight_bytes(given) ? nb::cast(settings) : nb::none();
  const Index batch =
      std::min<Index>(Index{settings.rl.prompts} * settings.rl.group, settings.engine.max_sequences);
  const Index context = longest_prompt + settings.sampling.max_tokens / 2;
  nb::list speedups;
  for (const auto& [sequences, tokens] : {std::pair<Index, Index>{1, 1024}, {64, 1024}, {batch, context}}) {
    nb::dict row;
    row["batch"] = sequences;
    row["context"] = tokens;
    row["speedup"] = decode_speedup(model, sequences, tokens);
    speedups.append(row);
  }
  result["decode_speedups"] = speedups;
  return result;
}

Capacity free_capacity(const Settings& settings) {
  std::vector<std::string> warnings;
  return Capacity::of(*open_device(settings, {}, warnings));
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Capacity>(module, "Capacity")
      .def(nb::init<bool, Index, Index>(), "is_gpu"_a, "device_bytes"_a, "host_bytes"_a)
      .def_static("free", &free_capacity)
      .def_ro("is_gpu", &Capacity::is_gpu)
      .def_ro("device_bytes", &Capacity::device_bytes)
      .def_ro("host_bytes", &Capacity::host_bytes)
      .def_ro("is_integrated", &Capacity::is_integrated);
  nb::class_<Workload>(module, "Workload")
      .def(nb::new_(&workload_of), "settings"_a, "training"_a, "capacity"_a, "longest_prompt"_a,
           "trainers"_a = 0);
  module.def("plan", &plan, "folder"_a, "settings"_a, "training"_a, "capacity"_a, "longest_prompt"_a,
             "trainers"_a = 0);
  nb::borrow<nb::class_<SharedEngine>>(module.attr("Engine"))
      .def_prop_ro("plan", [](SharedEngine& self) { return describe(locked(&Engine::plan)(self)); })
      .def_prop_ro("free_bytes", locked([](Engine& engine) { return engine.backend().free_bytes(); }));
}

}  // namespace halfbyte::python
