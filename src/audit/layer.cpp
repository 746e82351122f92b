#include "audit/layer.h"

#include "core/check.h"
#include "model/blocks.h"

namespace halfbyte::audit {
namespace {

constexpr int kStubVocabulary = 64;

/// The place of a one-layer model's parameter in the whole table, which lists a layer's in the same order.
ParameterId in_whole(const ParameterTable& whole, int index, const ParameterTable& one, ParameterId id) {
  return whole.layers[index].attention_norm + (id - one.layers.front().attention_norm);
}

ParameterId id_of(const ParameterTable& table, const Parameter& parameter) {
  return static_cast<ParameterId>(&parameter - table.all.data());
}

class CheckpointLayer : public WeightSource {
 public:
  CheckpointLayer(const Subject& subject, int index, const ParameterTable& one)
      : subject_(subject), index_(index), one_(one) {}

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override {
    if (parameter.layer < 0) {
      backend.zero(out.data, out.bytes());
      return;
    }
    const ParameterTable& whole = subject_.whole.parameters;
    subject_.source->read(backend, whole[in_whole(whole, index_, one_, id_of(one_, parameter))], first, out);
  }

 private:
  const Subject& subject_;
  int index_;
  const ParameterTable& one_;
};

/// Publishing starts by rounding to BF16, so BF16 weights give the same codes as their masters.
class PublishedLayer : public WeightSource {
 public:
  PublishedLayer(const Weights& plain, const ParameterTable& one) : plain_(plain), one_(one) {}

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override {
    const ParameterId id = id_of(one_, parameter);
    if (parameter.is_vector()) {
      backend.copy(out.data, plain_.vector(id).data, out.bytes());
    } else {
      backend.run(Unpack{plain_.matrix(id).slice(first, out.rows / parameter.rows), out});
    }
  }

 private:
  const Weights& plain_;
  const ParameterTable& one_;
};

}  // namespace

Recipe recipe_of_layer(const Model& model, int index) {
  const Recipe& given = model.precision.recipe();
  Recipe recipe = given;
  recipe.preset = Recipe{}.preset;
  recipe.quantize_experts = recipe.quantize_shared_experts = recipe.quantize_attention = true;
  recipe.keep_first_layers = recipe.keep_last_layers = 0;
  recipe.keep.clear();

  const Model plain = model_of_layer(model.config, index, Recipe::named("bf16"));
  bool quantizes = false;
  for (ParameterId id = 0; id < plain.parameters.size(); ++id) {
    if (plain.parameters[id].layer < 0) continue;
    if (is_quantized(model.precision.format(in_whole(model.parameters, index, plain.parameters, id)))) {
      quantizes = true;
      continue;
    }
    for (const Part& part : plain.parameters[id].parts) {
      std::string& pattern = recipe.keep.emplace_back(part.name);
      if (const auto hole = pattern.find("{}"); hole != std::string::npos) pattern.replace(hole, 2, 1, '*');
    }
  }
  return quantizes ? recipe : plain.precision.recipe();
}

Model model_of_layer(ModelConfig config, int index, const Recipe& recipe) {
  const bool is_sparse = config.sparse[index];
  config.sparse.assign(1, is_sparse);
  config.vocabulary = kStubVocabulary;
  config.tied_head = true;
  return {std::move(config), recipe};
}

Layer::Buffers::Buffers(Arena& arena, const Model& model, Index rows, bool for_backward)
    : activations(arena, model, {.rows = rows, .keep = for_backward ? Keep::kEverything : Keep::kNothing}) {
  if (!for_backward) return;
  d = LayerGradients(arena, model, rows);
  d_residual = arena.take_rows("gradient.residual", DType::kBf16, rows, model.config.hidden);
  d_normed = arena.take_rows("gradient.normed", DType::kBf16, rows, model.config.hidden);
  for (const Parameter& parameter : model.parameters.all) {
    gradients.push_back(parameter.layer < 0 ? Tensor{}
                                            : arena.take("gradient." + parameter.name, DType::kF32,
                                                         parameter.experts * parameter.rows, parameter.cols));
  }
}

Layer::Layer(const Subject& subject, const Passage& passage, int index, bool for_backward,
             const Recipe& recipe)
    : subject_(subject),
      passage_(passage),
      index_(index),
      for_backward_(for_backward),
      model_(model_of_layer(subject.whole.config, index, recipe)),
      weights_(subject.backend, model_, for_backward) {
  arena_.build(
      subject.backend,
      [&](Arena& arena) { buffers_ = Buffers(arena, model_, passage.batch_rows, for_backward); },
      concat("the audit of layer ", index), "audit shorter sequences, or on a larger device");
  for (const Tensor& gradient : buffers_.gradients) {
    if (gradient) subject.backend.zero(gradient.data, gradient.bytes());
  }
}

Layer::Layer(const Subject& subject, const Passage& passage, int index, bool for_backward)
    : Layer(subject, passage, index, for_backward, Recipe::named("bf16")) {
  CheckpointLayer source(subject, index, model_.parameters);
  weights_.load(source);
}

Layer::Layer(const Layer& plain, const Recipe& recipe)
    : Layer(plain.subject_, plain.passage_, plain.index_, plain.for_backward_, recipe) {
  PublishedLayer source(plain.weights_, model_.parameters);
  weights_.load(source);
}

Index Layer::buffer_bytes(const Model& model, Index rows, bool for_backward) {
  return Arena::measure([&](Arena& arena) { const Buffers buffers(arena, model, rows, for_backward); });
}

Pass Layer::run(std::size_t batch, const Tensor& stream) {
  Backend& backend = subject_.backend;
  const Activations& all = buffers_.activations;
  const LayerActivations& own = activations();
  const Pass pass{backend, model_, weights_, all,
                  backend.stage(passage_.batches[batch].batch, model_.config.attention)};
  subject_.embed(pass.batch, own.input, all.rotary);  // For the rotary factors.
  copy_rows(backend, own.input, passage_.rows_in(stream, batch));
  const Branch pending = mlp_forward(pass, 0, attention_forward(pass, 0, own.input, {}));
  // Only a norm can add a pending branch. This one's result is not used.
  pass.add_norm(own.middle, pending, all.output, model_.parameters.final_norm,
                {all.normed.top(pass.tokens()), {}});
  return pass;
}

Tensor Layer::forward(std::size_t batch, const Tensor& stream) {
  return buffers_.activations.output.top(run(batch, stream).tokens());
}

void Layer::backward(const Tensor& stream, const Tensor& d_stream) {
  for (std::size_t batch = 0; batch < passage_.batches.size(); ++batch) {
    const Tensor d_rows = passage_.rows_in(d_stream, batch);
    const BackwardPass pass{run(batch, stream), buffers_.gradients, buffers_.d,
                            buffers_.d_residual.top(d_rows.rows), buffers_.d_normed.top(d_rows.rows)};
    copy_rows(pass.backend, pass.d_residual, d_rows);
    mlp_backward(pass, 0);
    attention_backward(pass, 0);
    copy_rows(pass.backend, d_rows, pass.d_residual);
  }
}

}  // namespace halfbyte::audit
