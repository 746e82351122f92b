#pragma once

// Ops, and parts of ops, that gain nothing from vector instructions. All kernel families share them.

#include "backend/cpu/kernels.h"

namespace halfbyte::cpu {

void run_scalar(Workers& workers, const Embed& op);
void run_scalar(Workers& workers, const RotaryFactors& op);
void run_scalar(Workers& workers, const CopyPages& op);
void run_scalar(Workers& workers, const Requantize& op);
void run_scalar(Workers& workers, const RoundToBf16& op);
void run_scalar(Workers& workers, const ExportCodes& op);
void run_scalar(Workers& workers, const ImportCodes& op);
void run_scalar(Workers& workers, const FillNormal& op);
void run_scalar(Workers& workers, const Convert& op);
void run_scalar(Workers& workers, const UpdateFactors& op);
void run_scalar(Workers& workers, const LeanUpdate& op);
void run_scalar(Workers& workers, const WidenInt8& op);

/// `SumSquares` of BF16 values.
void sum_narrow_squares(Workers& workers, const SumSquares& op);
/// `LinearBackward` into a BF16 gradient, an expert at a time through an FP32 one.
void narrow_linear_backward(Workers& workers, Kernel<LinearBackward>* wide_kernel, const LinearBackward& op);

/// Fills one panel of `y`, counting over all its experts, from the rows of `x` that start at `first_row`.
void import_panel(const Matrix& y, Index panel, const Encoded& x, Index first_row);

/// Fills `op.dispatch` from `op.chosen`.
void sort_routes(const Route& op, Scratch& scratch);

/// The least of `scores` that top-k, then top-p, keep. `weights` are their unnormalized probabilities.
float least_kept_score(const float* scores, const float* weights, Index count, const HeadQuery& query,
                       Scratch& scratch);

}  // namespace halfbyte::cpu
