// Gated DeltaNet, which takes the place of attention in a layer.

#include "model/layers/blocks.h"

namespace halfbyte {
namespace {

/// The block's operands, cut to the batch: forward and backward describe them once.
struct DeltaBlock {
  DeltaBlock(const Pass& pass, int layer)
      : spec(pass.model.config.layers[layer]),
        shape(spec.delta),
        ids(pass.model.parameters.layers[layer]),
        buffers(pass.activations.layers[layer]),
        tokens(pass.tokens()),
        input(pass.fit(buffers.attention_input, tokens, pass.model.config.hidden, {ids.qkv})),
        attended(pass.fit(buffers.attended, tokens, shape.value_width(), {ids.output})),
        projected(corner(pass.has_drafts ? buffers.delta.drafted_qkv : buffers.qkv, tokens,
                         spec.projected_width())),
        convolve{.batch = pass.batch,
                 .x = columns(projected, 0, shape.qkv_width()),
                 .weight = pass.weights.vector(ids.delta.filter),
                 .states = buffers.delta.history,
                 .y = buffers.delta.convolved.top(tokens)},
        rule{.batch = pass.batch,
             .shape = shape,
             .qkv = convolve.y,
             .gates = (pass.has_drafts ? buffers.delta.drafted_gates : buffers.delta.gates).top(tokens),
             .log_rate = pass.weights.vector(ids.delta.log_rate),
             .step_bias = pass.weights.vector(ids.delta.step_bias),
             .states = buffers.delta.states,
             .y = corner(buffers.ungated, tokens, shape.value_width()),
             .errors = buffers.delta.errors.top(tokens)},
        gate{.x = rule.y,
             .gate = output_gates(projected),
             .head_dim = shape.value_dim,
             .gate_stride = shape.value_dim,
             .norm = pass.weights.vector(ids.delta.norm),
             .epsilon = spec.norm_epsilon,
             .y = attended.plain} {}

  Tensor output_gates(const Tensor& all) const {
    return columns(all, shape.qkv_width(), shape.value_width());
  }

  const LayerSpec& spec;
  const DeltaShape& shape;
  const LayerIds& ids;
  const LayerActivations& buffers;
  Index tokens;
  LinearInput input;
  LinearInput attended;
  Tensor projected;  ///< Queries, keys and values, then the output's gates.
  Convolve convolve;
  DeltaRule rule;
  GateHeads gate;
};

}  // namespace

Branch delta_net_forward(const Pass& pass, int layer, const Tensor& residual, const Branch& pending) {
  const DeltaBlock block(pass, layer);
  const Tensor output = block.buffers.projected.top(block.tokens);
  pass.add_norm(residual, pending, block.buffers.input, block.ids.attention_norm, block.input,
                block.ids.qkv.weight);
  pass.linear(block.ids.qkv, block.input, block.projected);
  pass.linear(block.ids.delta.gates, block.input, block.rule.gates);
  pass.backend.run(block.convolve);
  pass.backend.run(block.rule);
  pass.backend.run(block.gate);
  pass.quantize(block.attended);
  pass.linear(block.ids.output, block.attended, output);
  return {.direct = output, .multiplier = block.spec.residual_multiplier};
}

void delta_net_accept(const Pass& pass, int layer) {
  const DeltaBlock block(pass, layer);
  pass.backend.run(block.convolve);
  pass.backend.run(block.rule);
}

void delta_net_backward(const BackwardPass& pass, int layer) {
  const DeltaBlock block(pass, layer);
  const DeltaIds& ids = block.ids.delta;
  const Tensor d_attended = corner(pass.d.attended, block.tokens, block.shape.value_width());
  const Tensor d_convolved = corner(pass.d.qkv, block.tokens, block.shape.qkv_width());
  const Tensor d_projected = corner(pass.d.gated_qkv, block.tokens, block.projected.cols);
  const Tensor d_gates = pass.d.delta_gates.top(block.tokens);
  pass.linear_backward(block.ids.output, block.attended, pass.d_branch(block.spec), d_attended);
  pass.backend.run(
      GateHeadsBackward{block.gate, d_attended, block.output_gates(d_projected), pass.gradient(ids.norm)});
  pass.backend.run(DeltaRuleBackward{block.rule, d_attended, pass.d.delta_work.top(block.tokens), d_convolved,
                                     d_gates, pass.gradient(ids.log_rate), pass.gradient(ids.step_bias)});
  pass.backend.run(ConvolveBackward{block.convolve, d_convolved, columns(d_projected, 0, d_convolved.cols),
                                    pass.gradient(ids.filter)});
  pass.linear_backward(ids.gates, block.input, d_gates, pass.d_normed);
  pass.linear_backward(block.ids.qkv, block.input, d_projected, pass.d_normed, {}, true);
  pass.norm_backward({.direct = pass.d_normed}, block.buffers.input, block.ids.attention_norm);
}

}  // namespace halfbyte
