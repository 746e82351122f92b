#include "model/transformer.h"

#include "model/layers/blocks.h"

namespace halfbyte {
namespace {

Branch layer_forward(const Pass& pass, int layer, const Tensor& residual, const Branch& pending) {
  return mlp_forward(pass, layer, attention_forward(pass, layer, residual, pending));
}

LinearInput head_input(const Pass& pass) { return {pass.activations.normed.top(pass.tokens()), {}}; }

}  // namespace

HeadBuffers::HeadBuffers(Arena& arena, const Model& model, Index rows, bool for_backward)
    : logits(arena.take_rows("head.logits", DType::kF32, rows, model.config.vocabulary)),
      queries(arena.take_array<HeadQuery>("head.queries", rows)),
      results(arena.take_array<HeadResult>("head.results", rows)) {
  if (!for_backward) return;
  const DType type = model.precision.activation_type();
  d_log_prob = arena.take("gradient.log_prob", DType::kF32, rows, 1);
  d_logits = arena.take_rows("gradient.logits", type, rows, model.config.vocabulary);
  d_input = arena.take_rows("gradient.head_input", type, rows, model.config.hidden);
}

void embed(const Pass& pass, const Tensor& y) {
  pass.backend.run(Embed{pass.batch, pass.weights.matrix(pass.model.parameters.embedding),
                         pass.model.config.embedding_multiplier, y.top(pass.tokens())});
}

void fill_rotaries(const Pass& pass) {
  for (std::size_t index = 0; index < pass.activations.rotaries.size(); ++index) {
    pass.backend.run(RotaryFactors{pass.batch, pass.weights.rotary_frequencies(index),
                                   pass.model.config.rotaries[index].gain,
                                   pass.activations.rotaries[index].top(pass.tokens())});
  }
}

void forward(const Pass& pass) {
  const Activations& activations = pass.activations;
  const ParameterTable& ids = pass.model.parameters;
  Tensor residual = activations.layers.front().input;
  embed(pass, residual);
  fill_rotaries(pass);
  Branch pending;
  for (int layer = 0; layer < pass.model.config.depth(); ++layer) {
    pending = layer_forward(pass, layer, residual, pending);
    residual = activations.layers[layer].middle;
  }
  pass.add_norm(residual, pending, activations.output, ids.final_norm, head_input(pass));
}

void accept_drafts(const Pass& pass) {
  for (int layer = 0; layer < pass.model.config.depth(); ++layer) {
    if (pass.model.config.layers[layer].delta) delta_net_accept(pass, layer);
  }
}

void head_logits(const Pass& pass, const HeadBuffers& head, const Tensor& rows) {
  pass.linear(pass.model.parameters.head, head_input(pass), head.logits.top(rows.rows), {.source = rows});
}

void head_forward(const Pass& pass, const HeadBuffers& head, const Tensor& rows, Index drawable) {
  head_logits(pass, head, rows);
  pass.backend.run(Head{head.logits.top(rows.rows), head.queries, drawable, head.results});
}

void head_backward(const BackwardPass& pass, const HeadBuffers& head, const Tensor& rows) {
  pass.backend.run(HeadBackward{head.logits.top(rows.rows), head.queries, head.results,
                                head.d_log_prob.top(rows.rows), head.d_logits.top(rows.rows)});
  head_logits_backward(pass, head, rows);
}

void head_logits_backward(const BackwardPass& pass, const HeadBuffers& head, const Tensor& rows) {
  const Tensor d_input = head.d_input.top(rows.rows);
  pass.linear_backward(pass.model.parameters.head, head_input(pass), head.d_logits.top(rows.rows), d_input,
                       {.source = rows});
  pass.backend.run(ScatterAdd{.x = d_input, .targets = rows, .y = pass.d_normed});
}

void backward(const BackwardPass& pass, const Tensor& order, const Tensor& sorted_tokens) {
  const Activations& activations = pass.activations;
  const ParameterTable& ids = pass.model.parameters;
  pass.backend.zero(pass.d_residual.data, pass.d_residual.bytes());
  pass.norm_backward({.direct = pass.d_normed}, activations.output, ids.final_norm);
  Pass again = static_cast<const Pass&>(pass);
  again.is_recomputing = true;
  const int last = pass.model.config.depth() - 1;
  for (int layer = last; layer >= 0; --layer) {
    const LayerActivations& buffers = activations.layers[layer];
    if (buffers.keep < Keep::kOutputs && layer != last) layer_forward(again, layer, buffers.input, {});
    mlp_backward(pass, layer);
    attention_backward(pass, layer);
  }
  if (const Tensor d_table = pass.gradient(ids.embedding)) {
    pass.backend.run(
        ScatterAdd{pass.d_residual, order, sorted_tokens, d_table, pass.model.config.embedding_multiplier});
  }
}

}  // namespace halfbyte
