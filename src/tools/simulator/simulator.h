#pragma once

#include <vector>

#include "tools/simulator/run.h"

namespace halfbyte::simulator {

/// docs/simulator.md defines the figures.
struct Outcome {
  Metrics totals;
  std::vector<Metrics> history;  ///< A row for each step.
  std::vector<Bar> timeline;
};

Outcome simulate(const Scenario& scenario);

/// The settings that `explore` may change. The machine and the batch stay as they are.
struct Freedom {
  bool recipe = true;
  bool max_staleness = true;
  bool sync_every = true;
};

struct Candidate {
  Settings settings;
  double tokens_per_second = 0;
  double speedup = 0;
  double drift = 0;
  bool is_stable = false;
  bool is_on_frontier = false;  ///< Stable, and no other is both faster and further from the threshold.
  bool is_best = false;         ///< The steadiest of the stable ones within 1% of their top speed.
};

/// Simulates a grid of settings. Those that do not fit in memory are left out, unless all are.
std::vector<Candidate> explore(const Scenario& scenario, Freedom freedom);

}  // namespace halfbyte::simulator
