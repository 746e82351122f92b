#include "halfbyte/policy.h"

#include "calibration/calibration.h"
#include "checkpoint/quantization_config.h"
#include "core/check.h"
#include "engine/learner.h"
#include "settings/checks.h"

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

Learner::Learner(std::unique_ptr<Engine> engine)
    : Policy(std::move(engine)), learner_(std::make_unique<EngineLearner>(this->engine())) {}
Learner::Learner(Learner&&) noexcept = default;
Learner& Learner::operator=(Learner&&) noexcept = default;
Learner::~Learner() = default;

Learner Learner::load(const std::filesystem::path& folder, const Settings& settings) {
  Learner learner(open_calibrated(Origin::in_folder(folder), settings, Purpose::kTraining));
  learner.learner_->reopen(folder);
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
  check_range("the learning rate", learning_rate, kMagnitude);
  double tokens = 0;
  for (const Tokens& completion : completions) tokens += static_cast<double>(completion.size());
  require(tokens > 0, "a supervised step needs at least one completion token");
  std::vector<std::vector<float>> weights;
  for (const Tokens& completion : completions) {
    weights.emplace_back(completion.size(), static_cast<float>(1 / tokens));
  }
  double loss = 0;
  for (const std::vector<float>& log_probs : backward(prompts, completions, weights)) {
    for (const float log_prob : log_probs) loss -= log_prob / tokens;
  }
  step(learning_rate);
  return loss;
}

void Learner::save(const std::filesystem::path& folder) { save(folder, true); }

void Learner::save(const std::filesystem::path& folder, bool with_optimizer) {
  learner_->save(folder, with_optimizer);
}

}  // namespace halfbyte
