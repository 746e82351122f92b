#include "engine/self_check.h"

#include <algorithm>
#include <cmath>

#include "backend/open.h"
#include "core/check.h"
#include "engine/engine.h"
#include "engine/product_check.h"

namespace halfbyte {
namespace {

constexpr const char* kConfig = R"({
  "model_type": "qwen3_moe", "vocab_size": 256, "hidden_size": 128, "intermediate_size": 128,
  "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128,
  "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "norm_topk_prob": true,
  "max_position_embeddings": 512, "initializer_range": 0.1})";
/// Its rollouts cross from one of attention's segments into the next.
constexpr int kPromptTokens = 248;
constexpr int kDrawnTokens = 16;
/// In nats. A few flipped codes stay far below it, and a wrong product goes far above.
constexpr double kMostMeanGap = 0.1;
/// For any parameter, as a share of its norm. BF16's roundings stay far below it.
constexpr double kMostTrainingError = 0.25;

struct TinyModel {
  TinyModel(Backend& backend, const Model& model)
      : plan(plan_memory(model, {}, Purpose::kInference, Capacity::of(backend), kPromptTokens)),
        weights(backend, model, false),
        scorer(backend, model, weights, plan.engine) {
    RandomWeights source(model.config, 0);
    weights.load(source);
  }

  MemoryPlan plan;
  Weights weights;
  Scorer scorer;
};

void check_recipe(Backend& backend, Backend& cpu, const char* recipe) {
  const Model model(ModelConfig::parse(kConfig, "the self-check's model"), Recipe::named(recipe));
  TinyModel tiny(backend, model);
  Sampler sampler(backend, model, tiny.weights, tiny.plan.engine, tiny.plan.kv_room, tiny.plan.cache_demand);
  Request request{
      .prompt = {}, .keys = {RandomKey(0), RandomKey(1)}, .sampling = {.max_tokens = kDrawnTokens}};
  for (Token token = 0; token < kPromptTokens; ++token) request.prompt.push_back(token);
  sampler.reserve(2, kPromptTokens + kDrawnTokens);
  const SampleId first = sampler.submit(request);
  const std::vector<Rollout> rollouts = {sampler.complete(first), sampler.complete(first + 1)};
  const std::vector<Scores> own = tiny.scorer.score(addresses_of(rollouts), 1);
  const std::vector<Scores> expected = TinyModel(cpu, model).scorer.score(addresses_of(rollouts), 1);
  const auto refuse_unless = [&](bool holds, const char* fault) {
    require(holds, "under ", recipe, ", ", fault);
  };
  double gap = 0;
  for (std::size_t index = 0; index < rollouts.size(); ++index) {
    for (int token = 0; token < kDrawnTokens; ++token) {
      const float log_prob = own[index].log_probs[token];
      refuse_unless(log_prob == rollouts[index].records[token].log_prob,
                    "the sampler and the trainer differ");
      gap += std::abs(log_prob - expected[index].log_probs[token]) / (2.0 * kDrawnTokens);
    }
  }
  refuse_unless(gap < kMostMeanGap, "its log-probs differ from the CPU's");
}

void append_values(Backend& backend, const Tensor& tensor, std::vector<float>& values) {
  const std::size_t first = values.size();
  values.resize(first + tensor.size());
  if (tensor.dtype == DType::kF32) return download(backend, std::span(values).subspan(first), tensor.data);
  std::vector<std::uint16_t> halves(tensor.size());
  download<std::uint16_t>(backend, halves, tensor.data);
  for (std::size_t index = 0; index < halves.size(); ++index)
    values[first + index] = bf16_to_float(halves[index]);
}

/// Each parameter's gradient and its change, in one supervised step.
struct TinyStep {
  TinyStep(Backend& backend, const Model& model, Leanness leanness)
      : gradients(model.parameters.size()), changes(model.parameters.size()) {
    Rollout rollout;
    for (Token token = 0; token < kPromptTokens + kDrawnTokens; ++token)
      rollout.tokens.push_back(token * 7 % 256);
    rollout.records.resize(kPromptTokens);
    RandomWeights source(model.config, 0);
    Weights weights(backend, model, true);
    // With so large an epsilon, an update is a smooth function of the gradient, and not its sign.
    Optimizer optimizer(backend, model, weights, {.epsilon = 1e-3}, {.leanness = leanness}, source);
    const EngineSettings sizes{.micro_batch_tokens = 512, .recompute = Recompute::kLayers};
    Scorer scorer(backend, model, weights, sizes, &optimizer.gradients());
    scorer.accumulate(addresses_of({&rollout, 1}), 1,
                      [](const Target&, float) { return -1.0F / kPromptTokens; });
    const auto into = [&](std::vector<float>& values) {
      return [&](const Tensor& piece) { append_values(backend, piece, values); };
    };
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      optimizer.show_gradient(id, into(gradients[id]));
      optimizer.stream_masters(id, into(changes[id]));
    }
    optimizer.step(0.1);
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      std::vector<float> after;
      optimizer.stream_masters(id, into(after));
      std::ranges::transform(after, changes[id], changes[id].begin(), std::minus());
    }
  }

  std::vector<std::vector<float>> gradients;
  std::vector<std::vector<float>> changes;
};

bool is_near(const std::vector<float>& own, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (std::size_t index = 0; index < own.size(); ++index) {
    error += std::pow(own[index] - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  return std::sqrt(error) <= kMostTrainingError * std::sqrt(size);
}

/// In BF16, where no flipped code blurs the comparison. The quantized products have a check of their own.
void check_training(Backend& backend, Backend& cpu, Leanness leanness) {
  const Model model(ModelConfig::parse(kConfig, "the self-check's model"), Recipe::named("bf16"));
  const TinyStep own(backend, model, leanness);
  const TinyStep expected(cpu, model, leanness);
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    const std::string& name = model.parameters[id].name;
    require(is_near(own.gradients[id], expected.gradients[id]), "the gradient of ", name,
            " differs from the CPU's");
    require(is_near(own.changes[id], expected.changes[id]), "the update of ", name,
            " differs from the CPU's");
  }
}

}  // namespace

void self_check(Backend& backend) {
  check_nvfp4_products(backend);
  // The plainest kernels with vectors, so that a CPU's best are not held to themselves.
  const std::vector<std::string> families = cpu_kernel_families();
  const std::size_t family = std::max<std::size_t>(families.size(), 2) - 2;
  const std::unique_ptr<Backend> cpu = open_cpu_backend({.threads = 1, .kernels = families[family]});
  for (const char* recipe : {"nvfp4", "mxfp8"}) check_recipe(backend, *cpu, recipe);
  for (const bool is_lean : {false, true})
    check_training(backend, *cpu, {is_lean, is_lean, is_lean, is_lean});
}

}  // namespace halfbyte
