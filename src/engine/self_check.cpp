#include "engine/self_check.h"

#include <cmath>

#include "backend/open.h"
#include "core/check.h"
#include "engine/engine.h"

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
  Sampler sampler(backend, model, tiny.weights, tiny.plan.engine, tiny.plan.kv_room);
  Request request{
      .prompt = {}, .keys = {RandomKey(0), RandomKey(1)}, .sampling = {.max_tokens = kDrawnTokens}};
  for (Token token = 0; token < kPromptTokens; ++token) request.prompt.push_back(token);
  sampler.reserve(2, kPromptTokens + kDrawnTokens);
  const SampleId first = sampler.submit(request);
  const std::vector<Rollout> rollouts = {sampler.complete(first), sampler.complete(first + 1)};
  const std::vector<Scores> own = tiny.scorer.score(addresses_of(rollouts), 1);
  const std::vector<Scores> expected = TinyModel(cpu, model).scorer.score(addresses_of(rollouts), 1);
  const auto refuse_unless = [&](bool holds, const char* fault) {
    require(holds, backend.description(), " failed the self-check under ", recipe, ": ", fault,
            ". Halfbyte has not been run on this kind of GPU; please report it, and use --device cpu");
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

}  // namespace

void self_check(Backend& backend) {
  const std::unique_ptr<Backend> cpu = open_cpu_backend({.threads = 1});
  for (const char* recipe : {"nvfp4", "mxfp8"}) check_recipe(backend, *cpu, recipe);
}

}  // namespace halfbyte
