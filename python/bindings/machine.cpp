#include "engine/machine.h"

#include "bindings.h"

namespace halfbyte::python {

void bind_machine(nb::module_& module) {
  module.def(
      "machine_to_plan_for",
      [](const std::filesystem::path& folder, const Settings& settings, bool training, double device_gib,
         double host_gib, int longest_prompt, int trainers) {
        const Machine machine = machine_to_plan_for(
            Origin::in_folder(folder).model(settings), settings,
            training ? Purpose::kTraining : Purpose::kInference, {device_gib, host_gib}, longest_prompt,
            trainers > 0 ? std::optional(Rank{0, trainers}) : std::nullopt);
        return std::pair(machine.capacity, machine.is_stand_in);
      },
      "folder"_a, "settings"_a, "training"_a, "device_gib"_a, "host_gib"_a, "longest_prompt"_a, "trainers"_a);
}

}  // namespace halfbyte::python
