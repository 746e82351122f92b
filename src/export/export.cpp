#include "export/export.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "checkpoint/peft.h"
#include "core/check.h"
#include "engine/fit.h"
#include "export/static_scales.h"
#include "layerwise/sweep.h"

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
    constexpr std::size_t kUnprompted = 16;
    std::vector<Tokens> twice(options.prompts.empty() ? 2 * kUnprompted : 0, {options.first_token});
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

  Drift drift(std::string serving, Scorer& scorer) const {
    std::vector<std::vector<float>> log_probs;
    for (Scores& scores : scorer.score(addresses_of(held_out), temperature))
      log_probs.push_back(std::move(scores.log_probs));
    return drift(std::move(serving), log_probs);
  }

  /// The mean of r - 1 - log r, where r is the ratio of these probabilities to the policy's.
  Drift drift(std::string serving, std::span<const std::vector<float>> log_probs) const {
    std::vector<double> sums(held_out.size());
    for (std::size_t index = 0; index < held_out.size(); ++index) {
      for (std::size_t token = 0; token < held_out[index].records.size(); ++token) {
        const double log_ratio = log_probs[index][token] - held_out[index].records[token].log_prob;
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

/// Does all that needs the published weights of a whole model. `samples` are an adapter's, or are drawn here.
void use_policy(const Origin& origin, const Settings& settings, const ExportOptions& options,
                std::optional<Samples>& samples, ExportReport& report) {
  Engine engine(origin, settings, Purpose::kInference);
  if (samples) {
    report.drifts.push_back(samples->drift("merged", engine.scorer()));
  } else {
    report.warnings = engine.warnings();
    if (!options.prompts.empty()) samples.emplace(engine, options);
  }
  std::vector<float> input_amax;
  if (samples && !options.prompts.empty() && quantizes_anything(engine.model())) {
    if (settings.recipe.format == Format::kNvfp4) {
      input_amax = calibrate(engine.backend(), engine.model(), engine.weights(), engine.plan().engine,
                             addresses_of(samples->calibration));
    }
    std::ranges::move(activation_drifts(engine, *samples, input_amax), std::back_inserter(report.drifts));
  }
  if (options.layout) {
    const QuantizedFolder folder{*options.layout, input_amax, options.shard_bytes};
    write_quantized_folder(options.out, engine.backend(), engine.model(), engine.weights(), folder);
    report.declares_activations = folder.declares_activations(settings.recipe);
  }
}

/// Samples the adapter on its base, as it was trained, and writes it if that is what is asked for.
Samples use_adapter(const Origin& origin, const Settings& settings, const ExportOptions& options,
                    ExportReport& report) {
  Engine engine(origin, settings, Purpose::kInference);
  report.warnings = engine.warnings();
  const Model& model = engine.model();
  if (options.as_adapter) {
    write_peft_folder(options.out, engine.backend(), model, [&](ParameterId id, const auto& sink) {
      const Parameter& factor = model.parameters[id];
      Arena arena;
      Tensor values;
      arena.build(
          engine.backend(),
          [&](Arena& from) {
            values = from.take("factor", DType::kF32, factor.experts * factor.rows, factor.cols);
          },
          "exporting an adapter", "export it with --device cpu");
      engine.weights().read(id, 0, values);
      sink(values);
    });
    if (model.is_calibrated()) model.config.rounding->save(options.out);
  }
  return {engine, options};
}

/// For a model that does not fit in BF16. An adapter is merged into it.
std::vector<std::vector<float>> score_a_layer_at_a_time(const Origin& origin, const Settings& settings,
                                                        const Samples& samples) {
  constexpr Index kBatchRows = 2048;
  std::vector<std::string> warnings;
  const std::unique_ptr<Backend> backend = open_device(settings, {}, warnings);
  const layerwise::StreamedModel streamed(*backend, origin.merged(settings));
  const layerwise::Corpus corpus(samples.held_out, kBatchRows);
  layerwise::Sweep sweep(streamed, corpus, std::span(&settings.recipe, 1), false);
  for (int index = 0; index < origin.config.depth(); ++index) {
    layerwise::Layer layer(streamed, corpus, index, false);
    sweep.advance(layer);
  }
  std::vector<std::vector<float>> log_probs;
  for (const Rollout& rollout : samples.held_out) log_probs.emplace_back(rollout.records.size());
  for (std::size_t batch = 0; batch < corpus.batches.size(); ++batch)
    sweep.ends().score(batch, sweep.input(0, origin.config.depth()), samples.temperature, log_probs);
  return log_probs;
}

void compare_with_bf16(const Origin& origin, Settings settings, const Samples& samples,
                       ExportReport& report) {
  settings.recipe = Recipe::named("bf16");
  try {
    std::vector<std::string> warnings;
    const Workload scoring{settings, Purpose::kInference, Capacity::of(*open_device(settings, {}, warnings))};
    if (!fits(origin.model(settings), scoring))
      return report.drifts.push_back(
          samples.drift("bf16", score_a_layer_at_a_time(origin, settings, samples)));
    Engine engine(origin, settings, Purpose::kInference);
    report.drifts.push_back(samples.drift("bf16", engine.scorer()));
  } catch (const InputError& error) {  // The export is whole, even where one layer does not fit.
    report.warnings.push_back(concat("the KL under BF16 was not measured: ", error.what()));
  }
}

void export_whole(const Origin& origin, const Settings& settings, const ExportOptions& options,
                  std::optional<Samples>& samples, ExportReport& report) {
  const Model model(origin.config, settings.recipe);
  const bool uses_policy =
      options.layout || samples || (quantizes_anything(model) && !options.prompts.empty());
  if (uses_policy) use_policy(origin, settings, options, samples, report);
  if (!options.layout) {
    std::vector<std::string> repeated;
    const std::unique_ptr<Backend> backend =
        open_device(settings, {}, uses_policy ? repeated : report.warnings);
    write_model_folder(options.out, *backend, model, *origin.open(model), options.shard_bytes);
  } else if (splits_experts(model)) {
    report.warnings.emplace_back(
        "recipe.keep leaves some of a layer's expert projections in BF16; vLLM and SGLang run a layer's "
        "experts in one format, and cannot load that");
  }
  if (options.layout && model.config.names.stacks_transposed && settings.recipe.quantize_experts) {
    report.warnings.emplace_back(
        "other engines keep this family's quantized experts in layouts of their own, so only Halfbyte reads "
        "this folder; for them, export with --format hf");
  }
  if (options.layout && settings.recipe.format == Format::kNvfp4 && !settings.recipe.eight_bit.empty()) {
    report.warnings.emplace_back(
        "the modules of recipe.eight_bit are written as BF16, with the values that they have in 8 bits; "
        "other engines keep them, and their inputs, in 16");
  }
  if (samples) compare_with_bf16(origin, settings, *samples, report);
}

}  // namespace

ExportReport export_model(const Origin& origin, const Settings& settings, const ExportOptions& options) {
  require(!options.layout || quantizes_anything({origin.config, settings.recipe}), "the recipe ",
          settings.recipe.preset,
          " quantizes nothing in this model; pass --recipe nvfp4 or mxfp8, or --format hf");
  const bool has_adapter = !settings.lora.adapter.empty();
  require(has_adapter || !options.as_adapter,
          "--format peft writes an adapter, and this is a whole model; train one with --lora");
  ExportReport report;
  std::optional<Samples> samples;
  if (has_adapter) samples = use_adapter(origin, settings, options, report);
  if (samples && options.as_adapter) {
    compare_with_bf16(origin, settings, *samples, report);
  } else {
    Settings whole = settings;
    whole.lora = {};
    export_whole(origin.merged(settings), whole, options, samples, report);
  }
  if (samples) report.measured_tokens = static_cast<Index>(samples->tokens());
  if (settings.recipe.kv_format == KvFormat::kInt8) {
    report.warnings.emplace_back(
        "this policy rounds its keys and values to INT8; other engines will keep them in BF16");
  }
  return report;
}

}  // namespace halfbyte
