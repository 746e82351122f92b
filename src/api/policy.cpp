#include "halfbyte/policy.h"

#include "calibration/calibration.h"
#include "checkpoint/quantization_config.h"

namespace halfbyte {

Policy::Policy(std::unique_ptr<Engine> engine) : engine_(std::move(engine)) {}
Policy::Policy(Policy&&) noexcept = default;
Policy& Policy::operator=(Policy&&) noexcept = default;
Policy::~Policy() = default;

Policy Policy::load(const std::filesystem::path& folder) {
  return load(folder, {.recipe = default_recipe(folder).value_or(Recipe{})});
}

Policy Policy::load(const std::filesystem::path& folder, const Settings& settings) {
  return Policy(open_calibrated(Origin::in_folder(folder), settings, Purpose::kInference));
}

std::vector<Rollout> Policy::generate(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                                      std::int64_t seed) {
  return engine_->generate(prompts, sampling, seed);
}

std::vector<std::vector<float>> Policy::score(std::span<const Tokens> prompts,
                                              std::span<const Tokens> completions, double temperature) {
  return engine_->score(prompts, completions, temperature);
}

Learner Learner::load(const std::filesystem::path& folder, const Settings& settings) {
  return Learner(open_calibrated(Origin::in_folder(folder), settings, Purpose::kTraining));
}

Learner Learner::random(const std::string& config, std::uint64_t seed, const Settings& settings) {
  const Origin origin = Origin::random(ModelConfig::parse(config, "the config"), seed);
  return Learner(open_calibrated(origin, settings, Purpose::kTraining));
}

double Learner::supervise(std::span<const Tokens> prompts, std::span<const Tokens> completions,
                          double learning_rate) {
  return engine().supervise(prompts, completions, learning_rate);
}

void Learner::save(const std::filesystem::path& folder) { engine().save_model(folder); }

}  // namespace halfbyte
