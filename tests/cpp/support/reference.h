#pragma once

// Plain double-precision definitions that several tests share.

#include "backend/batch.h"
#include "halfbyte/quantizer.h"
#include "support/values.h"

namespace halfbyte::test {

/// Quantizes and decodes with the scalar definitions, one block at a time. Tile scopes aside.
Values quantized(const Values& x, const Quantizer& quantizer);

/// What `Pack` and then `Unpack` make of [experts * rows, cols].
Values published(const Values& weights, Format format, Index experts, const FourOverSix& four_over_six = {});

Values softmax(const Values& x);
Values rms_norm(const Values& x, const Values& weight, double epsilon);

struct NormGradients {
  Values d_x;
  Values d_weight;
};

NormGradients rms_norm_backward(const Values& x, const Values& weight, double epsilon, const Values& d_y);

/// Causal attention over one whole sequence. qkv: [positions, qkv_width].
Values attention(const Values& qkv, const AttentionShape& shape, const Values& sinks = {});
Values attention_backward(const Values& qkv, const AttentionShape& shape, const Values& d_y,
                          const Values& sinks = {});

}  // namespace halfbyte::test
