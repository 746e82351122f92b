#include "rl/trainer.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>

#include "settings/checks.h"

namespace halfbyte {

/// The starting model, unquantized; or, under adapters, the starting policy on the trainer's own base.
struct Trainer::Reference {
  explicit Reference(Engine& engine)
      : model(reference_model(engine.trainer_model(), engine.settings())),
        weights(engine.backend(), model, engine.weights()),
        scorer(engine.backend(), model, weights, engine.plan().engine, nullptr, engine.shared_memory()) {
    if (!engine.model().has_adapters() || model.has_adapters()) engine.optimizer().publish_to(weights);
  }

  Model model;
  Weights weights;
  Scorer scorer;
};

/// One response within one update.
struct Trainer::Item {
  /// Until a pass has scored it ahead of time, `old` is empty and the current log-probs stand in.
  TokenLogProbs log_probs(std::size_t index, float current) const {
    return {current, old.empty() ? current : old[index], rollout->records[index].log_prob,
            reference.empty() ? std::nullopt : std::optional<double>(reference[index])};
  }

  /// `must_match` says of a record whether its score should equal the sampler's. Without `scores`, the
  /// sampler's figures stand in.
  void report_to(StepReport& report, const Scores* scores, const auto& must_match,
                 const auto& loss_of) const {
    for (std::size_t token = 0; token < rollout->records.size(); ++token) {
      TokenRecord record = rollout->records[token];
      if (!record.in_loss) continue;
      if (scores != nullptr) record.entropy = scores->entropies[token];
      const float current = scores != nullptr ? scores->log_probs[token] : record.log_prob;
      report.add_token(record, log_probs(token, current), loss_of(token, current), share);
      if (scores != nullptr) report.add_gap(log_probs(token, current), must_match(record));
    }
  }

  static std::vector<const Rollout*> rollouts_of(std::span<const Item> items) {
    std::vector<const Rollout*> rollouts;
    for (const Item& item : items) rollouts.push_back(item.rollout);
    return rollouts;
  }

