#pragma once

// What would make a run fit that does not: quantizing more of the model, or training adapters.

#include "engine/plan.h"

namespace halfbyte {

/// What `plan_memory` needs to know beside the model, whose recipe outranks the settings'.
struct Workload {
  Settings settings{};
  Purpose purpose = Purpose::kInference;
  Capacity capacity{};
  int longest_prompt = kAssumedPromptTokens;
  std::optional<Rank> rank{};
};

bool fits(const Model& model, const Workload& workload);

/// What `auto` makes of the model's recipe: as it is if that fits, and else the first that does as ever more
/// is quantized: the kept layers, then attention and shared experts in 8 bits, then those in 4. If none does,
/// the last. Failing that, whole weights go through the same steps uncalibrated. What `recipe.keep` names
/// stays in BF16.
Recipe recipe_that_fits(const Model& model, const Workload& workload);

/// For a run that does not fit: a sentence on whether it would with adapters or under `auto`, or nothing.
std::string advise_on_fitting(const Model& model, const Workload& workload);

}  // namespace halfbyte
