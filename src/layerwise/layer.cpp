#include "layerwise/layer.h"

#include "core/check.h"
#include "engine/weight_sizes.h"
#include "model/layers/blocks.h"

namespace halfbyte::layerwise {
namespace {

/// Publishing starts by rounding to BF16, so BF16 weights give the same codes as their masters.
class PublishedWeights : public WeightSource {
 public:
  PublishedWeights(const Weights& plain, const ParameterTable& table) : plain_(plain), table_(table) {}

  void read(Backend& /*backend*/, const Parameter& parameter, Index first, const Tensor& out) override {
    plain_.read(static_cast<ParameterId>(&parameter - table_.all.data()), first, out);
  }

 private:
  const Weights& plain_;
  const ParameterTable& table_;
};

}  // namespace

Layer::Buffers::Buffers(Arena& arena, const Model& model, int index, Index rows, bool for_backward)
    : activations(arena, model, {.rows = rows, .keep = Keep::kEverything, .only_layer = index}) {
  if (!for_backward) return;
  d = LayerGradients(arena, model, rows);
  d_residual = arena.take_rows("gradient.residual", DType::kBf16, rows, model.config.hidden);
  d_normed = arena.take_rows("gradient.normed", DType::kBf16, rows, model.config.hidden);
  for (const Parameter& parameter : model.parameters.all) {
    gradients.push_back(parameter.layer != index
                            ? Tensor{}
                            : arena.take("gradient." + parameter.name, DType::kF32,
                                         parameter.experts * parameter.rows, parameter.cols));
  }
}

Layer::Layer(const StreamedModel& streamed, const Corpus& corpus, int index, bool for_backward,
             const Model& model)
    : streamed_(streamed),
      corpus_(corpus),
      index_(index),
      for_backward_(for_backward),
      model_(model),
      weights_(streamed.backend, model_, for_backward, index) {
  arena_.build(
      streamed.backend,
      [&](Arena& arena) { buffers_ = Buffers(arena, model_, index, corpus.batch_rows, for_backward); },
      concat("layer ", index, " by itself"), "use shorter sequences, or a larger device");
  for (const Tensor& gradient : buffers_.gradients) {
    if (gradient) streamed.backend.zero(gradient.data, gradient.bytes());
  }
}

Layer::Layer(const StreamedModel& streamed, const Corpus& corpus, int index, bool for_backward)
    : Layer(streamed, corpus, index, for_backward, streamed.plain) {
  weights_.load(*streamed.source);
}

Layer::Layer(const Layer& plain, const Model& model)
    : Layer(plain.streamed_, plain.corpus_, plain.index_, plain.for_backward_, model) {
  PublishedWeights source(plain.weights_, model_.parameters);
  weights_.load(source);
}

Index Layer::bytes(const Model& model, int index, Index rows, bool for_backward) {
  // Some backward modes keep BF16 weights beside the quantized ones.
  return weight_bytes(model, index) +
         (for_backward ? weight_bytes({model.config, Recipe::named("bf16")}, index) : 0) +
         Arena::measure(
             [&](Arena& arena) { const Buffers buffers(arena, model, index, rows, for_backward); });
}

Pass Layer::run(const Corpus& corpus, std::size_t batch, const Tensor& stream) {
  Backend& backend = streamed_.backend;
  const Activations& all = buffers_.activations;
  const LayerActivations& own = activations();
  const Pass pass{backend, model_, weights_, all,
                  backend.stage(corpus.batches[batch].batch, model_.config.attention_shape())};
  fill_rotaries(pass);
  copy_rows(backend, own.input, corpus.rows_in(stream, batch));
  const Branch pending = mlp_forward(pass, index_, attention_forward(pass, index_, own.input, {}));
  // Only a norm can add a pending branch. This one's result is not used.
  pass.add_norm(own.middle, pending, all.output, model_.parameters.layers[index_].mlp_norm,
                {all.normed.top(pass.tokens()), {}});
  return pass;
}

Tensor Layer::forward(const Corpus& corpus, std::size_t batch, const Tensor& stream) {
  return buffers_.activations.output.top(run(corpus, batch, stream).tokens());
}

void Layer::backward(const Tensor& stream, const Tensor& d_stream) {
  for (std::size_t batch = 0; batch < corpus_.batches.size(); ++batch) {
    const Tensor d_rows = corpus_.rows_in(d_stream, batch);
    const BackwardPass pass{run(corpus_, batch, stream), buffers_.gradients, buffers_.d,
                            buffers_.d_residual.top(d_rows.rows), buffers_.d_normed.top(d_rows.rows)};
    copy_rows(pass.backend, pass.d_residual, d_rows);
    mlp_backward(pass, index_);
    attention_backward(pass, index_);
    copy_rows(pass.backend, d_rows, pass.d_residual);
  }
}

}  // namespace halfbyte::layerwise
