// What a spec and the parameter table can say that no family's config does.

#include "engine/engine.h"
#include "support/devices.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

/// Random weights with an optimizer, after one backward pass.
struct Trained {
  Trained(Backend& device, Model given)
      : backend(device),
        model(std::move(given)),
        plan(plan_memory(model, tiny_settings(), Purpose::kTraining, Capacity::of(backend), 8)),
        source(model.config, 0),
        weights(backend, model, true),
        optimizer(backend, model, weights, {}, plan.state, source),
        scorer(backend, model, weights, plan.engine, &optimizer.gradients()) {
    weights.load_frozen(source);
    const std::vector<Rollout> rollouts = {{{3, 1, 4, 1, 5, 9, 2, 6}, std::vector<TokenRecord>(5), {}}};
    log_probs =
        scorer.accumulate(addresses_of(rollouts), 1, [](const Target&, float) { return -1.0F; })[0].log_probs;
  }

  std::vector<float> masters(ParameterId id) {
    std::vector<float> values;
    optimizer.stream_masters(id, [&](const Tensor& piece) {
      values.resize(values.size() + piece.size());
      download(backend, std::span(values).last(piece.size()), piece.data);
    });
    return values;
  }

  Backend& backend;
  Model model;
  MemoryPlan plan;
  RandomWeights source;
  Weights weights;
  Optimizer optimizer;
  Scorer scorer;
  std::vector<float> log_probs;
};

ModelConfig tiny_spec() {
  return ModelConfig::parse(tiny_config(R"(, "model_type": "qwen3_moe", "attention_bias": true)"),
                            "config.json");
}

using SpecTest = DeviceTest;

TEST_P(SpecTest, FrozenParametersHaveNoStateAndLeaveTheOthersUpdatesAlone) {
  const Model model(tiny_spec(), {});
  for (const int parity : {0, 1}) {
    Model partly = model;
    for (ParameterId id = parity; id < model.parameters.size(); id += 2)
      partly.parameters.all[id].is_trainable = false;
    Trained whole(backend(), model);
    Trained frozen(backend(), partly);
    EXPECT_EQ(frozen.log_probs, whole.log_probs);
    EXPECT_LT(frozen.plan.bytes(false), whole.plan.bytes(false));
    for (ParameterId id = 1 - parity; id < model.parameters.size(); id += 2) {
      std::array<std::vector<float>, 2> gradients;
      for (const Trained* trained : {&whole, &frozen}) {
        const Tensor& gradient = trained->optimizer.gradients().tensors[id];
        std::vector<float>& values = gradients[trained == &whole ? 0 : 1];
        values.resize(gradient.size());
        download<float>(backend(), values, gradient.data);
      }
      EXPECT_EQ(gradients[0], gradients[1]) << model.parameters[id].name;
    }
    std::vector<std::vector<float>> before;
    for (ParameterId id = 0; id < model.parameters.size(); ++id) before.push_back(frozen.masters(id));
    frozen.optimizer.step(0.01);
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      EXPECT_EQ(frozen.masters(id) == before[id], id % 2 == parity) << model.parameters[id].name;
    }
    EXPECT_EQ(std::ssize(frozen.optimizer.state()),
              3 * std::ranges::count(partly.parameters.all, true, &Parameter::is_trainable));
  }
}

TEST_P(SpecTest, EachLayerTakesItsOwnRotaryTableAndMultipliers) {
  const auto log_probs = [&](const auto& change) {
    ModelConfig config = tiny_spec();
    config.rotaries.push_back(config.rotaries[0]);
    config.layers[1].attention.rotary = 1;
    change(config);
    return Trained(backend(), {config, {}}).log_probs;
  };
  const std::vector<float> usual = Trained(backend(), {tiny_spec(), {}}).log_probs;
  EXPECT_EQ(log_probs([](ModelConfig&) {}), usual);
  EXPECT_NE(log_probs([](ModelConfig& config) { config.rotaries[1].frequencies[0] /= 2; }), usual);
  EXPECT_NE(log_probs([](ModelConfig& config) { config.layers[1].attention.shape.multiplier = 1; }), usual);
  EXPECT_NE(log_probs([](ModelConfig& config) { config.layers[1].residual_multiplier = 0.5; }), usual);
  EXPECT_NE(log_probs([](ModelConfig& config) { config.layers[1].norm_epsilon = 0.1F; }), usual);
}

HB_ON_EVERY_DEVICE(SpecTest);

}  // namespace
}  // namespace halfbyte::test
