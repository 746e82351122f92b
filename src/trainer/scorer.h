#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/phase_memory.h"
#include "model/transformer.h"
#include "trainer/packing.h"
#include "trainer/state.h"
#include "trainer/teacher.h"

namespace halfbyte {

/// One value for each token of a response; 0 for those outside the loss.
struct Scores {
  std::vector<float> log_probs;
  std::vector<float> entropies;
  std::vector<float> kls;  ///< To the teacher. Empty without one.
};

/// The loss's derivative with respect to one token's log-prob, given that log-prob. Beside a teacher, the
/// KL to it takes the log-prob's place.
using TokenGradient = std::function<float(const Target& target, float log_prob)>;

/// Sees a token's result, and its row of logits in the back end's memory.
using LogitsObserver =
    std::function<void(const Target& target, const HeadResult& result, const Tensor& logits)>;

/// The trainer's passes over whole rollouts: packed forward, a chunked head and, on request, backward.
class Scorer {
 public:
  using Rollouts = std::span<const Rollout* const>;

  /// `settings` are a memory plan's. `gradients` (by ParameterId) is where `accumulate` adds; without it only
  /// `score` may be called.
  Scorer(Backend& backend, const Model& model, const Weights& weights, const EngineSettings& settings,
         const Gradients* gradients = nullptr, PhaseMemory* shared = nullptr);

  /// Of the activations that `reserve` would allocate.
  static Activations::Sizes sizes_for(const EngineSettings& settings, bool for_backward, bool replay_routes,
                                      Index total, Index longest);
  /// The same, but keeping as much of what backward would compute again as fits in `room`. `reserve` does
  /// that in a `PhaseMemory`, whose rest would lie idle.
  static Activations::Sizes filling(const Model& model, const EngineSettings& settings, bool is_gpu,
                                    Activations::Sizes sizes, Index room);
  static Index measure(const Model& model, const EngineSettings& settings, bool is_gpu,
                       const Activations::Sizes& sizes);

  /// Forces the routes that a rollout has recorded, from now on.
  void replay_routes();
  /// Shows each linear's input to `filter` from now on. Backward knows nothing of it.
  void filter_inputs(InputFilter filter) { filter_ = std::move(filter); }

  /// Makes room for batches of `total` rows in all, of which one rollout has at most `longest`.
  void reserve(Index total, Index longest);

  /// How many of the leading rollouts are about one micro-batch's work: at least one, if there is any.
  std::size_t first_batch(Rollouts rollouts) const;

  /// `older`, an earlier version of the same model's weights, stands in for its own.
  std::vector<Scores> score(Rollouts rollouts, double temperature, const LogitsObserver& observe = {},
                            Teacher* teacher = nullptr, const Weights* older = nullptr);
  /// As `score`, and adds the loss's gradient to the parameters'.
  std::vector<Scores> accumulate(Rollouts rollouts, double temperature, const TokenGradient& gradient,
                                 Teacher* teacher = nullptr, const Weights* older = nullptr);

  /// In the latest micro-batch, each layer's busiest expert's rows over the mean, averaged over the layers.
  /// It is 1 for perfect balance, and NaN for a dense model.
  double expert_load();

  const Arena& arena() const { return arena_; }

 private:
  struct Buffers {
    Buffers() = default;
    Buffers(Arena& arena, const Model& model, const EngineSettings& settings, const Activations::Sizes& sizes,
            bool is_gpu);

    Activations activations;
    HeadBuffers head;
    LayerGradients layer_gradients;
    Tensor d_residual;
    Tensor d_normed;
    Tensor order;
    Tensor sorted_tokens;
  };

  std::vector<Scores> run(Rollouts rollouts, double temperature, const TokenGradient* gradient,
                          const LogitsObserver& observe, Teacher* teacher, const Weights* older);
  void run_head(const BackwardPass& pass, const MicroBatch& micro, Rollouts rollouts, float temperature,
                const TokenGradient* gradient, const LogitsObserver& observe, Teacher* teacher,
                std::vector<Scores>& scores);
  void run_backward(const BackwardPass& pass, const Batch& batch);
  void upload_routes(const MicroBatch& micro);

  Backend& backend_;
  const Model& model_;
  const Weights& weights_;
  EngineSettings settings_;
  const Gradients* gradients_;
  PhaseMemory* shared_;  ///< Optional: where the buffers lie, if they fit.
  bool replays_routes_ = false;
  InputFilter filter_;
  Version counted_version_ = 0;
  Index batches_in_version_ =
      0;  ///< With the version it keys the rounding, so that a resumed run repeats it.
  Index latest_rows_ = 0;
  Arena arena_;
  Buffers buffers_;
};

}  // namespace halfbyte
