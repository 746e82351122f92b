#include "backend/cpu/kernels/ops.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

/// An insertion sort that keeps the first `top_k`. Each expert is offered once, so NaNs cannot repeat one.
void choose(const float* logits, int experts, Index top_k, std::int32_t* chosen) {
  for (std::int32_t expert = 0; expert < experts; ++expert) {
    Index slot = lesser(expert, top_k);
    for (; slot > 0 && logits[expert] > logits[chosen[slot - 1]]; --slot) {
      if (slot < top_k) chosen[slot] = chosen[slot - 1];
    }
    if (slot < top_k) chosen[slot] = expert;
  }
}

void softmax(float* values, Index count) {
  const float total = exponentiate(values, count, peak_of(values, count), values);
  for (Index i = 0; i < count; i += kLanes) store(values + i, load(values + i) / total);
}

}  // namespace

void run(Workers& workers, const Route& op) {
  const Index top_k = op.chosen.cols;
  workers.for_ranges(op.logits.rows, 100 + 10 * op.experts, [&](Index first, Index end, Scratch& scratch) {
    float* shares = take_row(scratch, op.experts);
    clear(shares, padded(op.experts));
    for (Index token = first; token < end; ++token) {
      const float* logits = op.logits.row<float>(token);
      auto* chosen = op.chosen.row<std::int32_t>(token);
      if (op.forced && *op.forced.row<std::int32_t>(token) >= 0) {
        __builtin_memcpy(chosen, op.forced.row<std::int32_t>(token), top_k * sizeof *chosen);
      } else {
        choose(logits, op.experts, top_k, chosen);
      }
      const Index count = op.renormalize ? top_k : op.experts;
      for (Index i = 0; i < count; ++i) shares[i] = logits[op.renormalize ? chosen[i] : i];
      softmax(shares, count);
      for (Index slot = 0; slot < top_k; ++slot) {
        op.weights.row<float>(token)[slot] = shares[op.renormalize ? slot : chosen[slot]];
      }
      if (op.shared_weight) *op.shared_weight.row<float>(token) = sigmoid(splat(logits[op.experts]))[0];
    }
  });
  sort_routes(op, workers.fresh_scratch());
}

void run(Workers& workers, const RouteBackward& op) {
  const Route& forward = op.forward;
  const Index top_k = forward.chosen.cols;
  workers.for_ranges(
      forward.logits.rows, 60 + 4 * forward.experts, [&](Index first, Index end, Scratch& scratch) {
        float* d_logits = take_row(scratch, op.d_logits.cols);
        for (Index token = first; token < end; ++token) {
          const std::int32_t* chosen = forward.chosen.row<std::int32_t>(token);
          const float* weights = forward.weights.row<float>(token);
          const float* d_weights = op.d_weights.row<float>(token);
          float mean = 0;
          for (Index slot = 0; slot < top_k; ++slot) mean += weights[slot] * d_weights[slot];
          clear(d_logits, padded(op.d_logits.cols));
          if (!forward.renormalize) {
            read_row(columns(forward.logits, 0, forward.experts), token, d_logits);
            softmax(d_logits, forward.experts);
            scale_row(d_logits, d_logits, -mean, forward.experts);
          }
          for (Index slot = 0; slot < top_k; ++slot)
            d_logits[chosen[slot]] = weights[slot] * (d_weights[slot] - mean);
          if (forward.shared_weight) {
            const float open = *forward.shared_weight.row<float>(token);
            d_logits[forward.experts] = *op.d_shared_weight.row<float>(token) * open * (1.0F - open);
          }
          write_row(op.d_logits, token, d_logits);
        }
      });
}

}  // namespace halfbyte::cpu::HB_FAMILY
