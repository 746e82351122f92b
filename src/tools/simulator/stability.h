#pragma once

// An illustration of how staleness and quantization error upset training, not a prediction of any model's
// learning. Mismatch and drift are in units of what the optimizer can correct, which is also the threshold.

#include <vector>

#include "tools/simulator/run.h"

namespace halfbyte::simulator {

struct Health {
  double mismatch = 0;
  double drift = 0;
  double reward = 0;
  bool has_spike = false;
};

struct Stability {
  Stability(const Model& model, const Run& run, std::int64_t seed);

  bool is_stable() const { return peak_drift < 1; }

  double quantization = 0;  ///< The recipe's part of every step's mismatch.
  double peak_drift = 0;
  std::vector<Health> steps;
};

}  // namespace halfbyte::simulator
