#pragma once

// What an evaluation reports of a mean. Prompts, not rollouts or tokens, are the independent draws.

#include <span>

namespace halfbyte {

struct Estimate {
  double mean = 0;
  double low = 0;  ///< Of the 95% confidence interval; NaN where the values cannot give one.
  double high = 0;
};

/// Values from 0 to 1 get Wilson's interval under their own variance, which stays honest near either end.
/// Others get the normal one.
Estimate estimate_mean(std::span<const double> values);

/// The unbiased estimate of Chen et al. (2021) that one of `tries` samples passes.
double pass_at(int tries, int samples, int passed);

struct Ratio {
  double value = 0;
  double standard_error = 0;  ///< By the delta method; NaN for one draw.
};

/// The sum of `totals` over the sum of `counts`, such as a token's loss from each row's loss and length.
Ratio estimate_ratio(std::span<const double> totals, std::span<const double> counts);

}  // namespace halfbyte
