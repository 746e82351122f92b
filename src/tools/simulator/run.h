#pragma once

// The discrete-event model of a run's timing. The engine's own `Coordinator` admits groups and forms batches.

#include <vector>

#include "tools/simulator/placement.h"

namespace halfbyte::simulator {

/// Times are in seconds from the run's start.
struct Step {
  double start = 0;    ///< Of training.
  double trained = 0;  ///< When the new weights are published...
  double end = 0;      ///< ...and when the samplers have them, if this step syncs.
  bool syncs = false;
  double tokens = 0;
  double staleness_mean = 0;  ///< Over its tokens.
  int staleness_max = 0;
};

/// A rollout on the timeline. Its weight version rises at the end of each step that syncs.
struct Bar {
  int sampler = 0;
  double start = 0;
  double end = 0;
};

/// The timeline covers the first steps of the first samplers, and only some groups of a large batch.
inline constexpr int kTimelineSteps = 12;
inline constexpr int kTimelineSamplers = 4;

struct Run {
  double seconds() const { return steps.back().end; }
  double tokens_per_second() const;

  std::vector<Step> steps;
  std::vector<Bar> timeline;
  double sampling_seconds = 0;  ///< Summed over the samplers.
  Index preemptions = 0;
  Index dropped_groups = 0;
};

Run run(const Scenario& scenario, const Model& model, const Placement& placement);

}  // namespace halfbyte::simulator
