// The pure functions of src/rl: the estimates for evaluations, and the losses for tests.

#include "bindings.h"
#include "core/check.h"
#include "rl/advantages.h"
#include "rl/estimates.h"
#include "rl/loss.h"

namespace halfbyte::python {
namespace {

using Values = std::vector<double>;

Values group_advantages(const Settings& settings, const Values& rewards, const std::vector<int>& lengths,
                        const std::vector<int>& roles) {
  Group group;
  for (std::size_t index = 0; index < rewards.size(); ++index) {
    Episode& episode = group.episodes.emplace_back();
    episode.reward = rewards[index];
    episode.role = roles.empty() ? 0 : roles.at(index);
    episode.rollout.records.resize(lengths.empty() ? 1 : lengths.at(index));
  }
  return advantages(group, settings.algorithm, settings.sampling.max_tokens);
}

std::vector<TokenLoss> response_loss(const Settings& settings, double advantage, const Values& current,
                                     const Values& old, const Values& sampled, const Values& reference) {
  std::vector<TokenLogProbs> tokens;
  for (std::size_t index = 0; index < current.size(); ++index) {
    tokens.push_back({current[index], old.at(index), sampled.at(index),
                      reference.empty() ? std::nullopt : std::optional(reference.at(index))});
  }
  const ResponseTerms terms = response_terms(settings.algorithm, advantage, tokens);
  std::vector<TokenLoss> losses;
  for (const TokenLogProbs& token : tokens) losses.push_back(token_loss(settings.algorithm, terms, token));
  return losses;
}

}  // namespace

void bind_losses(nb::module_& module) {
  nb::class_<TokenLoss>(module, "TokenLoss")
      .def_ro("value", &TokenLoss::value)
      .def_ro("gradient", &TokenLoss::gradient)
      .def_ro("kl", &TokenLoss::kl);
  module.def("advantages", &group_advantages, "settings"_a, "rewards"_a, "lengths"_a = std::vector<int>(),
             "roles"_a = std::vector<int>());
  module.def("response_loss", &response_loss, "settings"_a, "advantage"_a, "current"_a, "old"_a, "sampled"_a,
             "reference"_a = Values());
  module.def(
      "token_shares",
      [](const Settings& settings, const std::vector<int>& lengths) {
        return token_shares(settings.algorithm.averaging, lengths, settings.sampling.max_tokens);
      },
      "settings"_a, "lengths"_a);

  module.def("pass_at", &pass_at, "tries"_a, "samples"_a, "passed"_a);
  module.def("estimate_mean", [](const Values& values) {
    const auto [mean, low, high] = estimate_mean(values);
    return std::tuple(mean, low, high);
  });
  module.def("estimate_ratio", [](const Values& totals, const Values& counts) {
    const auto [value, standard_error] = estimate_ratio(totals, counts);
    return std::pair(value, standard_error);
  });
}

}  // namespace halfbyte::python
