#include "tools/simulator/placement.h"

#include <algorithm>

#include "core/check.h"
#include "engine/plan.h"
#include "engine/weight_sizes.h"
#include "tools/simulator/cards.h"

namespace halfbyte::simulator {
namespace {

constexpr Index kEndless = Index{1} << 56;

Capacity capacity_of(const Scenario& scenario) {
  return Card::named(scenario.setup.card)
      .capacity(scenario.setup.host_gib)
      .within({.device_memory_gib = scenario.settings.engine.device_memory_gib});
}

Index state_bytes(const Model& model, const StateLayout& layout) {
  Index total = 0;
  for (const Parameter& parameter : model.parameters.all) {
    const StateBytes bytes = measure_state(parameter, layout);
    total += bytes.gradient + bytes.small + bytes.bulk;
  }
  return total;
}

/// Gradients stay on the GPUs, in BF16 at the least.
Index least_gradient_bytes(const Model& model) {
  Index total = 0;
  for (const Parameter& parameter : model.parameters.all)
    total += parameter.is_trainable ? size_of(DType::kBf16) * parameter.size() : 0;
  return total;
}

/// With the copies that a backward pass or a KL term needs.
Index all_weight_bytes(const MemoryPlan& plan) {
  Index total = 0;
  for (const PlanLine& line : plan.lines) total += line.name.starts_with("weights") ? line.bytes : 0;
  return total;
}

/// Trainers that share out the gradients as well as the optimizer's state, and the weights too if they must.
/// Each holds the rest whole. So they are planned as one GPU, with the room that all of them have left.
MemoryPlan plan_sharded_trainers(const Scenario& scenario, const Model& model, Index& sharded_weight_bytes) {
  Settings settings = scenario.settings;
  settings.rl.sync_every = 1;
  settings.engine.kv_tokens = kPageTokens;
  settings.engine.device_memory_gib = 0;
  const Capacity one = capacity_of(scenario);
  const int trainers = scenario.setup.trainers;
  const auto plan = [&](Index device_bytes) {
    return plan_memory(model, settings, Purpose::kTraining, {true, device_bytes, one.host_bytes * trainers},
                       scenario.setup.prompt_tokens);
  };

  const bool may_keep_more = settings.engine.recompute == Recompute::kAuto;
  if (may_keep_more) settings.engine.recompute = Recompute::kLayers;
  MemoryPlan roomy = plan(kEndless);
  const Index shared = state_bytes(model, roomy.state);
  const auto held_whole = [&](const MemoryPlan& any) { return any.bytes(false) + any.bytes(true) - shared; };
  const auto fits = [&](const MemoryPlan& any) {
    return held_whole(any) + shared / trainers <= one.device_bytes;
  };
  if (fits(roomy)) {
    if (!may_keep_more) return roomy;
    for (const Recompute level : {Recompute::kNothing, Recompute::kInputs}) {
      settings.engine.recompute = level;
      if (MemoryPlan faster = plan(kEndless); fits(faster)) return faster;
    }
    return roomy;
  }

  if (held_whole(roomy) + least_gradient_bytes(model) / trainers > one.device_bytes)
    sharded_weight_bytes = all_weight_bytes(roomy);
  const Index whole = held_whole(roomy) - sharded_weight_bytes;
  settings.engine.micro_batch_tokens = roomy.engine.micro_batch_tokens;
  return plan(whole < one.device_bytes ? whole + trainers * (one.device_bytes - whole) : one.device_bytes);
}

/// The engine's own trainers, if they fit.
MemoryPlan plan_trainers(const Scenario& scenario, const Model& model, Placement& placement) {
  Settings settings = scenario.settings;
  settings.rl.sync_every = 1;
  const int trainers = scenario.setup.trainers;
  const Capacity one = capacity_of(scenario);
  // A refusal takes the plan some time to word, so a hopeless case is not put to it.
  if (trainers == 1 || weight_bytes(model) + least_gradient_bytes(model) <= one.device_bytes) {
    try {
      return plan_memory(model, settings, Purpose::kTraining, one, scenario.setup.prompt_tokens,
                         Rank{0, trainers});
    } catch (const InputError&) {
      if (trainers == 1) throw;
    }
  }
  placement.shards_gradients = true;
  return plan_sharded_trainers(scenario, model, placement.sharded_weight_bytes);
}

MemoryPlan plan_sampler(const Scenario& scenario, const Model& model) {
  Settings settings = scenario.settings;
  if (!scenario.takes_turns()) settings.rl.max_staleness = 0;  // It takes all its room, whatever the bound.
  return plan_memory(model, settings, scenario.takes_turns() ? Purpose::kTraining : Purpose::kInference,
                     capacity_of(scenario), scenario.setup.prompt_tokens);
}

/// The plan's refusals speak of one GPU, so this says which.
MemoryPlan plan_for(const char* who, const auto& plan) {
  try {
    return plan();
  } catch (const InputError& error) {
    refuse("on ", who, ", ", error.what());
  }
}

}  // namespace

Placement::Placement(const Scenario& scenario, const Model& model) {
  const bool takes_turns = scenario.takes_turns();
  const MemoryPlan sampler =
      plan_for(takes_turns ? "one GPU" : "each sampler", [&] { return plan_sampler(scenario, model); });
  const MemoryPlan trainer = takes_turns ? sampler : plan_for("the trainers taken together", [&] {
    return plan_trainers(scenario, model, *this);
  });
  kv_tokens = scenario.settings.engine.kv_tokens > 0 ? sampler.kv_tokens : sampler.kv_room;
  prefill_tokens = sampler.engine.prefill_tokens;
  sequences = scenario.settings.engine.max_sequences;
  const CacheLayout cache(model.cache, sampler.cache_demand, sampler.engine.max_sequences, prefill_tokens);
  if (const Index states = cache.states(kv_tokens / kPageTokens); states > 0)
    sequences = static_cast<int>(std::min<Index>(sequences, states));
  micro_batch_tokens = trainer.engine.micro_batch_tokens;
  activations = trainer.activations;
  state = trainer.state;

  const Index longest =
      std::min<Index>(Index{scenario.setup.prompt_tokens} + scenario.settings.sampling.max_tokens,
                      model.config.max_positions);
  require(longest <= kv_tokens, "a sampler's KV cache holds ", kv_tokens, " tokens, and a rollout may reach ",
          longest, "; lower --max-tokens, or choose a larger --card or engine.kv_tokens");
}

}  // namespace halfbyte::simulator