  const Rollout* rollout = nullptr;
  ResponseTerms terms{};
  double share = 0;
  std::vector<float> old{};
  std::vector<float> reference{};
};

Index longest_rollout(const Settings& settings, const ModelConfig& config, int longest_prompt) {
  return std::min<Index>(Index{longest_prompt} + settings.sampling.max_tokens, config.max_positions);
}

Trainer::Trainer(Engine& engine, int longest_prompt, const Supervision* supervision)
    : engine_(engine),
      learner_(engine),
      replay_(engine),
      supervision_(supervision),
      algorithm_(engine.settings().algorithm),
      temperature_(engine.settings().sampling.temperature) {
  algorithm_.importance = importance_of(engine.settings());
  if (algorithm_.kl_beta > 0 || algorithm_.log_kl) reference_ = std::make_unique<Reference>(engine);
  if (algorithm_.replay_routes) engine.scorer().replay_routes();
  const Settings& settings = engine.settings();
  const Index longest = longest_rollout(settings, engine.model().config, longest_prompt);
  const Index total = Index{settings.rl.prompts} * settings.rl.group * longest;
  engine.scorer().reserve(total, longest);
  if (reference_) reference_->scorer.reserve(total, longest);
}

Trainer::~Trainer() = default;

StepReport Trainer::step(const TrainTask& task) {
  StepReport report(task.version);
  if (task.probe) {
    const Scores scores = engine_.scorer().score(std::array{&*task.probe}, temperature_).front();
    for (std::size_t index = 0; index < task.probe->records.size(); ++index) {
      report.add_probe(task.probe->records[index], scores.log_probs[index]);
    }
  }
  std::vector<Items> batch;
  for (const Responses& responses : task.updates) {
    Items& items = batch.emplace_back();
    for (const auto& [rollout, advantage, share] : responses) items.push_back({&rollout, {advantage}, share});
    if (supervision_ == nullptr) score_ahead(items, batch.size() == 1);
  }
  for (Items& items : batch) {
    if (supervision_ != nullptr) {
      supervise(items, report);
    } else {
      if (algorithm_.surrogate == Surrogate::kSequenceClip)
        set_response_terms(items, &items == &batch.front());
      reinforce(items, report);
    }
    replay_.keep_current();
    const double norm = learner_.update(task.learning_rate);
    if (task.reports_norms) report.add_update(norm);
  }
  engine_.set_version(task.version + 1);
  report.add_expert_load(engine_.scorer().expert_load());
  return report;
}

/// Takes the log-probs that must be known before the weights move. The first update needs no pass of its own,
/// unless its loss depends on whole responses' importance weights.
void Trainer::score_ahead(Items& items, bool is_first) const {
  const auto fill = [&](Scorer& scorer, std::vector<float> Item::* field) {
    std::vector<Scores> scores = scorer.score(Item::rollouts_of(items), temperature_);
    for (std::size_t index = 0; index < items.size(); ++index) {
      items[index].*field = std::move(scores[index].log_probs);
    }
  };
  const Settings& settings = engine_.settings();
  const bool may_differ_from_sampler =
      settings.rl.max_staleness > replayed_versions(settings) || !matches_sampler(settings.recipe);
  const bool weighs_responses = algorithm_.surrogate == Surrogate::kSequenceClip &&
                                algorithm_.importance != Importance::kNone && may_differ_from_sampler;
  if (!is_first || weighs_responses) fill(engine_.scorer(), &Item::old);
  if (reference_) fill(reference_->scorer, &Item::reference);
}

void Trainer::set_response_terms(Items& items, bool is_first) const {
  std::vector<Scores> now;
  if (!is_first) now = engine_.scorer().score(Item::rollouts_of(items), temperature_);
  for (std::size_t index = 0; index < items.size(); ++index) {
    Item& item = items[index];
    if (item.old.empty()) continue;
    const std::vector<float>& current = is_first ? item.old : now[index].log_probs;
    std::vector<TokenLogProbs> tokens;
    for (std::size_t token = 0; token < current.size(); ++token) {
      if (item.rollout->records[token].in_loss) tokens.push_back(item.log_probs(token, current[token]));
    }
    item.terms = response_terms(algorithm_, item.terms.advantage, tokens);
  }
}

/// Whether each item goes forward. Groups with no gradient do so only to have their log-probs checked, and a
/// keyed sample is enough for that: an eighth of their tokens, but no fewer than would cost next to nothing.
std::vector<bool> Trainer::choose_scored(const Items& items) const {
  constexpr Index kOneIn = 8;
  constexpr Index kLeastChecked = 2048;
  const auto lot_of = [&](const Item& item) {
    return key_of(item.rollout->prompt(), engine_.weights().version()).bits();
  };
  std::map<std::uint64_t, Index> dead_tokens;
  Index total = 0;
  for (const Item& item : items) {
    if (has_gradient(item.terms.advantage, algorithm_)) continue;
    dead_tokens[lot_of(item)] += std::ssize(item.rollout->records);
    total += std::ssize(item.rollout->records);
  }
  for (Index wanted = std::max(total / kOneIn, kLeastChecked); wanted > 0 && !dead_tokens.empty();) {
    wanted -= dead_tokens.extract(dead_tokens.begin()).mapped();
  }
  std::vector<bool> chosen;
  for (const Item& item : items)
    chosen.push_back(has_gradient(item.terms.advantage, algorithm_) || !dead_tokens.contains(lot_of(item)));
  return chosen;
}

void Trainer::reinforce(const Items& items, StepReport& report) {
  const auto loss_of = [&](const Item& item, std::size_t token, float log_prob) {
    return token_loss(algorithm_, item.terms, item.log_probs(token, log_prob));
  };
  const std::vector<bool> is_scored = choose_scored(items);
  std::vector<const Item*> scored;
  std::vector<const Rollout*> rollouts;
  std::vector<bool> with_gradient;
  for (std::size_t index = 0; const Item& item : items) {
    if (!is_scored[index++]) continue;
    scored.push_back(&item);
    rollouts.push_back(item.rollout);
    with_gradient.push_back(has_gradient(item.terms.advantage, algorithm_));
  }
  const std::vector<Scores> scores = replay_.backward(
      learner_, rollouts, with_gradient, temperature_, [&](const Target& target, float log_prob) {
        const Item& item = *scored[target.rollout];
        return static_cast<float>(item.share * loss_of(item, target.index, log_prob).gradient);
      });
  const auto must_match = [&](const TokenRecord& record) {
    return record.context_version == replay_.version_for(record);
  };
  for (std::size_t next = 0; const Item& item : items) {
    const Scores* own = next < scored.size() && scored[next] == &item ? &scores[next++] : nullptr;
    item.report_to(report, own, must_match, std::bind_front(loss_of, std::cref(item)));
  }
}

/// These losses are at temperature 1, whatever the sampler's was.
void Trainer::supervise(const Items& items, StepReport& report) {
  const auto gradient = [&](const Target& target, float /*value*/) {
    return static_cast<float>(items[target.rollout].share) * supervision_->slope();
  };
  const std::vector<Scores> scores = learner_.backward(
      Item::rollouts_of(items), std::vector(items.size(), true), 1, gradient, supervision_->teacher());
  const auto must_match = [&](const TokenRecord& record) {
    return (temperature_ == 0 || temperature_ == 1) && record.context_version == engine_.weights().version();
  };
  for (std::size_t index = 0; index < items.size(); ++index) {
    items[index].report_to(report, &scores[index], must_match, [&](std::size_t token, float /*log_prob*/) {
      return supervision_->loss(scores[index], token);
    });
  }
}

}  // namespace halfbyte
