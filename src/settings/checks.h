#pragma once

#include <string>
#include <vector>

#include "settings/fields.h"

namespace halfbyte {

void check_range(std::string_view key, double value, Range range);
void check(const FourOverSix& options);
void check(const SamplingSettings& sampling);

/// The recipe with `trainer_format` in the place of `format`.
Recipe trainer_recipe(Recipe recipe);

/// Whether the trainer computes the sampler's own log-probs, given the same weights.
bool matches_sampler(const Recipe& recipe);

/// What `Algorithm::importance` comes to: never kAuto.
Importance importance_of(const Settings& settings);

/// How many older versions of its weights the trainer keeps.
int replayed_versions(const Settings& settings);

/// A replayed token must have come from one version alone, so replay overrides `RlSettings::kv_on_update`.
KvOnUpdate kv_on_update_of(const Settings& settings);

/// What a user who trains with these settings should know.
std::vector<std::string> training_warnings(const Settings& settings);

}  // namespace halfbyte
