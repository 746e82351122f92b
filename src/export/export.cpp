#include "export/export.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/check.h"
#include "export/static_scales.h"

namespace halfbyte {
namespace {

bool quantizes_anything(const Model& model) {
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    if (is_quantized(model.precision.format(id))) return true;
  }
  return false;
}

bool splits_experts(const Model& model) {
  return std::ranges::any_of(model.parameters.layers, [&](const LayerIds& layer) {
    return layer.routed && model.precision.format(layer.routed.gate_up.weight) !=
                               model.precision.format(layer.routed.down.weight);
  });
}

/// The policy's own completions, in two sets of one for each prompt.
struct Samples {
  Samples(Engine& engine, const ExportOptions& options) {
    if (options.vocabulary > 0) engine.sampler().set_vocabulary(options.vocabulary, options.end_tokens);
    // The estimate needs draws from the whole distribution, so top-p, top-k and greedy sampling are left out.
    const SamplingSettings& given = engine.settings().sampling;
    temperature = given.temperature > 0 ? given.temperature : 1;
    std::vector<Tokens> twice;
    for (const Tokens& prompt : options.prompts) twice.insert(twice.end(), 2, prompt);
    std::vector<Rollout> rollouts = engine.generate(
        twice, {.max_tokens = given.max_tokens, .temperature = temperature}, engine.settings().rl.seed);
    for (std::size_t index = 0; index < rollouts.size(); ++index) {
      (index % 2 == 0 ? calibration : held_out).push_back(std::move(rollouts[index]));
    }
  }

  double tokens() const {
    return std::accumulate(held_out.begin(), held_out.end(), 0.0, [](double total, const Rollout& rollout) {
      return total + static_cast<double>(rollout.records.size());
    });
  }

  /// The mean of r - 1 - log r, where r is the ratio of the scorer's probability to the policy's.
  Drift drift(std::string serving, Scorer& scorer) const {
    const std::vector<Scores> scores = scorer.score(addresses_of(held_out), temperature);
    std::vector<double> sums(held_out.size());
    for (std::size_t index = 0; index < held_out.size(); ++index) {
      for (std::size_t token = 0; token < held_out[index].records.size(); ++token) {
        const double log_ratio = scores[index].log_probs[token] - held_out[index].records[token].log_prob;
        sums[index] += std::expm1(log_ratio) - log_ratio;
      }
    }
    const double kl = std::accumulate(sums.begin(), sums.end(), 0.0) / tokens();
    double squares = 0;
    for (std::size_t index = 0; index < held_out.size(); ++index) {
      squares += std::pow(sums[index] - kl * static_cast<double>(held_out[index].records.size()), 2);
    }
    const auto count = static_cast<double>(held_out.size());
    return {std::move(serving), kl, count > 1 ? std::sqrt(squares * count / (count - 1)) / tokens() : NAN};
  }

  double temperature = 1;
  std::vector<Rollout> calibration;
  std::vector<Rollout> held_out;
};

/// The ways of serving that keep the quantized weights, and differ in the activations.
std::vector<Drift> activation_drifts(Engine& engine, const Samples& samples,
                                     std::span<const float> input_amax) {
  const auto measure = [&](const char* serving, ActivationScope scope, InputFilter filter = {}) {
    Recipe recipe = engine.settings().recipe;
    recipe.activation_scope = scope;
    recipe.four_over_six.enabled = false;
    const Model model = engine.model().under(recipe);
    Scorer scorer(engine.backend(), model, engine.weights(), engine.plan().engine);
    scorer.filter_inputs(std::move(filter));
    return samples.drift(serving, scorer);
  };
  std::vector<Drift> drifts = {measure("per-token", ActivationScope::kToken)};
  if (!input_amax.empty()) {
    StaticQuantizer quantizer(engine.backend(), engine.model(), input_amax);
    drifts.push_back(measure("static", ActivationScope::kNone, std::ref(quantizer)));
  }
  drifts.push_back(measure("weight-only", ActivationScope::kNone));
  return drifts;
}

/// Does all that needs the published weights.
std::optional<Samples> use_policy(const Origin& origin, const Settings& settings,
                                  const ExportOptions& options, ExportReport& report) {
  Engine engine(origin, settings, Purpose::kInference);
  report.warnings = engine.warnings();
  std::optional<Samples> samples;
  std::vector<float> input_amax;
  if (!options.prompts.empty()) {
    samples.emplace(engine, options);
    if (settings.recipe.format == Format::kNvfp4) {
      input_amax = calibrate(engine.backend(), engine.model(), engine.weights(), engine.plan().engine,
                             addresses_of(samples->calibration));
    }
    report.measured_tokens = static_cast<Index>(samples->tokens());
    report.drifts = activation_drifts(engine, *samples, input_amax);
  }
  if (options.layout) {
    const QuantizedFolder folder{*options.layout, input_amax, options.shard_bytes};
    write_quantized_folder(options.out, engine.backend(), engine.model(), engine.weights(), folder);
    report.declares_activations = folder.declares_activations(settings.recipe);
  }
  return samples;
}

void compare_with_bf16(const Origin& origin, Settings settings, const Samples& samples,
                       ExportReport& report) {
  settings.recipe = Recipe::named("bf16");
  try {
    Engine engine(origin, settings, Purpose::kInference);
    report.drifts.push_back(samples.drift("bf16", engine.scorer()));
  } catch (const InputError& error) {  // The export is whole, even where BF16 weights do not fit.
    report.warnings.push_back(concat("the KL under BF16 was not measured: ", error.what()));
  }
}

}  // namespace

ExportReport export_model(const Origin& origin, const Settings& settings, const ExportOptions& options) {
  const Model model(origin.config, settings.recipe);
  const bool is_plain = !quantizes_anything(model);
  require(!is_plain || !options.layout, "the recipe ", settings.recipe.preset,
          " quantizes nothing in this model; pass --recipe nvfp4 or mxfp8, or --format hf");
  ExportReport report;
  std::optional<Samples> samples;
  if (options.layout || (!is_plain && !options.prompts.empty())) {
    samples = use_policy(origin, settings, options, report);
  }
  if (!options.layout) {
    report.warnings.clear();
    const std::unique_ptr<Backend> backend = open_device(settings, {}, report.warnings);
    write_model_folder(options.out, *backend, model, *origin.open(model), options.shard_bytes);
  } else if (splits_experts(model)) {
    report.warnings.emplace_back(
        "recipe.keep leaves some of a layer's expert projections in BF16; vLLM and SGLang run a layer's "
        "experts "
        "in one format, and cannot load that");
  }
  if (settings.recipe.kv_format == KvFormat::kInt8) {
    report.warnings.emplace_back(
        "this policy rounds its keys and values to INT8; other engines will keep them in BF16");
  }
  if (samples) compare_with_bf16(origin, settings, *samples, report);
  return report;
}

}  // namespace halfbyte
