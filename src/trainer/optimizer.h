#pragma once

#include <span>
#include <vector>

#include "backend/phase_memory.h"
#include "model/weights.h"
#include "trainer/state.h"

namespace halfbyte {

/// The learning rate of step `step` (from 0) of `steps`, after warm-up and decay.
double scheduled_rate(const OptimizerSettings& settings, int step, int steps);

/// Holds the masters, gradients and moments, and turns accumulated gradients into published weights.
///
/// Among `peers`, each holds every gradient and all the published weights, and the masters and moments of the
/// parameters that it owns. All of them then call `step`, `publish_to` and `stream_masters` together.
class Optimizer {
 public:
  /// Reads the masters from `source`, and publishes them; frozen weights are not its to load. With `shared`,
  /// the gradients lie there.
  Optimizer(Backend& backend, const Model& model, Weights& weights, const OptimizerSettings& settings,
            StateLayout layout, WeightSource& source, Collective* peers = nullptr,
            PhaseMemory* shared = nullptr);

  /// Clips, updates and publishes parameter by parameter, and zeroes the gradients. Returns their norm before
  /// clipping; if that is not finite, weights and moments stay as they were.
  double step(double learning_rate);
  /// Publishes the masters into `weights`, whose recipe may be another, and leaves its frozen parameters as
  /// they are. No gradient may be waiting.
  void publish_to(Weights& weights);
  void publish_all() { publish_to(weights_); }
  /// Forgets the moments, as a new phase of training does.
  void restart();

  /// Shows `sink` a parameter's masters in order, as dense F32 pieces that last until it returns. For a
  /// frozen one, the published values stand in.
  void stream_masters(ParameterId id, const std::function<void(const Tensor&)>& sink);
  const Gradients& gradients() const { return gradients_; }
  /// Shows `sink` a parameter's gradient so far, in F32 or BF16.
  void show_gradient(ParameterId id, const std::function<void(const Tensor&)>& sink);

  /// What a checkpoint holds: the masters and the moments.
  std::vector<Arena::Buffer> state() const;
  Index updates() const { return updates_; }
  /// After the state has been restored.
  void set_updates(Index updates);

 private:
  void lay_out(Arena& device, Arena& host);
  /// Whether this rank has the parameter's masters.
  bool holds(ParameterId id) const { return static_cast<bool>(states_[id].master.values); }
  void load(ParameterId id, WeightSource& source);
  void zero_gradient(ParameterId id);
  void sum_gradients();
  double gradient_norm();
  void share(const Weights& weights);
  void update(ParameterId id, const UpdateRule& rule);
  /// Whether the masters are FP32 on the device, and so can be published from where they are.
  bool is_plain(ParameterId id) const;

  Backend& backend_;
  const Model& model_;
  Weights& weights_;
  OptimizerSettings settings_;
  StateLayout layout_;
  Collective* peers_;
  PhaseMemory* shared_;
  Arena gradient_arena_;
  Arena device_;
  Arena host_;
  std::vector<ParameterState> states_;  ///< By ParameterId.
  Gradients gradients_;
  Tensor sums_of_squares_;  ///< A row for each rank.
  Index updates_ = 0;       ///< Those that were applied, for AdamW's bias correction.
};

}  // namespace halfbyte
