#pragma once

// Each op's launcher. backend/*_ops.h says what they compute.

#include "backend/cuda/context.h"

namespace halfbyte::cuda {

#define HB_DECLARE(Op) void enqueue(Context& context, const Op& op);
HB_FOR_EACH_OP(HB_DECLARE)
#undef HB_DECLARE

/// total[c] += the sum of column c of `x` (F32 or BF16), in a fixed order.
void add_column_sums(Context& context, const Tensor& x, float* total);

/// amax[i] = the largest magnitude in rows [i * rows_each, (i + 1) * rows_each) of `x` (F32 or BF16).
void find_amax(Context& context, const Tensor& x, Index rows_each, float* amax);

/// For gated, partly rotated or wide heads, or norms with an offset. It has no INT8.
void rotate_any(Context& context, const RotateAndStore& op);
void rotate_any(Context& context, const RotateBackward& op);

/// Decodes quantized weights into a BF16 `Matrix` of the same shape.
void widen_weights(Context& context, const Matrix& from, const Matrix& to);

}  // namespace halfbyte::cuda
