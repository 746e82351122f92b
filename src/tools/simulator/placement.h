#pragma once

#include "model/activations.h"
#include "tools/simulator/scenario.h"
#include "trainer/state.h"

namespace halfbyte::simulator {

/// What the engine's memory plan decides for a scenario. With separate samplers, neither the bound on
/// staleness nor the interval between syncs changes it.
struct Placement {
  /// Refuses a scenario that does not fit its GPUs.
  Placement(const Scenario& scenario, const Model& model);

  Index kv_tokens = 0;  ///< Of each sampler.
  int sequences = 0;    ///< The most that it runs at once: each may need one of its cache's states.
  int prefill_tokens = 0;
  int micro_batch_tokens = 0;
  Activations::Sizes activations;
  StateLayout state;
  /// One trainer cannot hold all the gradients, as the engine's must. The scenario then assumes that they can
  /// be shared out.
  bool shards_gradients = false;
  Index sharded_weight_bytes = 0;  ///< Of the trainers' weights, if one of them cannot hold them all.
};

}  // namespace halfbyte::simulator
