#pragma once

// The one list of ops. Each is a struct of operands, whose comment is its contract. To add one, declare the
// struct, name it here, and define `run` for the CPU and `enqueue` for CUDA.

#include "backend/backward_ops.h"
#include "backend/calibration_ops.h"
#include "backend/delta_ops.h"
#include "backend/forward_ops.h"
#include "backend/lean_ops.h"
#include "backend/requantize_op.h"
#include "backend/weight_ops.h"

// clang-format off
#define HB_FOR_EACH_OP(X)                                                                               \
  X(Embed) X(RotaryFactors) X(AddNorm) X(QuantizeRows) X(Linear) X(RotateAndStore) X(Attention)         \
  X(Route) X(SwiGlu) X(Head) X(CopyPages) X(Shrink)                                                     \
  X(AddExpertBias) X(ExpertBiasBackward) X(GateHeads) X(GateHeadsBackward)                              \
  X(Convolve) X(ConvolveBackward) X(DeltaRule) X(DeltaRuleBackward)                                     \
  X(HeadBackward) X(LinearBackward) X(NormBackward) X(BranchBackward) X(SwiGluBackward)                 \
  X(RouteBackward) X(AttentionBackward) X(RotateBackward) X(ScatterAdd) X(Requantize)                   \
  X(Quantize) X(Pack) X(RoundToBf16) X(Unpack) X(ExportCodes) X(ImportCodes) X(FillNormal)              \
  X(SumSquares) X(Update) X(Convert) X(UpdateFactors) X(LeanUpdate)                                     \
  X(WidenInt8) X(PackCalibrated) X(WeighRows) X(FitRounding) X(KlDivergence) X(KlBackward)
// clang-format on
