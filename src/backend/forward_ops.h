#pragma once

// The forward ops. Each one's result for a token depends on that token's inputs alone, and is summed in a
// fixed order: that is what makes the sampler's and the trainer's log-probs equal.
//
// A tensor with no stated type is an activation: BF16, or F32 under the `fp32` recipe. Arithmetic is FP32
// and rounds once, on the store. Outputs are overwritten. Vector parameters (norm weights and biases) are
// F32 [1, n]. Activations are 16-byte aligned, and so are their strides.

#include <cstdint>
#include <span>

#include "backend/batch.h"
#include "backend/operands.h"

namespace halfbyte {

/// Adding it changes no bit of any float.
inline constexpr float kNoOffset = -0.0F;

/// y = table[token] * multiplier.
struct Embed {
  StagedBatch batch{};
  Matrix table{};  ///< [vocabulary, hidden], not quantized.
  float multiplier = 1;
  Tensor y{};  ///< [tokens, hidden].
};

/// Each row's factors for rotary position embedding (RoPE), which many layers share.
struct RotaryFactors {
  StagedBatch batch{};
  Tensor frequencies{};  ///< F32 [1, pairs]. An angle is the FP32 product position * frequency.
  float gain = 1;        ///< Multiplies both the cosine and the sine.
  Tensor y{};            ///< F32 [tokens, 2 * pairs]: the cosines, then the sines.
};

/// sum = residual + branch, then y = sum / sqrt(mean(sum^2) + epsilon) * weight * gain. The norm reads the
/// rounded sum, and the quantizer the rounded y.
struct AddNorm {
  Tensor residual{};  ///< [tokens, hidden].
  Branch branch{};    ///< Optional; without it, sum is `residual` and is not written.
  Tensor weight{};
  float epsilon = 0;
  Tensor sum{};  ///< May be `residual`.
  Tensor y{};
  QuantizedRows quantized{};  ///< Optional. Not for Scope::kTensor, which needs `QuantizeRows`.
  float gain = 1;
  float weight_offset = kNoOffset;  ///< Added to each weight: 1 for norms whose weights are centred on 0.
  Matrix upcoming{};  ///< Optional: the weights of the product that follows, which may be read ahead.
};

/// Quantizes activations, by row or (giving up batch invariance) under one scale for all rows.
struct QuantizeRows {
  Tensor x{};
  QuantizedRows y{};
};

/// y[r] = x[source[r]] * weight[expert of r]^T + bias, summed along the inputs in order.
/// Exactly one of `x` and `quantized` is given. Quantized weights under a plain `x` are W4A16 or W8A16.
/// NVFP4 operands enter the sum as code times block scale; the sum is then multiplied by the product of the
/// outer scales.
struct Linear {
  Tensor x{};
  QuantizedRows quantized{};
  /// Optional I32 [rows, 1]; without it, source[r] is r. It is uploaded, or is the `Dispatch::tokens` that
  /// goes with `offsets`: no other op may write it.
  Tensor source{};
  Tensor offsets{};  ///< `Dispatch::offsets`, when the weight has several experts.
  Matrix weight{};
  Tensor bias{};  ///< Optional.
  Tensor y{};     ///< [rows, outputs]: an activation, or F32.
  /// Each factor's thin[r] * weight[expert of r] is added to its columns, after the scales and before y is
  /// rounded.
  LowRank expand{};
};

/// y[r] += bias[expert of r].
struct AddExpertBias {
  Tensor offsets{};  ///< `Dispatch::offsets`.
  Tensor bias{};     ///< [1, experts * outputs].
  Tensor y{};        ///< [rows, outputs].
};

/// For each factor, thin[r] = multiplier * (its columns of x[source[r]]) * weight[expert of r]^T.
struct Shrink {
  Tensor x{};
  Tensor source{};  ///< Optional, as is the next; see `Linear`.
  Tensor offsets{};
  LowRank factors{};
};

/// Normalizes each query and key head (if weights are given), rotates its first 2 * pairs elements
/// (element i pairs with i + pairs), and stores keys and values in the rows' slots.
struct RotateAndStore {
  StagedBatch batch{};
  Tensor qkv{};         ///< [tokens, qkv_width]: queries, keys, values.
  Tensor rotary{};      ///< From `RotaryFactors`.
  Tensor query_norm{};  ///< Optional [1, head_dim]; both or neither.
  Tensor key_norm{};
  float epsilon = 0;
  Tensor queries{};  ///< [tokens, query_width].
  KvStore kv{};
  float norm_offset = kNoOffset;  ///< As `AddNorm::weight_offset`.
  bool has_gates = false;         ///< In `qkv`, each query head is followed by as many gates, which it skips.

