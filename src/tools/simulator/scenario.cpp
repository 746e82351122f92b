#include "tools/simulator/scenario.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/random.h"
#include "engine/origin.h"
#include "settings/checks.h"
#include "tools/simulator/cards.h"

namespace halfbyte::simulator {
namespace {

constexpr double kMostSteps = 1e5;
constexpr double kMostRollouts = 2e7;
constexpr double kMostInFlight = 4e6;
/// Each step visits every sampler, and every group in flight.
constexpr double kMostVisits = 1e8;

}  // namespace

Model Scenario::model() const {
  Settings chosen = settings;
  // With no weights to measure, `auto` stands for its last candidate.
  if (chosen.recipe.preset == "auto") chosen.recipe.activation_scope = ActivationScope::kNone;
  return Origin::random(config, 0).model(chosen);
}

void Scenario::check() const {
  settings.check();
  Card::named(setup.card);
  check_range("--samplers", setup.samplers, {0, 1e5});
  check_range("--trainers", setup.trainers, {1, 1e4});
  check_range("--host-memory", setup.host_gib, {0, 1e5});
  check_range("--prompt-tokens", setup.prompt_tokens, {1, config.max_positions - 1.0});
  check_range("--median-length", setup.median_length, {1, 1e7});
  check_range("--sigma", setup.sigma, {0, 10});
  if (setup.link_gbps != 0) check_range("--link", setup.link_gbps, {0.001, 1e6});
  require(!takes_turns() || setup.trainers == 1,
          "--samplers 0 stands for one GPU that samples and trains in ", "turns, but --trainers is ",
          setup.trainers, "; use one trainer, or add samplers");
  require(settings.recipe.format != Format::kFp32,
          "the fp32 recipe runs on the CPU only, and the simulator models GPUs; use bf16");
  require(settings.recipe.backward != BackwardMode::kQuantized &&
              settings.recipe.trainer_format == TrainerFormat::kSame,
          "the simulator has no model of a quantized backward or of a trainer in another format; leave "
          "recipe.trainer_format as same, and recipe.backward as dequantized or high-precision");

  const RlSettings& rl = settings.rl;
  const auto limit = [](double count, double most, const char* what, const char* mend) {
    require(count <= most, "that is ", count, " ", what, ", and the simulator takes at most ", most,
            "; lower ", mend);
  };
  const double groups = static_cast<double>(rl.prompts) * std::min(rl.max_staleness + 1, rl.steps);
  limit(rl.steps, kMostSteps, "steps", "--steps");
  limit(rollouts(), kMostRollouts, "rollouts", "--steps, --prompts or --group");
  limit(groups * rl.group, kMostInFlight, "rollouts in flight", "--max-staleness, --prompts or --group");
  limit((groups + setup.samplers) * rl.steps, kMostVisits, "visits to samplers and groups in flight",
        "--steps, --samplers or --max-staleness");
}

double Scenario::rollouts() const {
  return static_cast<double>(settings.rl.steps) * settings.rl.prompts * settings.rl.group;
}

int Scenario::response_length(Ticket ticket, int sample) const {
  const double normal = RandomKey(settings.rl.seed).child(ticket).child(sample).normal();
  const int cap = std::min(settings.sampling.max_tokens, config.max_positions - setup.prompt_tokens);
  return static_cast<int>(
      std::clamp<double>(std::round(setup.median_length * std::exp(setup.sigma * normal)), 1, cap));
}

}  // namespace halfbyte::simulator
