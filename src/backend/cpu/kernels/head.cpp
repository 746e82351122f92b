#include "backend/cpu/kernels/ops.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

/// Sums over a vocabulary are FP32 within runs of this many tokens, and FP64 between them.
constexpr Index kRun = 512;

float inverse_temperature(const HeadQuery& query) {
  return query.temperature == 0 ? 1.0F : 1.0F / query.temperature;
}

float run_total(const float* weights, Index first, Index end) {
  return sum_over(lesser(kRun, end - first),
                  [=](Floats sum, Index i) { return sum + load(weights + first + i); });
}

/// The token at which the running sum of `weights`, which are padded with zeros, passes `uniform` of the
/// total.
std::int32_t invert(const float* weights, Index count, double uniform) {
  double total = 0;
  for (Index first = 0; first < count; first += kRun) total += run_total(weights, first, count);
  double left = uniform * total;
  Index token = 0;
  for (; token + kRun < count; token += kRun) {
    const float run = run_total(weights, token, count);
    if (left < run) break;
    left -= run;
  }
  for (; token < count - 1 && left >= weights[token]; ++token) left -= weights[token];
  while (token > 0 && weights[token] == 0) --token;  // Rounding may carry the search past the last choice.
  return static_cast<std::int32_t>(token);
}

class HeadTask {
 public:
  HeadTask(const Head& op, Index row, Scratch& scratch)
      : query_(op.queries[row]),
        count_(op.logits.cols),
        drawable_(op.drawable > 0 ? lesser(op.drawable, count_) : count_),
        scratch_(scratch),
        scores_(take_row(scratch, count_)),
        weights_(take_row(scratch, count_)) {
    read_row(op.logits, row, scores_);
    scale_row(scores_, scores_, inverse_temperature(query_), count_);
  }

  HeadResult run() const {
    const float peak = peak_of(scores_, count_);
    double total = 0;
    double moment = 0;
    for (Index first = 0; first < count_; first += kRun) {
      const Index count = lesser(kRun, count_ - first);
      total += exponentiate(scores_ + first, count, peak, weights_ + first);
      moment += sum_over(count, [&](Floats sum, Index i) {
        const Floats weight = load(weights_ + first + i);
        return fma(weight, weight == 0.0F ? Floats{} : load(scores_ + first + i) - peak, sum);
      });
    }
    const double log_total = __builtin_log(total);
    HeadResult result{.token = query_.target,
                      .entropy = static_cast<float>(log_total - moment / total),
                      .peak = peak,
                      .log_total = static_cast<float>(log_total)};
    if (result.token < 0)
      result.token = total != total ? 0 : query_.temperature == 0 ? first_largest() : draw(peak);
    result.log_prob = (scores_[result.token] - peak) - result.log_total;
    return result;
  }

 private:
  std::int32_t first_largest() const {
    const float largest = peak_of(scores_, drawable_);
    std::int32_t token = 0;
    while (token < drawable_ - 1 && scores_[token] != largest) ++token;
    return token;
  }

  std::int32_t draw(float peak) const {
    if (drawable_ < count_) {
      // Under a padding row's peak, every drawable weight might be zero.
      const float own_peak = peak_of(scores_, drawable_);
      if (own_peak != peak) exponentiate(scores_, drawable_, own_peak, weights_);
      clear(weights_ + drawable_, padded(drawable_) - drawable_);
    }
    if (query_.top_k > 0 || query_.top_p < 1) {
      const float least = least_kept_score(scores_, weights_, drawable_, query_, scratch_);
      for (Index i = 0; i < drawable_; i += kLanes) {
        store(weights_ + i, load(scores_ + i) >= least ? load(weights_ + i) : Floats{});
      }
    }
    return invert(weights_, drawable_, query_.uniform);
  }

  const HeadQuery& query_;
  Index count_;
  Index drawable_;
  Scratch& scratch_;
  float* scores_;  ///< Logits over the temperature.
  float* weights_;
};

}  // namespace

void run(Workers& workers, const Head& op) {
  workers.for_each(op.logits.rows, op.logits.rows * (200 + 3 * op.logits.cols),
                   [&](Index row, Scratch& scratch) { op.results[row] = HeadTask(op, row, scratch).run(); });
}

void run(Workers& workers, const HeadBackward& op) {
  const Index count = op.logits.cols;
  workers.for_ranges(op.logits.rows, 2 * count, [&](Index first, Index end, Scratch& scratch) {
    float* d = take_row(scratch, count);
    for (Index row = first; row < end; ++row) {
      const HeadResult result = op.results[row];
      const float inverse = inverse_temperature(op.queries[row]);
      const float slope = *op.d_log_prob.row<float>(row) * inverse;
      read_row(op.logits, row, d);
      for (Index i = 0; i < count; i += kLanes) {
        store(d + i, exp((load(d + i) * inverse - result.peak) - result.log_total) * -slope);
      }
      d[result.token] += slope;
      write_row(op.d_logits, row, d);
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
