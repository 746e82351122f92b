#pragma once

#include <string>

#include "halfbyte/loop.h"
#include "halfbyte/settings.h"
#include "model/model.h"

namespace halfbyte::simulator {

/// What a simulation needs beyond a run's own settings: the machine, and how long the responses are.
struct Setup {
  std::string card = "h200";
  int samplers = 8;  ///< GPUs that only sample. With 0, one GPU samples and trains in turns.
  int trainers = 8;
  double link_gbps = 0;   ///< GB/s between GPUs, one way; 0 for the card's NVLink.
  double host_gib = 128;  ///< Beside each trainer.
  int prompt_tokens = 160;
  double median_length = 2048;  ///< Lengths are log-normal, and capped by `sampling.max_tokens`.
  double sigma = 0.8;
};

struct Scenario {
  /// Refuses what makes no sense, or would take minutes to simulate.
  void check() const;

  /// With the settings' adapters. It needs no weights.
  Model model() const;
  bool takes_turns() const { return setup.samplers == 0; }
  double rollouts() const;
  /// The length that `halfbyte bench loop` gives this rollout under the same seed.
  int response_length(Ticket ticket, int sample) const;

  ModelConfig config;
  Settings settings;
  Setup setup;
};

}  // namespace halfbyte::simulator
