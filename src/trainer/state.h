#pragma once

// What the optimizer keeps for each parameter: how it is encoded, and where it lies.

#include <vector>

#include "backend/arena.h"
#include "backend/collective.h"
#include "model/model.h"

namespace halfbyte {

/// Each flag is one step away from FP32, for the experts' matrices alone. Their adapters take the first.
struct Leanness {
  bool operator==(const Leanness&) const = default;

  bool gradients = false;       ///< BF16, rounded stochastically.
  bool first_moment = false;    ///< MXFP8, rounded stochastically.
  bool masters = false;         ///< 24 bits, rounded stochastically.
  bool second_moment = false;   ///< Factored into rows and columns.
  bool int8_gradients = false;  ///< Only with `gradients` and `second_moment`, whose factors it needs.
};

struct StateLayout {
  /// What applies to this parameter.
  Leanness leanness_of(const Parameter& parameter) const;
  static bool can_offload(const Parameter& parameter);
  bool is_on_host(ParameterId id) const { return id < std::ssize(on_host) && on_host[id]; }
  /// Shards the masters and moments among trainers, as ZeRO-1 does: whole parameters, in shares as even as
  /// they allow.
  void shard(const ParameterTable& table, Rank among);
  bool owns(ParameterId id) const { return owners.empty() || owners[id] == rank; }

  OptimizerKind kind = OptimizerKind::kAdamW;
  Leanness leanness{};
  std::vector<bool> on_host{};  ///< By ParameterId: its masters and moments. Empty for none.
  std::vector<int> owners{};    ///< By ParameterId: the rank that has them. Empty for a lone trainer.
  int rank = 0;
};

/// The buffers are named "<parameter>.<what>[.<part>]", and those names key saved state.
struct ParameterState {
  /// Scales and factors are always the device's. `bulk` takes the rest. A parameter that is frozen, or that
  /// another rank owns, has none of it.
  ParameterState(Arena& device, Arena& bulk, const Parameter& parameter, OptimizerKind kind,
                 Leanness leanness, bool is_owned = true);

  Floats master;
  Tensor first_moment;
  Tensor first_scales;
  Tensor second_moment;
  Factors factors;
  Rounding rounding;  ///< It never changes, so a checkpoint has it in a file of its own.

  // The same buffers by name, as a checkpoint holds them.
  std::vector<Arena::Buffer> saved_masters;
  std::vector<Arena::Buffer> saved_moments;
};

/// Every parameter's gradient, on the device. Those in INT8 take turns in one BF16 buffer, which is zero
/// between uses.
struct Gradients {
  Gradients() = default;
  Gradients(Arena& arena, std::span<const Parameter> parameters, const StateLayout& layout);

  static Index measure(const ParameterTable& table, const StateLayout& layout);

  std::vector<Tensor> tensors;  ///< By ParameterId: what a backward pass adds to. Absent for a frozen one.
  /// Likewise, where that is summed instead. Their factors are the optimizer's to set.
  std::vector<Int8Gradient> int8_sums;
  Index buffer_bytes = 0;
};

struct StateBytes {
  Index gradient = 0;
  Index small = 0;  ///< Scales and factors.
  Index bulk = 0;
};

StateBytes measure_state(const Parameter& parameter, const StateLayout& layout);

}  // namespace halfbyte
