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

/// What `Algorithm::delayed_gradient` comes to.
bool delays_gradient(const Settings& settings);

/// What a user who trains with these settings should know.
std::vector<std::string> training_warnings(const Settings& settings);

}  // namespace halfbyte
