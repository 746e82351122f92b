#pragma once

#include <span>
#include <vector>

#include "engine/engine.h"

namespace halfbyte {

/// What the model is asked, and how it may answer.
struct CalibrationPrompts {
  std::vector<Tokens> prompts{};  ///< With none, it writes from `first_token` on, unprompted.
  Token first_token = 0;
  int vocabulary = 0;  ///< With `end_tokens`, as in `Sampler::set_vocabulary`; 0 for the model's own.
  Tokens end_tokens{};
};

/// The model's own answers at temperature 1, to fit its rounding to and to measure on. Given two different
/// prompts or more, no prompt is in both. They depend on no seed of the run's.
class Samples {
 public:
  struct Wanted {
    Index fitting = 0;    ///< Tokens, the prompts' included.
    Index held_out = 0;   ///< Tokens of answers; fewer where prompts are far longer than those.
    int most_rounds = 0;  ///< Of sampling held-out answers, which may be very short.
  };

  Samples(const Origin& origin, Settings settings, CalibrationPrompts given, const Wanted& wanted);

  bool is_done() const { return !is_short(fitting_) && !is_short(held_out_); }
  double progress() const;
  /// One step of the sampler.
  void step();

  std::vector<Rollout>& fitting() { return fitting_.rollouts; }
  std::vector<Rollout>& held_out() { return held_out_.rollouts; }

 private:
  struct Size {
    Index rollouts = 0;
    Index prompt_tokens = 0;
    Index answer_tokens = 0;
  };

  struct Set {
    Index wanted = 0;
    bool counts_prompts = false;
    int rounds_left = 0;
    std::vector<Tokens> prompts{};
    std::vector<Rollout> rollouts{};
    std::vector<SampleId> running{};
    Size size{};
  };

  /// How much of what `set` wants it would have at that size: 1 or more for all.
  static double share_of(const Set& set, const Size& size);
  static bool is_short(const Set& set) {
    return !set.running.empty() || (share_of(set, set.size) < 1 && set.rounds_left > 0);
  }
  void start_round(Set& set);

  SamplingSettings sampling_;
  Engine engine_;
  Set fitting_;
  Set held_out_;
  std::int64_t rounds_ = 0;
  Index drawn_in_round_ = 0;
};

}  // namespace halfbyte
