#include "engine/machine.h"

#include "backend/open.h"
#include "core/check.h"
#include "engine/engine.h"
#include "engine/fit.h"

namespace halfbyte {

Machine machine_to_plan_for(const Model& model, const Settings& settings, Purpose purpose, MachineSizes sizes,
                            int longest_prompt, std::optional<Rank> rank) {
  constexpr double kH200Gib = 139;
  constexpr double kUsualHostGib = 128;
  const auto bytes = [](double gib) { return static_cast<Index>(gib * 0x1p30); };
  const Device asked = settings.recipe.format == Format::kFp32 ? Device::kCpu : settings.engine.device;
  const Index host = bytes(sizes.host > 0 ? sizes.host : kUsualHostGib);
  if (const double device = sizes.device > 0 ? sizes.device : settings.engine.device_memory_gib; device > 0) {
    return {{asked != Device::kCpu, bytes(device), host}};
  }
  require(asked != Device::kCuda || gpu_is_present(),
          "this machine has no GPU to measure; give its size with --device-memory");
  std::vector<std::string> warnings;
  Capacity own = Capacity::of(*open_device(settings, {}, warnings));
  if (!own.is_gpu) own.host_bytes = 0;
  if (sizes.host > 0) (own.is_gpu ? own.host_bytes : own.device_bytes) = host;
  if (own.is_gpu || asked == Device::kCpu) return {own};

  const auto fits_in = [&](Capacity capacity) {
    const Workload workload{settings, purpose, capacity, longest_prompt, rank};
    const bool chooses = settings.recipe.preset == "auto";
    return fits(chooses ? model.under(recipe_that_fits(model, workload)) : model, workload);
  };
  // What no amount of memory would mend is refused under this machine's name.
  if (fits_in(own) || !fits_in({.device_bytes = Index{1} << 60})) return {own};
  return {{true, bytes(kH200Gib), host}, true};
}

}  // namespace halfbyte
