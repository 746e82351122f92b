#pragma once

#include <span>
#include <vector>

#include "layerwise/ends.h"
#include "layerwise/layer.h"

namespace halfbyte::layerwise {

/// Runs one corpus under many recipes at once, a layer at a time, so that it holds each recipe's residual
/// stream and never a whole model. Recipes that have agreed on every layer so far are computed once.
class Sweep {
 public:
  /// `recipes` starts with the reference. With `for_backward`, every layer's input is kept.
  Sweep(const StreamedModel& streamed, const Corpus& corpus, std::span<const Recipe> recipes,
        bool for_backward);

  /// The size of its streams.
  static Index bytes(const ModelConfig& config, const Corpus& corpus, Index recipes, bool for_backward);

  /// Takes every stream through the next layer, which `plain` holds in BF16.
  void advance(Layer& plain);
  /// After the last layer: adds one batch to `divergences`.
  void compare(std::size_t batch);

  std::size_t size() const { return lanes_.size(); }
  const Model& model(std::size_t recipe) const { return lanes_[recipe].model; }
  /// The stream as it enters `layer`. Unless inputs are kept, that must be the next one.
  const Tensor& input(std::size_t recipe, int layer) const;
  /// Room for the stream's gradient.
  const Tensor& d_stream(std::size_t recipe) const { return lanes_[recipe].streams.back(); }
  Ends& ends() { return ends_; }

  const Divergence& divergence(std::size_t recipe) const { return divergences_[recipe]; }
  /// The share of the reference's choices of an expert that this recipe did not make. NaN for a dense model.
  double routing_flips(std::size_t recipe) const;

 private:
  struct Lane {
    Model model;
    std::vector<Tensor> streams{};
    std::size_t leader = 0;  ///< The first lane whose stream has the same bits.
    Index flips = 0;
  };

  std::vector<std::int32_t> run(Layer& layer, std::size_t recipe);

  const StreamedModel& streamed_;
  const Corpus& corpus_;
  bool for_backward_;
  Ends ends_;
  Arena arena_;
  std::vector<Lane> lanes_;
  std::vector<Divergence> divergences_;
};

}  // namespace halfbyte::layerwise
