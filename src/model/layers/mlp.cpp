#include "model/layers/blocks.h"

namespace halfbyte {
namespace {

/// A gated MLP over `rows` rows: one matrix pair for all of them, or each row's expert's.
class Mlp {
 public:
  Mlp(const Pass& pass, const Gating& gating, const MlpIds& ids, const MlpActivations& buffers, Index rows,
      const RowMap& map)
      : gating_(gating),
        ids_(ids),
        map_(map),
        rows_(rows),
        width_(pass.model.parameters[ids.down.weight].cols),
        gate_up_(corner(buffers.gate_up, rows, 2 * width_)),
        hidden_(pass.fit(buffers.hidden, rows, width_, {ids.down})),
        output_(buffers.output.top(rows)) {}

  void forward(const Pass& pass, const LinearInput& x, bool needs_output = true) const {
    pass.linear(ids_.gate_up, x, gate_up_, map_);
    activate(pass);
    if (needs_output) pass.linear(ids_.down, hidden_, output_, {.offsets = map_.offsets});
  }

  void backward(const BackwardPass& pass, const LinearInput& x, const MlpGradients& d, const Tensor& d_y,
                const Tensor& d_x, bool add_to_x) const {
    const Tensor d_hidden = corner(d.hidden, rows_, width_);
    const Tensor d_gate_up = corner(d.gate_up, rows_, 2 * width_);
    pass.linear_backward(ids_.down, hidden_, d_y, d_hidden, {.offsets = map_.offsets});
    pass.backend.run(SwiGluBackward{d_hidden, gate_up_, d_gate_up, gating_});
    pass.linear_backward(ids_.gate_up, x, d_gate_up, d_x, map_, add_to_x);
  }

  void activate(const Pass& pass) const {
    pass.produce(SwiGlu{.gate_up = gate_up_, .gating = gating_}, hidden_);
  }

 private:
  Gating gating_;
  MlpIds ids_;
  RowMap map_;
  Index rows_;
  Index width_;
  Tensor gate_up_;
  LinearInput hidden_;
  Tensor output_;
};

/// The block's operands, cut to the batch: forward and backward describe them once.
struct MlpBlock {
  MlpBlock(const Pass& owner, int layer)
      : pass(owner),
        spec(pass.model.config.layers[layer]),
        ids(pass.model.parameters.layers[layer]),
        buffers(pass.activations.layers[layer]),
        tokens(pass.tokens()),
        sorted_rows(tokens * spec.mlp.top_k),
        input(pass.fit(buffers.mlp_input, tokens, pass.model.config.hidden,
                       {ids.routed.gate_up, ids.direct.gate_up})) {}

  Mlp direct() const { return {pass, spec.mlp.gating, ids.direct, buffers.direct, tokens, {}}; }

  Mlp routed() const {
    return {pass,        spec.mlp.gating,
            ids.routed,  buffers.routed,
            sorted_rows, {buffers.dispatch.tokens.top(sorted_rows), buffers.dispatch.offsets}};
  }

  Tensor shared_weight() const {
    return spec.mlp.has_shared_expert() ? buffers.shared_weight.top(tokens) : Tensor{};
  }

  Route route() const {
    return {.logits = corner(buffers.router_logits, tokens, spec.mlp.router_width()),
            .experts = spec.mlp.experts,
            .renormalize = spec.mlp.renormalize,
            .forced = buffers.forced.top(tokens),
            .chosen = buffers.chosen.top(tokens),
            .weights = buffers.route_weights.top(tokens),
            .shared_weight = shared_weight(),
            .dispatch = {buffers.dispatch.offsets, buffers.dispatch.tokens.top(sorted_rows),
                         buffers.dispatch.positions.top(tokens)}};
  }

  /// Routing weights apply after the down projection, as in inference engines.
  Branch mixture() const {
    const Tensor direct_output = ids.direct ? buffers.direct.output.top(tokens) : Tensor{};
    return {buffers.routed.output.top(sorted_rows),
            buffers.dispatch.positions.top(tokens),
            buffers.route_weights.top(tokens),
            direct_output,
            shared_weight(),
            spec.residual_multiplier};
  }

  const Pass& pass;
  const LayerSpec& spec;
  const LayerIds& ids;
  const LayerActivations& buffers;
  Index tokens;
  Index sorted_rows;
  LinearInput input;
};

/// Returns the gradient of the block's normed input.
Branch experts_backward(const BackwardPass& pass, const MlpBlock& block) {
  const LayerGradients& d = pass.d;
  const Branch branch = block.mixture();
  const Branch d_branch{.routed = d.routed.output.top(block.sorted_rows),
                        .weights = d.route_weights.top(block.tokens),
                        .direct = branch.direct ? d.direct.output.top(block.tokens) : Tensor{},
                        .direct_weight = branch.direct_weight ? d.shared_weight.top(block.tokens) : Tensor{}};
  const Tensor d_sorted_input = d.routed_input.top(block.sorted_rows);
  const Tensor d_logits = corner(d.router_logits, block.tokens, block.spec.mlp.router_width());
  pass.backend.run(BranchBackward{pass.d_residual, branch, d_branch});
  block.routed().backward(pass, block.input, d.routed, d_branch.routed, d_sorted_input, false);
  pass.backend.run(RouteBackward{block.route(), d_branch.weights, d_branch.direct_weight, d_logits});
  pass.linear_backward(block.ids.router, block.input, d_logits, pass.d_normed);
  if (block.ids.direct)
    block.direct().backward(pass, block.input, d.direct, d_branch.direct, pass.d_normed, true);
  return {.routed = d_sorted_input, .positions = branch.positions, .direct = pass.d_normed};
}

}  // namespace

Branch mlp_forward(const Pass& pass, int layer, const Branch& pending) {
  const MlpBlock block(pass, layer);
  pass.add_norm(block.buffers.input, pending, block.buffers.middle, block.ids.mlp_norm, block.input);
  if (block.ids.routed) {
    Route route = block.route();
    route.upcoming = pass.weights.matrix(block.ids.routed.gate_up.weight);
    pass.linear(block.ids.router, block.input, route.logits);
    pass.backend.run(route);
    block.routed().forward(pass, block.input);
  }
  // Backward reads an MLP's output only for the gradient of what weighs or normalizes it.
  const bool needs_output = !pass.is_recomputing || block.ids.routed || block.ids.mlp_output_norm != kAbsent;
  if (block.ids.direct) block.direct().forward(pass, block.input, needs_output);
  if (block.ids.routed) return block.mixture();
  return pass.branch(block.spec, block.buffers.direct.output.top(block.tokens), block.ids.mlp_output_norm);
}

void mlp_backward(const BackwardPass& pass, int layer) {
  const MlpBlock block(pass, layer);
  if (block.buffers.keep == Keep::kOutputs) {
    pass.add_norm(block.buffers.middle, {}, {}, block.ids.mlp_norm, block.input);
    if (block.ids.routed) block.routed().activate(pass);
    if (block.ids.direct) block.direct().activate(pass);
  }
  Branch d_input{.direct = pass.d_normed};
  if (block.ids.routed) {
    d_input = experts_backward(pass, block);
  } else {
    const Tensor d_output = pass.d_branch(block.spec, block.buffers.direct.output, block.ids.mlp_output_norm);
    block.direct().backward(pass, block.input, pass.d.direct, d_output, pass.d_normed, false);
  }
  pass.norm_backward(d_input, block.buffers.middle, block.ids.mlp_norm);
}

}  // namespace halfbyte
