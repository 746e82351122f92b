#include "engine/origin.h"

#include <algorithm>
#include <set>

#include "checkpoint/adapter_folder.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/run_state.h"
#include "model/adapters.h"

namespace halfbyte {
namespace {

/// Settings that say otherwise than the adapter would have no effect.
void check_agreement(const ModelConfig& config, const LoraSettings& settings,
                     std::span<const AdapterSpec> specs) {
  const auto check = [&](const char* key, bool agrees) {
    require(agrees, settings.adapter, " has rank ", specs.front().rank, ", alpha ", specs.front().alpha,
            " and targets of its own, so lora.", key,
            " cannot change that; leave it out, or merge the adapter with "
            "`halfbyte export --format hf` and start a new one on that");
  };
  const auto weights_of = [](std::span<const AdapterSpec> all) {
    std::set<ParameterId> weights;
    for (const AdapterSpec& spec : all) weights.insert(spec.weight);
    return weights;
  };
  check("rank", settings.rank == 0 || std::ranges::count(specs, settings.rank, &AdapterSpec::rank) > 0);
  check("alpha", settings.alpha == 0 || std::ranges::count(specs, settings.alpha, &AdapterSpec::alpha) > 0);
  check("targets",
        settings.targets.empty() ||
            weights_of(new_adapters(config, {.rank = 1, .targets = settings.targets})) == weights_of(specs));
}

}  // namespace

Origin Origin::in_folder(const std::filesystem::path& folder) { return {read_model_config(folder), folder}; }

Origin Origin::random(ModelConfig config, std::uint64_t seed) { return {std::move(config), {}, seed}; }

Origin Origin::as_base(const Settings& settings) const {
  Origin base = *this;
  if (!settings.lora.is_on()) return base;
  if (!config.base) {
    base.config.base =
        std::make_shared<BaseModel>(folder.empty() ? BaseModel::random(seed) : BaseModel::in_folder(folder));
  }
  if (!settings.lora.adapter.empty()) {
    ModelConfig trained = base.config;
    trained.rounding = AdapterFolder(settings.lora.adapter).rounding(config, settings.recipe);
    if (trained.rounding && Model(trained, settings.recipe).has_rounding()) base.config = std::move(trained);
  }
  return base;
}

Origin Origin::merged(const Settings& settings) const {
  if (settings.lora.adapter.empty()) return *this;
  Origin whole = as_base(settings);
  AdapterFolder(settings.lora.adapter).check_base(whole.model(settings));
  whole.merged_adapter = settings.lora.adapter;
  return whole;
}

Model Origin::model(const Settings& settings) const {
  const LoraSettings& lora = settings.lora;
  require(lora.is_on() || (lora.targets.empty() && lora.alpha == 0), "lora.",
          lora.targets.empty() ? "alpha" : "targets",
          " has no effect without an adapter, and every weight would train; add --lora with a rank");
  const std::vector<AdapterSpec> specs =
      lora.adapter.empty() ? new_adapters(config, lora) : AdapterFolder(lora.adapter).specs(config);
  if (!lora.adapter.empty()) check_agreement(config, lora, specs);
  return {as_base(settings).config, settings.recipe, specs};
}

std::unique_ptr<WeightSource> Origin::open(const Model& model) const {
  require(model.has_rounding() && model.precision.recipe().preset != "auto",
          "this recipe needs the model to be calibrated first; set recipe.calibration_tokens to 0, or name "
          "another recipe");
  std::unique_ptr<WeightSource> source;
  if (folder.empty()) {
    source = std::make_unique<RandomWeights>(model.config, seed, routes);
  } else if (SavedState::is_in(folder)) {
    source = std::make_unique<SavedState>(folder);
  } else {
    source = std::make_unique<FolderWeights>(folder, model);
  }
  if (merged_adapter.empty()) return source;
  const AdapterFolder adapter(merged_adapter);
  auto adapted = std::make_unique<const Model>(model.config, model.precision.recipe(), adapter.specs(config));
  std::unique_ptr<WeightSource> factors = adapter.open(*adapted);
  return std::make_unique<MergedWeights>(std::move(adapted), std::move(source), std::move(factors));
}

std::unique_ptr<WeightSource> Origin::open(const Model& model, const Settings& settings,
                                           std::vector<std::string>& warnings) const {
  std::unique_ptr<WeightSource> base = open(model);
  if (!model.has_adapters()) return base;
  if (settings.lora.adapter.empty()) {
    return std::make_unique<AdaptedWeights>(
        std::move(base), std::make_unique<NewAdapters>(model.parameters, settings.rl.seed));
  }
  const AdapterFolder adapter(settings.lora.adapter);
  if (!adapter.check_base(model)) {
    warnings.push_back(concat(settings.lora.adapter, " was trained on a base with other weights than ",
                              model.config.base->name, ", so this is another policy"));
  } else if (!adapter.has_same_config(model)) {
    warnings.push_back(concat("the config.json of ", model.config.base->name, " has changed since ",
                              settings.lora.adapter, " was trained, so this may be another policy"));
  }
  return std::make_unique<AdaptedWeights>(std::move(base), adapter.open(model));
}

}  // namespace halfbyte
