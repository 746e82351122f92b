#include "tools/audit/audit.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/check.h"
#include "engine/weight_sizes.h"
#include "settings/fields.h"
#include "tools/audit/choice.h"
#include "tools/audit/errors.h"

namespace halfbyte::audit {
namespace {

constexpr Index kBatchRows = 1024;
constexpr auto kPresets = names("bf16", "mxfp8", "nvfp4", "nvfp4-baseline");
constexpr auto kChoices = names("none", "last", "sensitive");

/// Every other sequence, from `first` on.
Corpus half_of(const ModelConfig& config, const Settings& settings, std::span<const Tokens> prompts,
               std::span<const Tokens> responses, std::size_t first) {
  require(prompts.size() == responses.size() && prompts.size() >= 2,
          "an audit needs at least two sequences, one to choose layers by and one to hold out");
  std::vector<Rollout> rollouts;
  for (std::size_t index = first; index < prompts.size(); index += 2) {
    const std::string name = concat("sequence ", index);
    require(!prompts[index].empty() && !responses[index].empty(), name, " needs a prompt and a response");
    Rollout& rollout = rollouts.emplace_back();
    rollout.tokens = prompts[index];
    rollout.tokens.insert(rollout.tokens.end(), responses[index].begin(), responses[index].end());
    rollout.records.resize(responses[index].size());
    config.check_tokens(rollout.tokens, name);
    require(std::ssize(rollout.tokens) <= config.max_positions, name, " has ", rollout.tokens.size(),
            " tokens, beyond the model's context of ", config.max_positions, "; lower --max-tokens");
  }
  const int given = settings.engine.micro_batch_tokens;
  return {std::move(rollouts), given > 0 ? given : kBatchRows};
}

void add_estimate(Metrics& figures, const std::string& name, std::span<const double> sums,
                  const Corpus& corpus) {
  const layerwise::Estimate estimate = corpus.per_token(sums);
  figures[name] = estimate.mean;
  figures[name + "_error"] = estimate.error;
}

/// A rounding is fitted to one choice of layers, so other choices are compared without it.
Recipe plainly_rounded(Recipe recipe) {
  recipe.calibration_tokens = 0;
  return recipe;
}

/// By sequence, the KL that recipe `to` has less than recipe `from`.
std::vector<double> kl_saved(const Sweep& sweep, std::size_t from, std::size_t to) {
  std::vector<double> saved = sweep.divergence(from).kl;
  std::ranges::transform(saved, sweep.divergence(to).kl, saved.begin(), std::minus{});
  return saved;
}

}  // namespace

Index Audit::checked_budget(const ModelConfig& config, const Recipe& recipe, Index budget) {
  const Index least = weight_bytes({config, keeping(recipe, {})});
  require(is_quantized(recipe.format) && least != weight_bytes({config, Recipe::named("bf16")}),
          "the recipe ", recipe.preset,
          " quantizes nothing here, so there is nothing to audit; pass --recipe nvfp4");
  require(budget == 0 || budget >= least, "--budget is ", show_bytes(budget), ", but the weights take ",
          show_bytes(least), " (", least, " bytes) with no layer kept; give at least that");
  return budget > 0 ? budget : weight_bytes({config, recipe});
}

Audit::Audit(Origin origin, const Settings& settings, std::span<const Tokens> prompts,
             std::span<const Tokens> responses, bool is_sampled, Index budget)
    : origin_(std::move(origin)),
      given_(settings.recipe),
      recipe_(plainly_rounded(given_)),
      budget_(checked_budget(origin_.config, recipe_, budget)),
      weighting_(is_sampled ? layerwise::Weighting::kAlternating : layerwise::Weighting::kMean),
      choosing_(half_of(origin_.config, settings, prompts, responses, 0)),
      held_out_(half_of(origin_.config, settings, prompts, responses, 1)),
      backend_(open_device(settings, {}, warnings_)) {
  const Index needed = device_bytes();
  const Index available = backend_->free_bytes();
  require(needed <= available,
          "no room for the audit: one layer in three precisions with its gradients, the ",
          "model's ends and the activations of ", choosing_.rows + held_out_.rows, " tokens take ",
          show_bytes(needed), ", and ", device(), " has ", show_bytes(available),
          " free; lower --tokens, or use a larger device");
  report_.totals = {{"tokens", static_cast<double>(choosing_.tokens)},
                    {"held_out_tokens", static_cast<double>(held_out_.tokens)},
                    {"budget_bytes", static_cast<double>(budget_)},
                    {"device_bytes", static_cast<double>(needed)}};
  work_.emplace_back([this] { streamed_ = std::make_unique<StreamedModel>(*backend_, origin_); });
  plan_layers();
  plan_recipes();
  plan_gradients();
}

/// An upper bound, without the back end's own scratch.
Index Audit::device_bytes() const {
  const ModelConfig& config = origin_.config;
  const Model quantized(config, keeping(recipe_, {}));
  const Index rows = std::max(choosing_.batch_rows, held_out_.batch_rows);
  Index layer = 0;
  for (int index = 0; index < config.depth(); ++index) {
    layer = std::max(layer, Layer::bytes(quantized, index, rows, true));
  }
  const Index streams =
      std::max({Sweep::bytes(config, choosing_, config.depth() + 2, false),
                Sweep::bytes(config, held_out_, kPresets.size() + 3 + kChoices.size(), false),
                Sweep::bytes(config, choosing_, std::ssize(GradientComparison::recipes(recipe_)), true)});
  return layerwise::Ends::bytes(quantized, rows, true) + streams + 3 * layer;
}

void Audit::step() {
  if (work_.empty()) return;
  work_.front()();
  work_.pop_front();
}

void Audit::plan_sweep(const Corpus& corpus, std::function<Recipes()> recipes, bool for_backward,
                       const std::function<void(Layer&)>& before_layer) {
  work_.emplace_back([this, &corpus, recipes = std::move(recipes), for_backward] {
    sweep_.reset();
    sweep_ = std::make_unique<Sweep>(*streamed_, corpus, recipes(), for_backward);
  });
  for (int index = 0; index < origin_.config.depth(); ++index) {
    work_.emplace_back([this, &corpus, index, before_layer] {
      Layer plain(*streamed_, corpus, index, false);
      if (before_layer) before_layer(plain);
      sweep_->advance(plain);
    });
  }
}

void Audit::plan_comparison(const Corpus& corpus) {
  for (std::size_t batch = 0; batch < corpus.batches.size(); ++batch) {
    work_.emplace_back([this, batch] { sweep_->compare(batch); });
  }
}

/// The sweep runs BF16, the recipe with no layer kept, and then with each one kept.
void Audit::plan_layers() {
  const auto recipes = [this] {
    Recipes all{Recipe::named("bf16"), keeping(recipe_, {})};
    for (int layer = 0; layer < origin_.config.depth(); ++layer) {
      all.push_back(keeping(recipe_, std::array{layer}));
    }
    return all;
  };
  plan_sweep(choosing_, recipes, false, [this](Layer& plain) {
    report_.layers.push_back(quantization_errors(*backend_, choosing_, plain, sweep_->input(0, plain.index()),
                                                 sweep_->model(1).precision.recipe()));
  });
  plan_comparison(choosing_);
  work_.emplace_back([this] { choose(); });
}

void Audit::choose() {
  const std::vector<Index> costs = costs_of_keeping(origin_.config, recipe_);
  std::vector<double> gains;
  for (std::size_t layer = 0; layer < costs.size(); ++layer) {
    Metrics& row = report_.layers[layer];
    add_estimate(row, "kl_saved", kl_saved(*sweep_, 1, 2 + layer), choosing_);
    row["extra_bytes"] = static_cast<double>(costs[layer]);
    gains.push_back(row["kl_saved"]);
    require(std::isfinite(gains.back()),
            "the model's predictions on this text are not finite; check its weights");
  }
  const Index room = budget_ - weight_bytes(sweep_->model(1));
  report_.last = last_layers(costs, room);
  report_.sensitive = most_sensitive(gains, costs, room);
  report_.recipe = keeping(given_, report_.sensitive);
}

/// The sweep runs the presets, the given recipe if it is none of them, the choices, and the given recipe
/// under each format of the KV cache.
void Audit::plan_recipes() {
  Recipes named;
  bool is_preset = false;
  for (const std::string_view preset : kPresets) {
    const Recipe recipe = Recipe::named(preset);
    try {
      const Model model(origin_.config, recipe);
    } catch (const InputError& error) {
      warnings_.push_back(concat("leaving out the recipe ", preset, ": ", error.what()));
      continue;
    }
    is_preset = is_preset || Settings{.recipe = recipe}.to_json() == Settings{.recipe = given_}.to_json();
    named.push_back(recipe);
    report_.recipes.emplace_back(preset, Metrics{});
  }
  if (!is_preset) {
    named.push_back(given_);
    report_.recipes.emplace_back("given", Metrics{});
  }
  const auto recipes = [this, named] {
    Recipes all = named;
    all.insert(all.end(),
               {keeping(recipe_, {}), keeping(recipe_, report_.last), plainly_rounded(report_.recipe)});
    for (const KvFormat format : {KvFormat::kBf16, KvFormat::kInt8}) {
      if (origin_.config.obstacle_to_int8().empty()) all.emplace_back(given_).kv_format = format;
    }
    return all;
  };
  plan_sweep(held_out_, recipes, false);
  plan_comparison(held_out_);
  work_.emplace_back([this] {
    std::size_t next = 0;
    for (auto& [name, row] : report_.recipes) row = figures(next++);
    for (const std::string_view name : kChoices) report_.choices.emplace_back(name, figures(next++));
    add_estimate(report_.totals, "kl_saved_over_last", kl_saved(*sweep_, next - 2, next - 1), held_out_);
    if (next < sweep_->size())
      add_estimate(report_.totals, "kl_added_by_int8_kv", kl_saved(*sweep_, next + 1, next), held_out_);
  });
}

Metrics Audit::figures(std::size_t recipe) const {
  const layerwise::Divergence& divergence = sweep_->divergence(recipe);
  const auto tokens = static_cast<double>(held_out_.tokens);
  Metrics row{{"weight_bytes", static_cast<double>(weight_bytes(sweep_->model(recipe)))},
              {"loss", divergence.loss / tokens},
              {"top_token_agreement", static_cast<double>(divergence.agreements) / tokens},
              {"routing_flips", sweep_->routing_flips(recipe)}};
  add_estimate(row, "kl", divergence.kl, held_out_);
  return row;
}

void Audit::plan_gradients() {
  plan_sweep(choosing_, [this] { return GradientComparison::recipes(recipe_); }, true);
  work_.emplace_back(
      [this] { gradients_ = std::make_unique<GradientComparison>(*backend_, *sweep_, weighting_); });
  for (int index = origin_.config.depth() - 1; index >= 0; --index) {
    work_.emplace_back([this, index] {
      Layer plain(*streamed_, choosing_, index, true);
      gradients_->step_back(plain);
    });
  }
  work_.emplace_back([this] {
    const auto modes = names_of(BackwardMode{});
    for (std::size_t mode = 0; mode < modes.size(); ++mode) {
      report_.backward.emplace_back(modes[mode], gradients_->figures(static_cast<BackwardMode>(mode)));
    }
  });
}

}  // namespace halfbyte::audit
