#pragma once

// How long each piece of work takes, from its bytes and FLOPs. docs/simulator.md has the equations.

#include <span>
#include <vector>

#include "tools/simulator/placement.h"

namespace halfbyte::simulator {

/// All results are in seconds.
class Costs {
 public:
  Costs(const Scenario& scenario, const Model& model, const Placement& placement);

  /// A decode step of `batch` sequences, before it reads the KV cache.
  double decode(int batch) const { return decode_[batch]; }
  /// What each token in the cache adds to that.
  double context_token() const { return context_token_; }
  /// What `rows` of prefill add to a step of `batch` sequences. `pairs` counts their queries times keys.
  double prefill(int batch, double rows, double pairs) const;

  /// Forward and backward over these responses. Each run of `group` of them shares a prompt.
  double gradient(std::span<const int> lengths, int group) const;
  /// Everything else in a step: the optimizer and publishing.
  double update() const { return update_; }
  /// Handing the new weights to the samplers.
  double sync() const { return sync_; }

 private:
  /// Reading the weights that `rows` tokens are routed to.
  double read_weights(double rows) const;

  int prompt_tokens_;
  int prefill_tokens_;
  int micro_batch_tokens_;
  int trainers_;
  double miss_ = 0;  ///< The chance that a token passes an expert by.

  double read_dense_ = 0;  ///< With a step's fixed delays.
  double read_experts_ = 0;
  double forward_row_ = 0;
  double forward_pair_ = 0;
  double context_token_ = 0;
  std::vector<double> decode_;

  double train_row_ = 0;
  double train_target_ = 0;
  double train_pair_ = 0;
  double micro_batch_ = 0;
  double update_ = 0;
  double sync_ = 0;
};

}  // namespace halfbyte::simulator
