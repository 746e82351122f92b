#pragma once

// The two halves of a layer. Each forward starts by adding the branch that the block before it left
// pending, and returns its own, so that the addition is fused with the norm that follows it.
// Each backward reads `d_residual` as the gradient of its branch, and adds the gradient of its input to it.

#include "model/pass.h"

namespace halfbyte {

/// With no pending branch, `residual` must be the layer's `input`.
Branch attention_forward(const Pass& pass, int layer, const Tensor& residual, const Branch& pending);
void attention_backward(const BackwardPass& pass, int layer);

// What those two do in a layer that has Gated DeltaNet instead.
Branch delta_net_forward(const Pass& pass, int layer, const Tensor& residual, const Branch& pending);
void delta_net_backward(const BackwardPass& pass, int layer);
/// The layer's part of `accept_drafts`.
void delta_net_accept(const Pass& pass, int layer);

Branch mlp_forward(const Pass& pass, int layer, const Branch& pending);
void mlp_backward(const BackwardPass& pass, int layer);

}  // namespace halfbyte
