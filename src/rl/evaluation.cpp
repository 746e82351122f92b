#include "rl/evaluation.h"

#include "settings/checks.h"

namespace halfbyte {
namespace {

/// Rollouts in flight for each of the sampler's places, so that it stays full while some wait for answers.
constexpr Index kOverbooking = 4;

}  // namespace

Evaluation::Evaluation(RolloutSource& source, const ModelConfig& config, const Curriculum& curriculum,
                       const SamplingSettings& sampling, int samples, std::int64_t seed)
    : source_(source),
      episodes_(source, config, sampling, samples),
      key_(seed),
      prompts_(curriculum.prompts),
      samples_(samples) {
  check(sampling);
  check_range("eval.samples", samples, {1, 1 << 12});
  source.reserve(prompts_ * samples, Index{curriculum.longest_prompt} + sampling.max_tokens);
}

Events Evaluation::step() {
  Events events;
  finished_ += std::ssize(episodes_.take_finished());
  const Index most_in_flight = ceil_div(kOverbooking * source_.capacity(), samples_);
  for (; opened_ < std::min(prompts_, finished_ + most_in_flight); ++opened_) {
    events.wanted.push_back({.ticket = opened_, .prompt = opened_});
    episodes_.open(opened_, key_.child(opened_));
  }
  if (events.wanted.empty()) episodes_.sample(events);
  if (!events.turns.empty()) source_.start_step();
  events.done = finished_ == prompts_;
  return events;
}

}  // namespace halfbyte
