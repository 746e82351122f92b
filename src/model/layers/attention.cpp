#include "model/layers/blocks.h"

namespace halfbyte {
namespace {

/// The block's operands, cut to the batch: forward and backward describe them once.
struct AttentionBlock {
  AttentionBlock(const Pass& pass, int layer)
      : spec(pass.model.config.layers[layer]),
        ids(pass.model.parameters.layers[layer]),
        buffers(pass.activations.layers[layer]),
        input(pass.fit(buffers.attention_input, pass.tokens(), pass.model.config.hidden, {ids.qkv})),
        attended(pass.fit(buffers.attended, pass.tokens(), spec.attention.shape.query_width(), {ids.output})),
        rotate{.batch = pass.batch,
               .qkv = buffers.qkv.top(pass.tokens()),
               .rotary = pass.activations.rotaries[spec.attention.rotary].top(pass.tokens()),
               .query_norm = pass.weights.vector(ids.query_norm),
               .key_norm = pass.weights.vector(ids.key_norm),
               .epsilon = spec.norm_epsilon,
               .queries = buffers.queries.top(pass.tokens()),
               .kv = buffers.kv},
        attend{.batch = pass.batch,
               .queries = rotate.queries,
               .kv = buffers.kv,
               .y = attended.plain,
               .log_sum = buffers.log_sum.top(pass.tokens())} {
    attend.batch.shape = spec.attention.shape;
  }

  const LayerSpec& spec;
  const LayerIds& ids;
  const LayerActivations& buffers;
  LinearInput input;
  LinearInput attended;
  RotateAndStore rotate;
  Attention attend;
};

}  // namespace

Branch attention_forward(const Pass& pass, int layer, const Tensor& residual, const Branch& pending) {
  const AttentionBlock block(pass, layer);
  const Tensor projected = block.buffers.projected.top(pass.tokens());
  pass.add_norm(residual, pending, block.buffers.input, block.ids.attention_norm, block.input);
  pass.linear(block.ids.qkv, block.input, block.rotate.qkv);
  pass.backend.run(block.rotate);
  pass.backend.run(block.attend);
  pass.quantize(block.attended);
  pass.linear(block.ids.output, block.attended, projected);
  return {.direct = projected, .multiplier = block.spec.residual_multiplier};
}

void attention_backward(const BackwardPass& pass, int layer) {
  const AttentionBlock block(pass, layer);
  const Tensor d_attended = pass.d.attended.top(pass.tokens());
  const Tensor d_qkv = pass.d.qkv.top(pass.tokens());
  pass.linear_backward(block.ids.output, block.attended, pass.d_branch(block.spec), d_attended);
  pass.backend.run(AttentionBackward{block.attend, d_attended, d_qkv});
  pass.backend.run(RotateBackward{block.rotate, d_qkv, pass.gradient(block.ids.query_norm),
                                  pass.gradient(block.ids.key_norm)});
  pass.linear_backward(block.ids.qkv, block.input, d_qkv, pass.d_normed);
  pass.norm_backward({.direct = pass.d_normed}, block.buffers.input, block.ids.attention_norm);
}

}  // namespace halfbyte