  /// Where a head starts in `qkv`, counting queries, keys and values in turn.
  HB_INLINE int column_of(int head) const {
    const int gates = !has_gates ? 0 : head < batch.shape.heads ? head : batch.shape.heads;
    return (head + gates) * batch.shape.head_dim;
  }
};

/// Causal grouped-query attention (GQA), within the shape's window. The order of its sums depends on absolute
/// positions alone: not on slots, on paged or packed spans, or on how a sequence is cut into spans.
/// Keys and values before a paged span's start must be stored or copied before the batch is staged.
struct Attention {
  StagedBatch batch{};
  Tensor queries{};
  KvStore kv{};
  Tensor y{};        ///< [tokens, query_width]: an activation, or F32 (which shows a wrong order far sooner).
  Tensor log_sum{};  ///< Optional F32 [tokens, heads], dense, for backward; its units are private.
  Tensor sinks{};    ///< Optional [1, heads]: one more score in each softmax, whose value is zero.
};

/// Picks each token's `top_k` experts by logit (ties to the lower expert; slots in falling order), weighs
/// them by softmax, and sorts the rows. Even for NaN logits a token's experts are valid and distinct.
struct Route {
  Tensor logits{};  ///< F32 [tokens, experts], and one more column when there is a `shared_weight`.
  int experts = 0;
  bool renormalize = false;  ///< Softmax over the chosen experts, rather than over all.
  Tensor forced{};           ///< Optional I32 [tokens, top_k], dense: replayed choices; a row of -1 is free.
  Tensor chosen{};           ///< I32 [tokens, top_k], dense.
  Tensor weights{};          ///< F32 [tokens, top_k], dense.
  Tensor shared_weight{};    ///< Optional F32 [tokens, 1]: the sigmoid of the last logit.
  Dispatch dispatch{};
  Matrix upcoming{};  ///< As `AddNorm`'s.
};

/// How an MLP combines its gate and up projections.
struct Gating {
  enum class Kind : std::uint8_t {
    kSilu,  ///< silu(gate) * up.
    kGelu,  ///< gelu(gate) * up, in GELU's tanh form.
    /// gpt-oss's: g * sigmoid(alpha * g) * (u + 1), where g = min(gate, limit) and u is up clamped to
    /// +-limit. Its gates and ups alternate, column by column.
    kClamped,
  };
  /// gelu(x) = x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
  static constexpr float kGeluLinear = 1.5957691216F;
  static constexpr float kGeluCubic = 0.044715F * kGeluLinear;

  Kind kind = Kind::kSilu;
  float alpha = 1;
  float limit = 0;
};

/// y = silu(gate) * up, or another `gating`. The quantizer reads the rounded y.
struct SwiGlu {
  Tensor gate_up{};           ///< [rows, 2 * width]: gate, then up.
  Tensor y{};                 ///< [rows, width]; optional when `quantized` is given.
  QuantizedRows quantized{};  ///< Optional. Not for Scope::kTensor.
  Gating gating{};
};

/// What the head is asked about one row of logits.
struct HeadQuery {
  std::int32_t target = -1;  ///< The token to score, or -1 to draw one.
  float temperature = 1;     ///< 0 draws the first largest logit, and scores at temperature 1.
  float top_p = 1;           ///< Applied after top-k. Both keep every token that ties with their last.
  std::int32_t top_k = 0;    ///< 0 for no limit.
  double uniform = 0;        ///< In [0, 1): the draw inverts the cumulative distribution, in token order.
};

/// With z = logits * (1 / temperature) over the whole row:
struct HeadResult {
  std::int32_t token = 0;  ///< Always a valid index, even for NaN logits.
  float log_prob = 0;      ///< (z[token] - peak) - log_total. Not finite if a logit is NaN or +infinity.
  float entropy = 0;
  float peak = 0;       ///< max z.
  float log_total = 0;  ///< log sum exp(z - peak).
};

/// Scores or draws one token for each row. Top-p, top-k and `drawable` restrict the draw alone.
struct Head {
  Tensor logits{};                     ///< F32 [rows, vocabulary], aligned as an activation is.
  const HeadQuery* queries = nullptr;  ///< [rows], in the back end's memory.
  Index drawable = 0;                  ///< Tokens from here on are padding, and never drawn.
  HeadResult* results = nullptr;       ///< [rows], in the back end's memory.
};

/// Makes the copies in order. Any two runs of pages either start alike or do not overlap.
struct CopyPages {
  KvStore kv{};
  std::span<const PageCopy> copies{};  ///< In host memory.
};

}  // namespace halfbyte
