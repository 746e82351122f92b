#include "engine/learner.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "checkpoint/adapter_folder.h"
#include "core/check.h"
#include "settings/checks.h"

namespace halfbyte {
namespace {

void check_token_weights(std::span<const Tokens> completions, std::span<const std::vector<float>> weights) {
  require(weights.size() == completions.size(), "there are ", completions.size(), " completions but ",
          weights.size(), " arrays of weights; give one for each");
  for (std::size_t index = 0; index < weights.size(); ++index) {
    const std::vector<float>& row = weights[index];
    require(row.size() == completions[index].size(), "completion ", index, " has ", completions[index].size(),
            " tokens but ", row.size(), " weights; give one for each token");
    for (std::size_t token = 0; token < row.size(); ++token) {
      require(std::isfinite(row[token]), "weight ", token, " of completion ", index, " is ", row[token],
              "; weights must be finite in FP32");
    }
  }
}

}  // namespace

std::vector<Scores> EngineLearner::backward(Scorer::Rollouts rollouts, const std::vector<bool>& has_gradient,
                                            double temperature, const TokenGradient& gradient,
                                            Teacher* teacher, const Weights* older) {
  std::vector<Scores> scores(rollouts.size());
  for (const bool goes_back : {false, true}) {
    std::vector<std::int32_t> places;
    std::vector<const Rollout*> chosen;
    for (std::int32_t place = 0; place < std::ssize(rollouts); ++place) {
      if (has_gradient[place] != goes_back) continue;
      places.push_back(place);
      chosen.push_back(rollouts[place]);
    }
    const TokenGradient by_place = [&](const Target& target, float value) {
      return gradient({places[target.rollout], target.index}, value);
    };
    Scorer& scorer = engine_.scorer();
    std::vector<Scores> results = goes_back ? scorer.accumulate(chosen, temperature, by_place, teacher, older)
                                            : scorer.score(chosen, temperature, {}, teacher, older);
    for (std::size_t index = 0; index < places.size(); ++index) {
      scores[places[index]] = std::move(results[index]);
    }
  }
  has_gradient_ = true;
  return scores;
}

std::vector<std::vector<float>> EngineLearner::backward(std::span<const Tokens> prompts,
                                                        std::span<const Tokens> completions,
                                                        std::span<const std::vector<float>> weights,
                                                        double temperature) {
  check(SamplingSettings{.temperature = temperature});
  const std::vector<Rollout> rollouts = engine_.join(prompts, completions);
  check_token_weights(completions, weights);
  if (rollouts.empty()) return {};
  std::vector<bool> has_gradient;
  for (const std::vector<float>& row : weights) {
    has_gradient.push_back(std::ranges::any_of(row, [](float weight) { return weight != 0; }));
  }
  reserve_buffers();
  const auto gradient = [&](const Target& target, float /*log_prob*/) {
    return -weights[target.rollout][target.index];
  };
  std::vector<std::vector<float>> log_probs;
  for (Scores& scores : backward(addresses_of(rollouts), has_gradient, temperature, gradient)) {
    log_probs.push_back(std::move(scores.log_probs));
  }
  return log_probs;
}

double EngineLearner::accumulate_likelihood(std::span<const Tokens> prompts,
                                            std::span<const Tokens> completions) {
  const std::vector<Rollout> rollouts = engine_.join(prompts, completions);
  double tokens = 0;
  for (const Tokens& completion : completions) tokens += static_cast<double>(completion.size());
  require(tokens > 0, "a supervised step needs at least one completion token");
  double loss = 0;
  backward(addresses_of(rollouts), std::vector(rollouts.size(), true), 1.0,
           [&](const Target& /*target*/, float log_prob) {
             loss -= log_prob / tokens;
             return static_cast<float>(-1 / tokens);
           });
  return loss;
}

double EngineLearner::update(double learning_rate) {
  check_range("the learning rate", learning_rate, kMagnitude);
  require(has_gradient_, "there is no gradient to take a step with; call backward first");
  has_gradient_ = false;
  return engine_.optimizer().step(learning_rate);
}

double EngineLearner::step(double learning_rate) {
  const double norm = update(learning_rate);
  engine_.set_version(steps() + 1);
  engine_.sync_sampler(KvOnUpdate::kRecompute);
  return norm;
}

double EngineLearner::supervise(std::span<const Tokens> prompts, std::span<const Tokens> completions,
                                double learning_rate) {
  check_range("the learning rate", learning_rate, kMagnitude);
  reserve_buffers();
  const double loss = accumulate_likelihood(prompts, completions);
  step(learning_rate);
  return loss;
}

double EngineLearner::learning_rate() const {
  return scheduled_rate(engine_.settings().optimizer, steps(), engine_.settings().rl.steps);
}

std::int64_t EngineLearner::seed() const {
  return static_cast<std::int64_t>(RandomKey(engine_.settings().rl.seed).child(draws_).bits() >> 2);
}

void EngineLearner::start_saving(const std::filesystem::path& folder, Json progress) {
  progress["optimizer_updates"] = engine_.optimizer().updates();
  writer_.start(folder, engine_.backend(), engine_.optimizer().state(), progress);
}

void EngineLearner::restore(const std::filesystem::path& folder, Version version, Index optimizer_updates) {
  if (AdapterFolder::is_in(folder)) AdapterFolder(folder).check_same(engine_.model());
  require(!engine_.model().has_adapters() || !std::filesystem::exists(folder / "config.json"),
          folder.string(),
          " is of a run that trains every weight; leave out --lora, or give it as --model of a new run");
  Optimizer& optimizer = engine_.optimizer();
  const std::vector<Arena::Buffer> state = optimizer.state();
  SavedState(folder, state).restore(engine_.backend(), state);
  optimizer.set_updates(optimizer_updates);
  optimizer.publish_all();
  engine_.set_version(version);
}

void EngineLearner::save(const std::filesystem::path& folder, bool with_optimizer) {
  const Model& model = engine_.model();
  require(!model.has_adapters() || !std::filesystem::exists(folder / "config.json"), folder.string(),
          " holds a whole model, which would be loaded in place of the adapter; choose another folder");
  const std::filesystem::path state = folder / kOptimizerFolder;
  // An earlier state must not outlive the weights that it belongs to.
  if (SavedState::is_in(state)) SavedState::discard(state);
  engine_.save_model(folder);
  if (model.has_adapters() && model.is_calibrated()) model.config.rounding->save(folder);
  if (!with_optimizer) return;
  const Json settings = Json::parse(engine_.settings().to_json());
  const Json& rl = settings["rl"];
  make_folder(state);
  start_saving(
      state,
      {{"step", steps()},
       {"draws", draws_},
       {"settings",
        {{"optimizer", settings["optimizer"]}, {"rl", {{"seed", rl["seed"]}, {"steps", rl["steps"]}}}}}});
  is_saved(true);
}

bool EngineLearner::reopen(const std::filesystem::path& folder) {
  const std::filesystem::path state = folder / kOptimizerFolder;
  if (!std::filesystem::exists(state / kStateManifest)) return false;
  const Json progress = read_progress(state);
  const auto count = [&](const char* key) {
    const Json value = progress.value(key, Json());
    require(value.is_number_unsigned() && value < std::numeric_limits<Version>::max(), state.string(),
            ": the manifest is damaged: its \"", key, "\" is ", show(value));
    return value.get<Version>();
  };
  draws_ = count("draws");
  restore(state, count("step"), count("optimizer_updates"));
  engine_.sync_sampler(KvOnUpdate::kRecompute);
  return true;
}

}  // namespace halfbyte
