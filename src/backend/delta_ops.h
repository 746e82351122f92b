#pragma once

// The ops of Gated DeltaNet (Yang, Kautz and Hatamizadeh), under the rules of forward_ops.h and
// backward_ops.h.
//
// Forward goes token by token everywhere, from an FP32 state, so that no cut of a sequence can change it. A
// span at position 0 starts from zeros, and a packed child where its parent ends. A paged span reads row
// `Span::state` of the op's states, and leaves there what follows its last row that is not drafted. One
// with no state is skipped.

#include "backend/batch.h"

namespace halfbyte {

struct DeltaShape {
  int key_heads = 0;  ///< Each serves value_heads / key_heads neighbouring value heads.
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;  ///< Of the convolution.

  HB_INLINE explicit operator bool() const { return value_heads > 0; }
  HB_INLINE int key_width() const { return key_heads * key_dim; }
  HB_INLINE int value_width() const { return value_heads * value_dim; }
  HB_INLINE int qkv_width() const { return 2 * key_width() + value_width(); }
  HB_INLINE int history_floats() const { return (taps - 1) * qkv_width(); }
  HB_INLINE int state_floats() const { return value_width() * key_dim; }
};

/// A causal convolution of each channel by itself: y[t] = silu(sum over i of weight[i] * x[t - taps + 1 +
/// i]).
struct Convolve {
  StagedBatch batch{};
  Tensor x{};       ///< [tokens, channels].
  Tensor weight{};  ///< [1, channels * taps]: each channel's taps in turn.
  Tensor states{};  ///< For paged batches: F32 [states, (taps - 1) * channels], the latest inputs.
  Tensor y{};

  HB_INLINE int taps() const { return static_cast<int>(weight.cols / x.cols); }
};

/// For each value head, with its key and query scaled to unit length and the query then by 1 / sqrt(key_dim):
///   S *= exp(-exp(log_rate) * softplus(a + step_bias));  error = v - S^T k;
///   S += k * (sigmoid(b) * error)^T;                     y = S^T q.
struct DeltaRule {
  static constexpr float kEpsilon = 1e-6F;  ///< Added to a squared length.

  StagedBatch batch{};
  DeltaShape shape{};
  Tensor qkv{};       ///< [tokens, qkv_width]: queries, keys, values.
  Tensor gates{};     ///< F32 [tokens, 2 * value_heads]: b, then a.
  Tensor log_rate{};  ///< [1, value_heads], as is the next.
  Tensor step_bias{};
  Tensor states{};  ///< For paged batches: F32 [states, state_floats], in a private layout.
  Tensor y{};       ///< [tokens, value_width]: an activation, or F32.
  Tensor errors{};  ///< Optional F32 [tokens, value_width], for backward.
};

/// For packed batches only, as is the next.
struct ConvolveBackward {
  Convolve forward{};
  Tensor d_y{};  ///< Destroyed.
  Tensor d_x{};
  Tensor d_weight{};
};

/// It keeps no state of any token. Given the errors, one scan back and one forth give every gradient but the
/// decay's, and that is a running sum: d_log_decay[t] = d_log_decay[t + 1] + q . d_q - v . d_v.
struct DeltaRuleBackward {
  HB_INLINE static Index work_width(const DeltaShape& shape) {
    return shape.value_width() + 2 * Index{shape.value_heads} * (shape.key_dim + 1);
  }

  DeltaRule forward{};
  Tensor d_y{};
  Tensor work{};  ///< F32 [tokens, work_width], private.
  Tensor d_qkv{};
  Tensor d_gates{};  ///< An activation.
  Tensor d_log_rate{};
  Tensor d_step_bias{};
};

/// Gates each head of x: y = x * sigmoid(gate) or, given a `norm`, y = rms_norm(x) * norm * silu(gate).
struct GateHeads {
  Tensor x{};     ///< [tokens, heads * head_dim].
  Tensor gate{};  ///< Head h's gates are the `head_dim` columns from h * gate_stride on.
  int head_dim = 0;
  int gate_stride = 0;
  Tensor norm{};  ///< Optional [1, head_dim].
  float epsilon = 0;
  Tensor y{};
};

struct GateHeadsBackward {
  GateHeads forward{};
  Tensor d_y{};     ///< In place: becomes the gradient of x.
  Tensor d_gate{};  ///< Laid out as the gates are. Other columns stay as they were.
  Tensor d_norm{};
};

}  // namespace halfbyte
