#pragma once

// The memory plan: a pure function of a model, its settings and two sizes. It needs no device and no weights,
// and nothing else chooses a size.

#include <optional>
#include <string>
#include <vector>

#include "model/activations.h"
#include "trainer/state.h"

namespace halfbyte {

/// kServing is inference with a spare set of weights, into which new ones load.
enum class Purpose : std::uint8_t { kInference, kServing, kTraining };

/// What the plan assumes of a prompt when it is not told.
inline constexpr int kAssumedPromptTokens = 1024;

/// Free memory. On the CPU the device's is the host's, and `host_bytes` is unused.
struct Capacity {
  static Capacity of(const Backend& backend);
  /// What the settings' caps leave of it.
  Capacity within(const EngineSettings& settings) const;

  bool is_gpu = false;
  Index device_bytes = 0;
  Index host_bytes = 0;
  bool is_integrated = false;  ///< A GPU whose memory is the host's. As on the CPU, `host_bytes` is unused.
};

struct PlanLine {
  std::string name;
  std::string precision;
  bool is_on_host = false;
  Index bytes = 0;
};

struct MemoryPlan {
  Index bytes(bool on_host) const;

  Capacity capacity;  ///< Within the settings' caps.
  StateLayout state;
  EngineSettings engine;  ///< With every automatic size chosen.
  Index kv_tokens = 0;    ///< What the run will take...
  Index kv_room = 0;      ///< ...and the most that it could.
  CacheDemand cache_demand{};
  /// Of the `PhaseMemory` in which the KV cache takes turns with the gradients and the trainer's activations;
  /// 0 if each has its own.
  Index shared_bytes = 0;
  Activations::Sizes activations{};  ///< The trainer's.
  std::vector<PlanLine> lines;
};

/// The most exact plan that fits. Refuses, with the shortfall and the settings that would help, if none does;
/// and, for a GPU, a shape that its kernels cannot run.
/// With `rank` it is the plan of one of a cluster's trainers, which has a share of the state and no sampler.
MemoryPlan plan_memory(const Model& model, const Settings& settings, Purpose purpose, Capacity capacity,
                       int longest_prompt, std::optional<Rank> rank = {});

/// The same plan, or nothing if none fits.
std::optional<MemoryPlan> find_plan(const Model& model, const Settings& settings, Purpose purpose,
                                    Capacity capacity, int longest_prompt, std::optional<Rank> rank = {});

/// In training: whether the sampler cannot read the trainer's, as it skips updates or has another format.
bool sampler_has_own_weights(const Model& model, const Settings& settings);

/// What the KL term measures against: the starting model unquantized, or under adapters the starting policy.
Model reference_model(const Model& trainer, const Settings& settings);

}  // namespace halfbyte
