#pragma once

#include <vector>

#include "layerwise/streamed_model.h"

namespace halfbyte::layerwise {

/// One layer on the device, in one precision. It runs the model's own blocks, so a stream that has passed
/// every layer has the bits that the trainer's forward gives.
class Layer {
 public:
  /// Reads the layer from the checkpoint, in BF16.
  Layer(const StreamedModel& streamed, const Corpus& corpus, int index, bool for_backward);
  /// Publishes `plain`'s weights anew, in the precision of `model`, which must outlive it.
  Layer(const Layer& plain, const Model& model);

  /// Its size on the device.
  static Index bytes(const Model& model, int index, Index rows, bool for_backward);

  /// Runs one batch of `stream`. The result lies in the layer's own buffers.
  Tensor forward(std::size_t batch, const Tensor& stream) { return forward(corpus_, batch, stream); }
  /// The same for another corpus, whose batches are no larger.
  Tensor forward(const Corpus& corpus, std::size_t batch, const Tensor& stream);
  /// Takes `d_stream` from the gradient of the layer's output to that of its input, `stream`, and adds to
  /// `gradients`.
  void backward(const Tensor& stream, const Tensor& d_stream);

  int index() const { return index_; }
  const Model& model() const { return model_; }
  const Weights& weights() const { return weights_; }
  /// Of the latest batch.
  const LayerActivations& activations() const { return buffers_.activations.layers[index_]; }
  /// By ParameterId; absent for other layers' parameters.
  const std::vector<Tensor>& gradients() const { return buffers_.gradients; }

 private:
  struct Buffers {
    Buffers() = default;
    Buffers(Arena& arena, const Model& model, int index, Index rows, bool for_backward);

    Activations activations;
    LayerGradients d;
    Tensor d_residual;
    Tensor d_normed;
    std::vector<Tensor> gradients;
  };

  Layer(const StreamedModel& streamed, const Corpus& corpus, int index, bool for_backward,
        const Model& model);
  Pass run(const Corpus& corpus, std::size_t batch, const Tensor& stream);

  const StreamedModel& streamed_;
  const Corpus& corpus_;
  int index_;
  bool for_backward_;
  const Model& model_;
  Weights weights_;
  Arena arena_;
  Buffers buffers_;
};

/// Between activations of one shape and stride.
inline void copy_rows(Backend& backend, const Tensor& to, const Tensor& from) {
  backend.copy(to.data, from.data, from.bytes());
}

}  // namespace halfbyte::layerwise
