#pragma once

// The backward ops. `d_x` is the loss's gradient with respect to x. Gradients of activations have the
// activations' type and are overwritten; gradients of parameters are dense F32, are added to, and are absent
// for frozen ones.
// These owe no batch invariance, but the same call gives the same bits.

#include "backend/forward_ops.h"
#include "backend/lean_ops.h"
#include "core/random.h"

namespace halfbyte {

/// d_logits[r] = d_log_prob[r] * (one_hot(token) - softmax(z)) / temperature.
struct HeadBackward {
  Tensor logits{};
  const HeadQuery* queries = nullptr;
  const HeadResult* results = nullptr;
  Tensor d_log_prob{};  ///< F32 [rows, 1].
  Tensor d_logits{};
};

/// d_x = d_y * W and d_weight += d_y^T * X, for each expert's rows. A quantized operand enters as its decoded
/// value rounded to BF16, and the gradient passes straight through the quantizer. Each output is optional.
struct LinearBackward {
  Tensor d_y{};  ///< [rows, outputs].
  Tensor x{};    ///< Exactly one of `x` and `quantized`, as in `Linear`.
  QuantizedRows quantized{};
  Tensor source{};
  Tensor offsets{};
  Matrix weight{};
  Tensor d_x{};           ///< [rows, inputs]: one for each row of d_y, not yet scattered through `source`.
  bool add_to_x = false;  ///< Adds to d_x instead of overwriting it.
  Tensor d_weight{};      ///< [experts * outputs, inputs]: F32, or BF16 with stochastic rounding.
  Tensor d_bias{};
  RandomKey rounding{};
  LowRank expand{};  ///< Added to d_x, as in `Linear`.
  /// If given, the weight's gradient is added here, rounded stochastically. A BF16 `d_weight` is then only
  /// room, which is zero before and after.
  Int8Gradient int8_sum{};
};

/// The backward of `AddNorm`'s norm. Its `gain` comes as `d_y`'s multiplier.
struct NormBackward {
  Branch d_y{};
  Tensor sum{};  ///< The norm's input.
  Tensor weight{};
  float epsilon = 0;
  Tensor d_sum{};  ///< Added to: on entry it holds the gradient that came down the residual stream.
  Tensor d_weight{};
  float weight_offset = kNoOffset;
};

struct ExpertBiasBackward {
  Tensor offsets{};
  Tensor d_y{};
  Tensor d_bias{};
};

/// The backward of a `Branch`. Routed rows, if it has any, come with their weights.
struct BranchBackward {
  Tensor d_sum{};
  Branch branch{};
  Branch d_branch{};  ///< The gradient of each tensor that `branch` has; `positions` is unused.
};

struct SwiGluBackward {
  Tensor d_y{};
  Tensor gate_up{};
  Tensor d_gate_up{};
  Gating gating{};
};

/// The gradient reaches the logits through the weights; the choice itself has none.
struct RouteBackward {
  Route forward{};
  Tensor d_weights{};
  Tensor d_shared_weight{};
  Tensor d_logits{};  ///< An activation of the logits' shape.
};

/// For packed batches only. A parent's keys and values gather gradient from all its children.
struct AttentionBackward {
  Attention forward{};
  Tensor d_y{};
  Tensor d_qkv{};  ///< [tokens, qkv_width]: for the rotated queries and keys, and the values.
  Tensor d_sinks{};
};

struct RotateBackward {
  RotateAndStore forward{};
  Tensor d_qkv{};  ///< In place: from `AttentionBackward`'s result to the gradient of `forward.qkv`.
  Tensor d_query_norm{};
  Tensor d_key_norm{};
  /// If `forward.has_gates`, the result goes here instead, in the layout of `forward.qkv`, around the gates'.
  Tensor d_gated{};
};

/// y[targets[i]] += x[order[i]] * multiplier, for each i. `targets` ascends, so that each run is summed in
/// FP32 by one worker. It is the backward of a gather: an embedding's, or the head's choice of rows.
struct ScatterAdd {
  Tensor x{};
  Tensor order{};    ///< Optional I32 [rows, 1]; without it, order[i] is i.
  Tensor targets{};  ///< I32 [rows, 1].
  Tensor y{};        ///< An activation, or F32.
  float multiplier = 1;
};

}  // namespace halfbyte
