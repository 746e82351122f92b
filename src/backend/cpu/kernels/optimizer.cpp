#include "backend/cpu/kernels/ops.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kOptimizerChunk = 8192;

/// In FP64, where no square of a float overflows or vanishes.
double chunk_squares(const float* x, Index count) {
  double partial[kPanel] = {};
  Index first = 0;
  for (; first + kPanel <= count; first += kPanel) {
    for_lanes([&](Index lane) { partial[lane] += double{x[first + lane]} * x[first + lane]; });
  }
  double total = 0;
  for (; first < count; ++first) total += double{x[first]} * x[first];
  for (const double sum : partial) total += sum;
  return total;
}

}  // namespace

void run(Workers& workers, const SumSquares& op) {
  if (op.x.dtype != DType::kF32) return sum_narrow_squares(workers, op);
  const Index size = op.x.size();
  const Index chunks = ceil_div(size, kOptimizerChunk);
  auto* sums = workers.fresh_scratch().take<double>(chunks);
  workers.for_ranges(chunks, kOptimizerChunk / 2, [&](Index first, Index end, Scratch&) {
    for (Index chunk = first; chunk < end; ++chunk) {
      const Index start = chunk * kOptimizerChunk;
      sums[chunk] = chunk_squares(op.x.row<float>() + start, lesser(kOptimizerChunk, size - start));
    }
  });
  for (Index chunk = 0; chunk < chunks; ++chunk) *op.total.row<double>() += sums[chunk];
}

void run(Workers& workers, const Update& op) {
  workers.for_ranges(op.master.size(), 2, [&](Index first, Index end, Scratch&) {
    const UpdateRule rule = op.rule;
    auto* master = op.master.row<float>();
    auto* gradient = op.gradient.row<float>();
    if (!op.first_moment) {
      for (Index i = first; i < end; ++i) {
        master[i] = rule.sgd(master[i], gradient[i]);
        gradient[i] = 0;
      }
      return;
    }
    auto* first_moment = op.first_moment.row<float>();
    auto* second_moment = op.second_moment.row<float>();
#pragma GCC ivdep
    for (Index i = first; i < end; ++i) {
      master[i] = rule.adamw(master[i], gradient[i], first_moment[i], second_moment[i]);
      gradient[i] = 0;
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
