#pragma once

// Which layers to keep in BF16. Nothing here touches a device.

#include <span>
#include <vector>

#include "model/model.h"

namespace halfbyte::audit {

/// `recipe`, keeping these layers in place of its first and last ones. Its `keep` patterns stay.
Recipe keeping(Recipe recipe, std::span<const int> layers);

/// What keeping each layer adds to the weights of `keeping(recipe, {})`.
std::vector<Index> costs_of_keeping(const ModelConfig& config, const Recipe& recipe);

/// Takes layers by falling gain for each byte, while they fit in `room`. The result ascends.
std::vector<int> most_sensitive(std::span<const double> gains, std::span<const Index> costs, Index room);

/// The longest run of last layers that fits in `room`.
std::vector<int> last_layers(std::span<const Index> costs, Index room);

}  // namespace halfbyte::audit
