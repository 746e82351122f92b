#include "tools/audit/choice.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "engine/weight_sizes.h"

namespace halfbyte::audit {

Recipe keeping(Recipe recipe, std::span<const int> layers) {
  recipe.keep_first_layers = recipe.keep_last_layers = 0;
  for (const int layer : layers) recipe.keep.push_back(concat("layers.", layer));
  return recipe;
}

std::vector<Index> costs_of_keeping(const ModelConfig& config, const Recipe& recipe) {
  const Index least = weight_bytes({config, keeping(recipe, {})});
  std::vector<Index> costs;
  for (int layer = 0; layer < config.depth(); ++layer) {
    costs.push_back(weight_bytes({config, keeping(recipe, std::array{layer})}) - least);
  }
  return costs;
}

std::vector<int> most_sensitive(std::span<const double> gains, std::span<const Index> costs, Index room) {
  std::vector<int> order;
  for (int layer = 0; layer < std::ssize(costs); ++layer) {
    if (costs[layer] > 0) order.push_back(layer);
  }
  std::ranges::stable_sort(order, std::greater{},
                           [&](int layer) { return gains[layer] / static_cast<double>(costs[layer]); });
  std::vector<int> chosen;
  for (const int layer : order) {
    if (costs[layer] > room) continue;
    room -= costs[layer];
    chosen.push_back(layer);
  }
  std::ranges::sort(chosen);
  return chosen;
}

std::vector<int> last_layers(std::span<const Index> costs, Index room) {
  std::vector<int> chosen;
  for (int layer = static_cast<int>(costs.size()) - 1; layer >= 0 && costs[layer] <= room; --layer) {
    room -= costs[layer];
    if (costs[layer] > 0) chosen.insert(chosen.begin(), layer);
  }
  return chosen;
}

}  // namespace halfbyte::audit
