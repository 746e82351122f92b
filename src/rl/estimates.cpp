#include "rl/estimates.h"

#include <numeric>

#include "core/check.h"
#include "rl/statistics.h"

namespace halfbyte {

Estimate estimate_mean(std::span<const double> values) {
  constexpr double kZ = 1.959963984540054;  // 95% of a normal distribution lies within this many deviations.
  Tally tally;
  Tally squares;
  for (const double value : values) tally.add(value);
  const double mean = tally.mean();
  for (const double value : values) squares.add((value - mean) * (value - mean));
  if (tally.least() >= 0 && tally.most() <= 1) {
    const double share = kZ * kZ / tally.count();
    const double centre = mean + share / 2;
    const double half = std::sqrt(share * squares.mean() + share * share / 4);
    return {mean, std::max(0.0, (centre - half) / (1 + share)), std::min(1.0, (centre + half) / (1 + share))};
  }
  const double half = tally.count() > 1 ? kZ * std::sqrt(squares.mean() / (tally.count() - 1)) : kNoValue;
  return {mean, mean - half, mean + half};
}

double pass_at(int tries, int samples, int passed) {
  ensure(tries <= samples, "pass@", tries, " of ", samples, " samples");
  // Summed by the try that passes first, so that pass@1 is exactly the share that passed.
  double passes = 0;
  for (int failed = 0; failed < tries; ++failed) {
    if (failed + passed == samples) return 1;
    passes += (1 - passes) * passed / (samples - failed);
  }
  return passes;
}

Ratio estimate_ratio(std::span<const double> totals, std::span<const double> counts) {
  ensure(totals.size() == counts.size(), "each total needs a count");
  const double count = std::accumulate(counts.begin(), counts.end(), 0.0);
  const double ratio = std::accumulate(totals.begin(), totals.end(), 0.0) / count;
  Tally squares;
  for (std::size_t draw = 0; draw < totals.size(); ++draw) {
    squares.add(std::pow(totals[draw] - ratio * counts[draw], 2));
  }
  const double draws = squares.count();
  return {ratio, draws > 1 ? std::sqrt(squares.sum() * draws / (draws - 1)) / count : kNoValue};
}

}  // namespace halfbyte
