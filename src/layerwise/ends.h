#pragma once

#include <span>
#include <vector>

#include "layerwise/streamed_model.h"

namespace halfbyte::layerwise {

/// How one precision's predictions differ from BF16's. All are sums over the scored tokens.
struct Divergence {
  std::vector<double> kl;  ///< KL(BF16 || this), for each sequence.
  double loss = 0;         ///< The negative log-prob of the text.
  Index agreements = 0;    ///< Tokens at which both have the same likeliest token.
};

/// How a gradient weighs the scored tokens' negative log-probs.
enum class Weighting : std::uint8_t {
  kMean,
  /// The same with alternating signs, which sum to zero as a group's advantages do. On a policy's own samples
  /// the mean has no signal for that policy, and for any other it is mostly the pull towards that policy.
  kAlternating,
};

/// The ends of the model: from tokens to a stream, and from a stream to predictions.
class Ends {
 public:
  Ends(const StreamedModel& streamed, const Corpus& corpus, bool for_backward);

  /// With the weights.
  static Index bytes(const Model& model, Index rows, bool for_backward);

  void embed(const Tensor& stream);
  /// Adds one batch to each stream's `divergences`, against the first stream.
  void compare(std::size_t batch, std::span<const Tensor> streams, std::span<Divergence> divergences);
  /// Writes the log-probs of one batch's scored tokens, by sequence and token.
  void score(std::size_t batch, const Tensor& stream, double temperature,
             std::span<std::vector<float>> log_probs);
  /// Writes the gradient with respect to `stream`.
  void backward(const Tensor& stream, Weighting weighting, const Tensor& d_stream);

 private:
  struct Buffers {
    Buffers() = default;
    Buffers(Arena& arena, const Model& model, Index rows, bool for_backward);

    Activations activations;
    HeadBuffers head;
    HeadBuffers reference_head;
    Tensor kl;
    Tensor d_residual;
    Tensor d_normed;
  };

  Pass stage(std::size_t batch);
  void normalize(const Pass& pass, const Tensor& rows);
  std::vector<HeadQuery> queries_for(std::span<const Target> targets) const;

  const StreamedModel& streamed_;
  const Corpus& corpus_;
  Arena arena_;
  Buffers buffers_;
};

}  // namespace halfbyte::layerwise
