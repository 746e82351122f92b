#include "calibration/samples.h"

#include <algorithm>
#include <limits>
#include <set>

namespace halfbyte {
namespace {

/// Many short answers show more of the data than a few long ones.
constexpr int kLongestAnswer = 256;
constexpr Index kFewestInRound = 2;
constexpr Index kMostInRound = 256;
constexpr std::size_t kHeldOutOneIn = 4;
/// What measuring may spend on prompts, for each answer token that it wants.
constexpr double kPromptTokensPerWanted = 8;

/// Plain rounding under BF16 activations: as near to the model as what is sure to fit.
Settings for_sampling(Settings settings) {
  settings.recipe.preset = "nvfp4-a16";
  settings.recipe.calibration_tokens = 0;
  settings.recipe.activation_scope = ActivationScope::kNone;
  settings.recipe.kv_format = KvFormat::kBf16;
  settings.engine.kv_tokens = 0;
  settings.lora = {};
  return settings;
}

}  // namespace

Samples::Samples(const Origin& origin, Settings settings, CalibrationPrompts given, const Wanted& wanted)
    : sampling_{.max_tokens = std::min(settings.sampling.max_tokens, kLongestAnswer)},
      engine_(origin, for_sampling(std::move(settings)), Purpose::kInference),
      fitting_{wanted.fitting, true, std::numeric_limits<int>::max()},
      held_out_{wanted.held_out, false, wanted.most_rounds} {
  if (given.vocabulary > 0) engine_.sampler().set_vocabulary(given.vocabulary, given.end_tokens);
  if (given.prompts.empty()) given.prompts = {{given.first_token}};
  std::set<Tokens> seen;
  for (Tokens& prompt : given.prompts) {
    if (seen.insert(prompt).second)
      (seen.size() % kHeldOutOneIn == 1 || wanted.fitting == 0 ? held_out_ : fitting_)
          .prompts.push_back(std::move(prompt));
  }
  if (fitting_.prompts.empty()) fitting_.prompts = held_out_.prompts;
}

double Samples::progress() const {
  const auto done = [](const Set& set) {
    return std::min(share_of(set, set.size), 1.0) * static_cast<double>(set.wanted);
  };
  return std::min(1.0, (done(fitting_) + done(held_out_) + static_cast<double>(drawn_in_round_)) /
                           static_cast<double>(fitting_.wanted + held_out_.wanted));
}

double Samples::share_of(const Set& set, const Size& size) {
  if (set.wanted == 0) return 1;
  const auto share = [&](Index tokens) {
    return static_cast<double>(tokens) / static_cast<double>(set.wanted);
  };
  if (set.counts_prompts) return share(size.prompt_tokens + size.answer_tokens);
  // However long the prompts, it takes no fewer rollouts than the longest answers would need.
  const double spent =
      std::min(share(size.prompt_tokens) / kPromptTokensPerWanted, share(size.rollouts * kLongestAnswer));
  return std::max(share(size.answer_tokens), spent);
}

/// Takes the next prompts in turn: as many as the answers so far say that it needs.
void Samples::start_round(Set& set) {
  const Index typical_answer =
      set.rollouts.empty() ? sampling_.max_tokens : ceil_div(set.size.answer_tokens, set.size.rollouts);
  std::vector<Tokens> prompts;
  Size expected = set.size;
  while (std::ssize(prompts) < (share_of(set, expected) < 1 ? kMostInRound : kFewestInRound)) {
    prompts.push_back(set.prompts[expected.rollouts++ % set.prompts.size()]);
    expected.prompt_tokens += std::ssize(prompts.back());
    expected.answer_tokens += typical_answer;
  }
  set.running = engine_.submit(prompts, sampling_, rounds_++);
  --set.rounds_left;
}

/// A round starts only when all before it have ended, so that the samples depend on no schedule.
void Samples::step() {
  Sampler& sampler = engine_.sampler();
  if (sampler.active() > 0) {
    drawn_in_round_ += sampler.step();
    return;
  }
  drawn_in_round_ = 0;
  for (Set* set : {&fitting_, &held_out_}) {
    for (const SampleId id : std::exchange(set->running, {})) {
      const Rollout& rollout = set->rollouts.emplace_back(sampler.complete(id));
      ++set->size.rollouts;
      set->size.prompt_tokens += std::ssize(rollout.tokens) - std::ssize(rollout.records);
      set->size.answer_tokens += std::ssize(rollout.records);
    }
    if (is_short(*set)) start_round(*set);
  }
}

}  // namespace halfbyte
