#pragma once

// Which encodings of the optimizer's state a memory plan may try, and in what order.

#include <vector>

#include "trainer/state.h"

namespace halfbyte {

/// The settings' choices among all 16, most exact first.
std::vector<Leanness> allowed_leanness(const Settings& all_settings);

/// INT8 gradients are a tier of their own, for a run that fits in no other way. Trainers cannot sum them
/// among themselves. Adapters have one choice, that of the gradients' type.
std::vector<std::vector<Leanness>> tiers_of_leanness(const Model& model, const Settings& settings,
                                                     bool has_peers);

}  // namespace halfbyte
