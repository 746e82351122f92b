#include <algorithm>
#include <cmath>
#include <set>

#include "core/check.h"
#include "rl/statistics.h"
#include "tools/bench/bench.h"
#include "tools/bench/measure.h"

namespace halfbyte::bench {
namespace {

constexpr int kWarmSteps = 4;
constexpr int kCountedSteps = 4;
constexpr std::size_t kCheckedRollouts = 8;

/// What a step must read at the least.
struct Traffic {
  /// Counts the step that the sampler has just run.
  void add_step(Engine& engine, int batch) {
    const Model& model = engine.model();
    std::vector<double> hit(model.config.depth());
    for (int layer = 0; layer < model.config.depth(); ++layer) {
      const Tensor& chosen = engine.sampler().activations().layers[layer].chosen;
      if (!chosen) continue;
      std::vector<std::int32_t> choices(batch * chosen.cols);
      download<std::int32_t>(engine.backend(), choices, chosen.data);
      experts_hit.add(hit[layer] = static_cast<double>(std::set(choices.begin(), choices.end()).size()));
    }
    double bytes = 0;
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      const Parameter& parameter = model.parameters[id];
      const bool is_factor = parameter.role == Role::kAdapter;
      if (!is_factor && !model.parameters.is_multiplied(id)) continue;
      const Index each = is_factor ? engine.weights().factor(id).bytes() / parameter.experts
                                   : engine.weights().matrix(id).expert_bytes();
      bytes += static_cast<double>(each) * (parameter.experts > 1 ? hit[parameter.layer] : 1);
    }
    weight_bytes.add(bytes);
  }

  Tally experts_hit;
  Tally weight_bytes;
};

/// Returns how many tokens it checked.
double check_parity(Engine& engine, std::span<const Rollout> rollouts) {
  const std::vector<Scores> scores = engine.scorer().score(addresses_of(rollouts), 1.0);
  double tokens = 0;
  for (std::size_t index = 0; index < rollouts.size(); ++index) {
    for (std::size_t token = 0; token < rollouts[index].records.size(); ++token, ++tokens) {
      ensure(scores[index].log_probs[token] == rollouts[index].records[token].log_prob,
             "sampler and trainer differ at token ", token, " of rollout ", index, ", by ",
             scores[index].log_probs[token] - rollouts[index].records[token].log_prob);
    }
  }
  return tokens;
}

}  // namespace

Metrics decode(Engine& engine, int batch, int context, int steps) {
  const ModelConfig& config = engine.model().config;
  Sampler& sampler = engine.sampler();
  require(batch <= engine.settings().engine.max_sequences, "a batch of ", batch,
          " needs engine.max_sequences at least as large");
  make_adapters_count(engine);
  // The first prompts decode while the last are computed, for at most this many steps. A prompt that
  // leaves a state behind takes one more.
  const int prefill_rows = std::max(sampler.prefill_tokens() - batch, 1);
  const int lead = static_cast<int>(ceil_div(Index{batch} * context, prefill_rows)) + 2;
  const SamplingSettings sampling{.max_tokens = lead + kWarmSteps + steps + kCountedSteps + 1,
                                  .ignore_eos = true};
  const int prompt_tokens = std::max(context - (lead + steps) / 2 - kWarmSteps, 1);
  require(prompt_tokens + sampling.max_tokens <= config.max_positions, "a context of ", context,
          " leaves the model no room to decode; its limit is ", config.max_positions);
  std::vector<Tokens> prompts;
  for (int index = 0; index < batch; ++index) {
    prompts.push_back(
        random_tokens(RandomKey(context).child(batch).child(index), prompt_tokens, config.vocabulary));
  }
  engine.scorer().reserve(0, prompt_tokens + sampling.max_tokens);
  sampler.reserve(batch, prompt_tokens + sampling.max_tokens + kPageTokens);  // Admission wants spare pages.
  const std::vector<SampleId> ids = engine.submit(prompts, sampling, 0);

  Stopwatch watch;
  Index drawn = 0;
  for (Index step = 0; step < batch; drawn += step) {
    require(sampler.finished().empty(), "the KV cache cannot hold ", batch, " sequences of ", context,
            " tokens at once");
    step = sampler.step();
  }
  const double prefill_seconds = watch.lap();
  const auto run = [&](int count) {
    for (int step = 0; step < count; ++step) {
      require(sampler.step() == batch, "the KV cache cannot hold ", batch, " sequences of ", context,
              " tokens at once");
    }
  };
  run(kWarmSteps);
  watch.lap();
  run(steps);
  const double seconds = watch.lap() / steps;
  Traffic traffic;
  for (int step = 0; step < kCountedSteps; ++step) {
    run(1);
    traffic.add_step(engine, batch);
  }

  std::vector<Rollout> checked;
  for (std::size_t index = 0; index < ids.size(); ++index) {
    if (index % ceil_div(ids.size(), kCheckedRollouts) == 0) checked.push_back(sampler.complete(ids[index]));
    sampler.cancel(ids[index]);
  }
  const double mean_context =
      prompt_tokens + static_cast<double>(drawn) / batch + kWarmSteps + (steps - 1) / 2.0;
  return {{"batch", batch},
          {"context", mean_context},
          {"tokens_checked", check_parity(engine, checked)},
          {"experts_hit", traffic.experts_hit.mean()},
          {"weight_bytes", traffic.weight_bytes.mean()},
          {"kv_bytes", batch * engine.model().cache.traffic(mean_context)},
          {"step_seconds", seconds},
          {"tokens_per_second", batch / seconds},
          {"prefill_tokens_per_second", batch * prompt_tokens / prefill_seconds}};
}

Metrics publish(Engine& engine) {
  const ParameterTable& table = engine.model().parameters;
  Backend& backend = engine.backend();
  const Index largest = std::ranges::max(table.all, {}, &Parameter::size).size();
  Tensor values;
  Arena arena;
  arena.build(
      backend, [&](Arena& a) { values = a.take("values", DType::kBf16, 1, largest); },
      "the values to publish", "use a smaller model");
  backend.run(FillNormal{.deviation = engine.model().config.initializer_range, .y = values});
  double bytes = 0;
  const double seconds = median_seconds(
      backend,
      [&] {
        bytes = 0;
        for (ParameterId id = 0; id < table.size(); ++id) {
          if (table[id].is_vector()) continue;
          const Matrix& matrix = engine.weights().matrix(id);
          backend.run(Pack{dense(values.data, DType::kBf16, matrix.experts * matrix.rows, matrix.cols),
                           engine.settings().recipe.four_over_six, matrix});
          bytes += static_cast<double>(2 * table[id].size() + matrix.experts * matrix.expert_bytes());
        }
      },
      3);
  return {{"seconds", seconds}, {"bytes", bytes}};
}

}  // namespace halfbyte::bench
