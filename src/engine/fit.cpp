#include "engine/fit.h"

#include <algorithm>

#include "core/check.h"
#include "model/adapters.h"

namespace halfbyte {
namespace {

bool blocks_divide(const Model& model, Format format) {
  return std::ranges::all_of(model.parameters.base(), [&](const Parameter& parameter) {
    return !parameter.is_linear() || parameter.cols % block_size(format) == 0;
  });
}

/// Ever smaller. A model whose shapes the blocks of a format do not divide goes without that step.
std::vector<Recipe> smaller_recipes(const Model& model) {
  Recipe recipe = model.precision.recipe();
  if (recipe.format != Format::kNvfp4 || !blocks_divide(model, Format::kNvfp4)) return {};
  recipe.keep_first_layers = recipe.keep_last_layers = 0;
  std::vector<Recipe> recipes = {recipe};
  if (!recipe.quantize_attention && blocks_divide(model, Format::kMxfp8)) {
    const TensorNames& names = model.config.names;
    Recipe& eight = recipes.emplace_back(recipe);
    eight.eight_bit.insert(eight.eight_bit.end(), {names.query, names.key, names.value, names.output});
    if (!recipe.quantize_shared_experts &&
        std::ranges::count(model.parameters.all, Role::kSharedExpert, &Parameter::role) > 0) {
      const auto& [gate, up, down] = names.shared_expert;
      eight.eight_bit.insert(eight.eight_bit.end(), {gate, up, down});
    }
  }
  recipe.quantize_attention = recipe.quantize_shared_experts = true;
  recipes.push_back(recipe);
  return recipes;
}

}  // namespace

bool fits(const Model& model, const Workload& workload) {
  Settings settings = workload.settings;
  settings.recipe = model.precision.recipe();
  return find_plan(model, settings, workload.purpose, workload.capacity, workload.longest_prompt,
                   workload.rank)
      .has_value();
}

Recipe recipe_that_fits(const Model& model, const Workload& workload) {
  Recipe recipe = model.precision.recipe();
  for (const Recipe& smaller : smaller_recipes(model)) {
    if (fits(model.under(recipe), workload)) break;
    recipe = smaller;
  }
  // Weights that train keep their rounding in memory, so a run may fit only without one.
  const bool holds_rounding = workload.purpose == Purpose::kTraining && !model.has_adapters();
  if (!holds_rounding || recipe.calibration_tokens >= 0 || fits(model.under(recipe), workload)) return recipe;
  Recipe plain = model.precision.recipe();
  plain.calibration_tokens = 0;
  return recipe_that_fits(model.under(plain), workload);
}

std::string advise_on_fitting(const Model& model, const Workload& workload) {
  const Recipe& given = model.precision.recipe();
  const auto fits_under_auto = [&](const Model& any) {
    if (given.format == Format::kFp32 || !blocks_divide(any, Format::kNvfp4)) return false;
    Recipe recipe = Recipe::named("auto");
    recipe.kv_format = given.kv_format;
    return fits(any.under(recipe_that_fits(any.under(recipe), workload)), workload);
  };
  if (model.has_adapters() || workload.purpose != Purpose::kTraining) {
    const bool can_choose = workload.settings.lora.adapter.empty() && given.preset != "auto";
    return can_choose && fits_under_auto(model)
               ? " It would fit with --recipe auto, which quantizes as much more as it must"
               : "";
  }
  constexpr int kSmallRank = 8;
  const Model adapted(model.config, given, new_adapters(model.config, {.rank = kSmallRank}));
  if (fits(adapted, workload)) return concat(" It would fit with --lora ", kSmallRank);
  if (fits_under_auto(adapted)) return concat(" It would fit with --lora ", kSmallRank, " --recipe auto");
  return " It would not fit with --lora either";
}

}  // namespace halfbyte
