#include "halfbyte/policy.h"

#include "calibration/calibration.h"
#include "checkpoint/adapter_folder.h"
#include "checkpoint/quantization_config.h"
#include "checkpoint/recipe_file.h"
#include "core/check.h"
#include "engine/learner.h"
#include "settings/checks.h"

namespace halfbyte {
namespace {

std::filesystem::path base_folder_of(const std::filesystem::path& folder) {
  if (!AdapterFolder::is_in(folder)) return folder;
  std::filesystem::path base = AdapterFolder(folder).base().name;
  require(std::filesystem::is_directory(base), folder.string(), " is an adapter of \"", base.string(),
          "\", which is no folder here; load the base's folder, with this one as lora.adapter");
  return base;
}

/// An adapter's folder stands for its base under `lora.adapter`.
Settings with_adapter(Settings settings, const std::filesystem::path& folder) {
  if (AdapterFolder::is_in(folder)) settings.lora.adapter = folder.string();
  return settings;
}

std::unique_ptr<Engine> open_folder(const std::filesystem::path& folder, const Settings& settings,
                                    Purpose purpose) {
  return open_calibrated(Origin::in_folder(base_folder_of(folder)), with_adapter(settings, folder), purpose);
}

}  // namespace

Policy::Policy(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}
Policy::Policy(Policy&&) noexcept = default;
Policy& Policy::operator=(Policy&&) noexcept = default;
Policy::~Policy() = default;

Policy Policy::load(const std::filesystem::path& folder) {
  std::optional<Recipe> recipe = read_recipe_file(folder);
  if (!recipe) recipe = default_recipe(base_folder_of(folder));
  return load(folder, {.recipe = recipe.value_or(Recipe{})});
}

Policy Policy::load(const std::filesystem::path& folder, const Settings& settings) {
  return Policy(open_folder(folder, settings, Purpose::kInference));
}

std::vector<Rollout> Policy::generate(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                                      std::int64_t seed) {
  return engine_->generate(prompts, sampling, seed);
}

std::vector<std::vector<float>> Policy::score(std::span<const Tokens> prompts,
                                              std::span<const Tokens> completions, double temperature) {
  return engine_->score(prompts, completions, temperature);
}

Learner::Learner(std::unique_ptr<Engine> engine)
    : Policy(std::move(engine)), learner_(std::make_unique<EngineLearner>(this->engine())) {}
Learner::Learner(Learner&&) noexcept = default;
Learner& Learner::operator=(Learner&&) noexcept = default;
Learner::~Learner() = default;

Learner Learner::load(const std::filesystem::path& folder, const Settings& settings) {
  Learner learner(open_folder(folder, settings, Purpose::kTraining));
  const LoraSettings& lora = learner.engine().settings().lora;
  if (!lora.is_on() || !lora.adapter.empty())
    learner.learner_->reopen(lora.is_on() ? std::filesystem::path(lora.adapter) : folder);
  return learner;
}

Learner Learner::random(const std::string& config, std::uint64_t seed, const Settings& settings) {
  const Origin origin = Origin::random(ModelConfig::parse(config, "the config"), seed);
  return Learner(open_calibrated(origin, settings, Purpose::kTraining));
}

std::int64_t Learner::next_seed() {
  const std::int64_t seed = learner_->seed();
  learner_->advance_seed();
  return seed;
}

std::vector<std::vector<float>> Learner::backward(std::span<const Tokens> prompts,
                                                  std::span<const Tokens> completions,
                                                  std::span<const std::vector<float>> weights,
                                                  double temperature) {
  return learner_->backward(prompts, completions, weights, temperature);
}

double Learner::step(double learning_rate) { return learner_->step(learning_rate); }

double Learner::supervise(std::span<const Tokens> prompts, std::span<const Tokens> completions,
                          double learning_rate) {
  return learner_->supervise(prompts, completions, learning_rate);
}

void Learner::save(const std::filesystem::path& folder) { save(folder, true); }

void Learner::save(const std::filesystem::path& folder, bool with_optimizer) {
  learner_->save(folder, with_optimizer);
}

}  // namespace halfbyte
