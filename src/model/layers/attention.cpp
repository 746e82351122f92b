#include "model/layers/blocks.h"

namespace halfbyte {
namespace {

/// The block's operands, cut to the batch: forward and backward describe them once.
struct AttentionBlock {
  AttentionBlock(const Pass& pass, int layer)
      : spec(pass.model.config.layers[layer]),
        shape(spec.attention.shape),
        ids(pass.model.parameters.layers[layer]),
        buffers(pass.activations.layers[layer]),
        tokens(pass.tokens()),
        input(pass.fit(buffers.attention_input, tokens, pass.model.config.hidden, {ids.qkv})),
        attended(pass.fit(buffers.attended, tokens, shape.query_width(), {ids.output})),
        projected(buffers.projected.top(tokens)),
        rotate{.batch = pass.batch.for_layer(shape),
               .qkv = corner(buffers.qkv, tokens, spec.projected_width()),
               .rotary = pass.activations.rotaries[spec.attention.rotary].top(tokens),
               .query_norm = pass.weights.vector(ids.query_norm),
               .key_norm = pass.weights.vector(ids.key_norm),
               .epsilon = spec.norm_epsilon,
               .queries = buffers.queries.top(tokens),
               .kv = buffers.kv,
               .norm_offset = pass.model.config.norm_offset(),
               .has_gates = spec.attention.is_gated},
        attend{.batch = rotate.batch,
               .queries = rotate.queries,
               .kv = buffers.kv,
               .y = rotate.has_gates ? corner(buffers.ungated, tokens, shape.query_width()) : attended.plain,
               .log_sum = buffers.log_sum.top(tokens),
               .sinks = pass.weights.vector(ids.sinks)} {}

  Tensor gates_in(const Tensor& qkv) const { return columns(qkv, shape.head_dim, qkv.cols - shape.head_dim); }

  GateHeads gate() const {
    return {.x = attend.y,
            .gate = gates_in(rotate.qkv),
            .head_dim = shape.head_dim,
            .gate_stride = 2 * shape.head_dim,
            .y = attended.plain};
  }

  const LayerSpec& spec;
  const AttentionShape& shape;
  const LayerIds& ids;
  const LayerActivations& buffers;
  Index tokens;
  LinearInput input;
  LinearInput attended;
  Tensor projected;
  RotateAndStore rotate;
  Attention attend;
};

}  // namespace

Branch attention_forward(const Pass& pass, int layer, const Tensor& residual, const Branch& pending) {
  if (pass.model.config.layers[layer].delta) return delta_net_forward(pass, layer, residual, pending);
  const AttentionBlock block(pass, layer);
  pass.add_norm(residual, pending, block.buffers.input, block.ids.attention_norm, block.input,
                block.ids.qkv.weight);
  pass.linear(block.ids.qkv, block.input, block.rotate.qkv);
  pass.backend.run(block.rotate);
  if (!pass.is_recomputing || block.buffers.keep < Keep::kAttention) pass.backend.run(block.attend);
  if (block.rotate.has_gates) pass.backend.run(block.gate());
  pass.quantize(block.attended);
  pass.linear(block.ids.output, block.attended, block.projected);
  return pass.branch(block.spec, block.projected, block.ids.attention_output_norm);
}

void attention_backward(const BackwardPass& pass, int layer) {
  if (pass.model.config.layers[layer].delta) return delta_net_backward(pass, layer);
  const AttentionBlock block(pass, layer);
  const bool is_gated = block.rotate.has_gates;
  const Tensor d_attended = corner(pass.d.attended, block.tokens, block.shape.query_width());
  const Tensor d_qkv = corner(pass.d.qkv, block.tokens, block.shape.qkv_width());
  const Tensor d_gated = is_gated ? corner(pass.d.gated_qkv, block.tokens, block.rotate.qkv.cols) : Tensor{};
  pass.linear_backward(block.ids.output, block.attended,
                       pass.d_branch(block.spec, block.projected, block.ids.attention_output_norm),
                       d_attended);
  if (is_gated) pass.backend.run(GateHeadsBackward{block.gate(), d_attended, block.gates_in(d_gated)});
  pass.backend.run(AttentionBackward{block.attend, d_attended, d_qkv, pass.gradient(block.ids.sinks)});
  pass.backend.run(RotateBackward{block.rotate, d_qkv, pass.gradient(block.ids.query_norm),
                                  pass.gradient(block.ids.key_norm), d_gated});
  pass.linear_backward(block.ids.qkv, block.input, is_gated ? d_gated : d_qkv, pass.d_normed);
  pass.norm_backward({.direct = pass.d_normed}, block.buffers.input, block.ids.attention_norm);
}

}  // namespace halfbyte
