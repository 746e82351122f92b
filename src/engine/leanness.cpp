#include "engine/leanness.h"

#include <algorithm>
#include <array>

#include "core/check.h"

namespace halfbyte {

std::vector<Leanness> allowed_leanness(const Settings& all_settings) {
  OptimizerSettings settings = all_settings.optimizer;
  if (all_settings.recipe.format == Format::kFp32) settings.lean_gradients = Toggle::kOff;
  const std::array toggles = {settings.lean_gradients, settings.lean_first_moment, settings.lean_masters,
                              settings.lean_second_moment};
  std::vector<Leanness> all;
  for (unsigned mask = 0; mask < 16; ++mask) {
    const auto has = [&](unsigned bit) { return (mask >> bit & 1U) != 0; };
    const auto agrees = [&](unsigned bit) {
      return toggles[bit] == Toggle::kAuto || has(bit) == (toggles[bit] == Toggle::kOn);
    };
    if (agrees(0) && agrees(1) && agrees(2) && agrees(3)) all.push_back({has(0), has(1), has(2), has(3)});
  }
  return all;
}

std::vector<std::vector<Leanness>> tiers_of_leanness(const Model& model, const Settings& settings,
                                                     bool has_peers) {
  if (model.has_adapters()) {
    std::vector<Leanness> choices;
    for (const Leanness& any : allowed_leanness(settings)) {
      const Leanness own{.gradients = any.gradients};
      if (std::ranges::count(choices, own) == 0) choices.push_back(own);
    }
    return {choices};
  }
  const Toggle toggle = settings.optimizer.leaner_gradients;
  require(toggle != Toggle::kOn || !has_peers,
          "optimizer.leaner_gradients is for a single GPU; turn it off on a cluster");
  const std::vector<Leanness> usual = allowed_leanness(settings);
  std::vector<Leanness> leaner;
  for (Leanness leanness : usual) {
    leanness.int8_gradients =
        leanness.gradients && leanness.second_moment && settings.optimizer.kind == OptimizerKind::kAdamW;
    if (leanness.int8_gradients) leaner.push_back(leanness);
  }
  if (toggle == Toggle::kOff || has_peers || leaner.empty()) return {usual};
  if (toggle == Toggle::kOn) return {leaner};
  return {usual, leaner};
}

}  // namespace halfbyte
