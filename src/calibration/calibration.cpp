#include "calibration/calibration.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "checkpoint/adapter_record.h"
#include "checkpoint/quantization_config.h"
#include "checkpoint/recipe_file.h"
#include "core/check.h"
#include "engine/weight_sizes.h"

namespace halfbyte {
namespace {

/// A choice rests on more tokens than a figure that is only reported.
constexpr Samples::Wanted kForChoosing{.held_out = 4096, .most_rounds = 4};
constexpr Samples::Wanted kForReporting{.held_out = 1024, .most_rounds = 1};
constexpr Index kCpuBatchRows = 1024;
constexpr Index kGpuBatchRows = 8192;

/// Enough for an expert of average load to see 12 rows for each of its inputs.
int usual_calibration_tokens(const Model& model) {
  Index tokens = 2048;
  for (const Parameter& parameter : model.parameters.all) {
    if (parameter.is_calibrated)
      tokens = std::max(tokens, 12 * parameter.cols * parameter.experts / parameter.active_experts);
  }
  return static_cast<int>(std::min<Index>(tokens, 1 << 18));
}

/// Whether the rounding is the one that the starting adapter was trained under.
bool has_adapters_rounding(const Origin& origin, const Settings& settings) {
  if (settings.lora.adapter.empty() || !origin.config.rounding) return false;
  const std::optional<AdapterRecord> record = AdapterRecord::read(settings.lora.adapter);
  return record && record->rounding == fingerprint_of(origin.config.rounding.get());
}

/// The recipe that the origin's rounding was fitted for, if it has one.
std::optional<Recipe> fitted_recipe(const Origin& origin, const Settings& settings) {
  if (has_adapters_rounding(origin, settings)) return read_recipe_file(settings.lora.adapter);
  return origin.config.rounding && !origin.folder.empty() ? read_recipe_file(origin.folder) : std::nullopt;
}

/// Whether the model's rounding serves, so that a trained policy keeps its very bits.
bool is_fitted(const Origin& origin, const Settings& settings) {
  const Recipe& recipe = settings.recipe;
  const std::optional<Recipe> fitted = fitted_recipe(origin, settings);
  return Model(origin.config, recipe).has_rounding() &&
         (!fitted || recipe.calibration_tokens <= 0 || has_adapters_rounding(origin, settings) ||
          recipe.calibration_tokens == fitted->calibration_tokens);
}

/// `auto`'s: the article's recipe, and then what is ever slower on a card with FP4 tensor cores.
std::vector<MeasuredRecipe> candidates_for(const Recipe& recipe) {
  if (recipe.preset != "auto") return {{recipe}};
  std::vector<MeasuredRecipe> all(3, {recipe});
  all[0].recipe.calibration_tokens = 0;
  all[2].recipe.activation_scope = ActivationScope::kNone;
  for (MeasuredRecipe& each : all)
    each.recipe.preset = each.recipe.activation_scope == ActivationScope::kNone ? "nvfp4-a16" : "nvfp4";
  if (recipe.calibration_tokens == 0) all.erase(all.begin());
  return all;
}

}  // namespace

bool Calibration::is_needed(const Origin& origin, const Settings& settings) {
  return settings.recipe.preset == "auto" || settings.recipe.calibration_tokens < 0 ||
         !is_fitted(origin.as_base(settings), settings);
}

Calibration::Calibration(const Origin& origin, const Settings& settings, CalibrationPrompts prompts,
                         std::filesystem::path file, bool measures, const std::optional<Workload>& workload)
    : origin_(origin.as_base(settings)),
      settings_(settings),
      prompts_(std::move(prompts)),
      file_(std::move(file)) {
  Recipe& recipe = settings_.recipe;
  // A quantized checkpoint has no unquantized model to fit to or to measure against.
  if (const std::optional<Recipe> stored =
          origin_.folder.empty() ? std::nullopt : stored_recipe(origin_.folder);
      stored && stored->format == recipe.format) {
    if (recipe.preset == "auto") {
      const Recipe given = std::exchange(recipe, default_recipe(origin_.folder).value_or(*stored));
      recipe.kv_format = given.kv_format;
      recipe.backward = given.backward;
      recipe.trainer_format = given.trainer_format;
      recipe.calibration_tokens = 0;
      shrink_to_fit(workload);
    }
    recipe.calibration_tokens = 0;
    is_done_ = true;
    return;
  }
  if (recipe.preset == "auto") {
    // Random weights under adapters serve to size a run, and have nothing to be fitted to or chosen by.
    const bool is_only_sized =
        origin_.folder.empty() && settings_.lora.is_on() && recipe.calibration_tokens <= 0;
    if (is_only_sized) recipe.calibration_tokens = 0;
    shrink_to_fit(workload);
    if (is_only_sized) recipe = candidates_for(recipe).front().recipe;
  }
  fits_ = !is_fitted(origin_, settings_);
  if (const std::optional<Recipe> fitted = fitted_recipe(origin_, settings_);
      fitted && !fits_ && recipe.calibration_tokens != 0) {
    recipe.calibration_tokens = fitted->calibration_tokens;
    if (recipe.preset == "auto") {
      recipe.preset = fitted->preset;
      recipe.activation_scope = fitted->activation_scope;
    }
  }
  const Model model(origin_.config, recipe);
  if (recipe.calibration_tokens < 0)
    recipe.calibration_tokens = model.is_calibrated() ? usual_calibration_tokens(model) : 0;
  const bool rounds = recipe.kv_format != KvFormat::kBf16 ||
                      weight_bytes(model) < weight_bytes({origin_.config, Recipe::named("bf16")});
  const bool chooses = recipe.preset == "auto";
  if (chooses || fits_ || (measures && rounds && recipe.format != Format::kFp32)) {
    measured_ = candidates_for(recipe);
  }
  is_done_ = measured_.empty();
}

void Calibration::shrink_to_fit(const std::optional<Workload>& workload) {
  if (!workload) return;
  const Model model = origin_.model(settings_);
  const Recipe roomy = std::exchange(settings_.recipe, recipe_that_fits(model, *workload));
  const Model smaller = model.under(settings_.recipe);
  if (weight_bytes(smaller) < weight_bytes(model)) roomy_ = roomy;
  // A run that cannot fit is refused before the minutes of calibrating.
  Settings planned = workload->settings;
  planned.recipe = settings_.recipe;
  plan_memory(smaller, planned, workload->purpose, workload->capacity, workload->longest_prompt,
              workload->rank);
}

double Calibration::progress() const {
  constexpr double kSampling = 0.5;
  if (is_done_) return 1;
  if (samples_) return kSampling * samples_->progress();
  return sweep_ ? kSampling + (1 - kSampling) * next_layer_ / (origin_.config.depth() + 1) : 0;
}

void Calibration::step() {
  if (is_done_) return;
  if (sweep_ && next_layer_ == origin_.config.depth()) return choose();
  if (sweep_) {
    layerwise::Layer plain(*streamed_, *held_out_, next_layer_++, false);
    if (fitter_) fitter_->advance(plain);
    return sweep_->advance(plain);
  }
  if (!samples_) {
    Samples::Wanted wanted = fits_ || measured_.size() > 1 ? kForChoosing : kForReporting;
    if (fits_) wanted.fitting = settings_.recipe.calibration_tokens;
    samples_ = std::make_unique<Samples>(origin_, settings_, std::move(prompts_), wanted);
  }
  samples_->is_done() ? start_sweep() : samples_->step();
}

void Calibration::start_sweep() {
  std::vector<Rollout> fitting = std::move(samples_->fitting());
  std::vector<Rollout> held_out = std::move(samples_->held_out());
  samples_.reset();
  std::vector<std::string> warnings;  // The engine that follows gives them too.
  backend_ = open_device(settings_, {}, warnings);
  const Index batch_rows = backend_->is_gpu() ? kGpuBatchRows : kCpuBatchRows;
  fitting_ = std::make_unique<layerwise::Corpus>(std::move(fitting), batch_rows);
  held_out_ = std::make_unique<layerwise::Corpus>(std::move(held_out), kCpuBatchRows);
  held_out_->batch_rows =
      std::max(held_out_->batch_rows, fitting_->batch_rows);  // It sizes the layers for both.

  const Model model(origin_.config, settings_.recipe);
  const Model plain(origin_.config, Recipe::named("bf16"));
  Index layer = 0;
  for (int index = 0; index < model.config.depth(); ++index) {
    layer = std::max(layer, layerwise::Layer::bytes(plain, index, held_out_->batch_rows, false) +
                                layerwise::Layer::bytes(model, index, held_out_->batch_rows, false));
  }
  const Index needed =
      layer + (fits_ ? Fitter::bytes(model, *fitting_) : 0) +
      layerwise::Ends::bytes(plain, held_out_->batch_rows, false) +
      layerwise::Sweep::bytes(model.config, *held_out_, std::ssize(measured_) * (roomy_ ? 2 : 1) + 1, false);
  const Index room = Capacity::of(*backend_).within(settings_.engine).device_bytes;
  require(needed <= room, "running the model a layer at a time takes ", show_bytes(needed),
          ", and there is room for ", show_bytes(room),
          "; raise engine.device_memory_gib, or use shorter prompts",
          fits_ ? " or fewer recipe.calibration_tokens" : "");

  Origin fitted = origin_;
  if (fits_) fitted.config.rounding = fitter_ = std::make_shared<Fitter>(model, *fitting_, file_);
  streamed_ = std::make_unique<layerwise::StreamedModel>(*backend_, fitted);
  if (fitter_) fitter_->start(*streamed_);
  std::vector<Recipe> recipes = {plain.precision.recipe()};
  for (const MeasuredRecipe& each : measured_) recipes.push_back(each.recipe);
  for (std::size_t index = 0; roomy_ && index < measured_.size(); ++index) {
    Recipe& larger = recipes.emplace_back(*roomy_);
    larger.calibration_tokens = measured_[index].recipe.calibration_tokens;
    larger.activation_scope = measured_[index].recipe.activation_scope;
  }
  sweep_ = std::make_unique<layerwise::Sweep>(*streamed_, *held_out_, recipes, false);
}

void Calibration::choose() {
  for (std::size_t batch = 0; batch < held_out_->batches.size(); ++batch) sweep_->compare(batch);
  for (std::size_t index = 0; index < measured_.size(); ++index) {
    measured_[index].kl = held_out_->per_token(sweep_->divergence(index + 1).kl);
    if (roomy_) {
      measured_[index].kl_on_a_larger_card =
          held_out_->per_token(sweep_->divergence(measured_.size() + index + 1).kl).mean;
    }
    require(std::isfinite(measured_[index].kl.mean),
            "the model's predictions are not finite; check its weights");
  }
  const auto kl_of = [](const MeasuredRecipe& each) { return each.kl.mean; };
  auto best = std::ranges::find_if(measured_,
                                   [&](const MeasuredRecipe& each) { return kl_of(each) < kAcceptableKl; });
  if (best == measured_.end()) best = std::ranges::min_element(measured_, {}, kl_of);
  chosen_ = best - measured_.begin();
  settings_.recipe = best->recipe;
  if (fitter_ && settings_.recipe.calibration_tokens != 0) {
    fitter_->finish();
    origin_.config.rounding = std::make_shared<RoundingFile>(file_);
  }
  sweep_.reset();
  streamed_.reset();
  fitter_.reset();
  backend_.reset();
  is_done_ = true;
}

std::unique_ptr<Engine> open_calibrated(const Origin& origin, const Settings& settings, Purpose purpose) {
  settings.check();
  if (!Calibration::is_needed(origin, settings)) return std::make_unique<Engine>(origin, settings, purpose);
  const std::filesystem::path file =
      std::filesystem::temp_directory_path() / concat(std::random_device()(), ".", kRoundingFile);
  const Tokens& ends = origin.config.end_tokens;
  std::vector<std::string> warnings;  // The engine gives them too.
  const Workload workload{settings, purpose, Capacity::of(*open_device(settings, {}, warnings))};
  Calibration calibration(
      origin, settings,
      {.first_token = !ends.empty() && ends.front() < origin.config.vocabulary ? ends.front() : 0}, file,
      false, workload);
  while (!calibration.is_done()) calibration.step();
  std::filesystem::remove(file);  // It stays open.
  return std::make_unique<Engine>(calibration.origin(), calibration.settings(), purpose);
}

}  // namespace halfbyte
