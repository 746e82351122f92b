#include "rl/ledger.h"

#include <algorithm>

#include "core/check.h"
#include "rl/advantages.h"
#include "trainer/optimizer.h"

namespace halfbyte {
namespace {

constexpr int kProbeTokens = 16;
constexpr Index kMostSteps = Index{1} << 30;
constexpr Index kMostTickets = Index{1} << 53;

Coordinator::Rules rules_of(const RlSettings& rl) {
  return {rl.steps, rl.prompts, rl.max_staleness, rl.at_bound};
}

Curriculum checked(Curriculum curriculum) {
  require(curriculum.prompts > 0, "there are no prompts to train on");
  require(curriculum.longest_prompt > 0, "the longest prompt must have at least one token");
  return curriculum;
}

}  // namespace

Index longest_rollout(const Settings& settings, const ModelConfig& config, int longest_prompt) {
  return std::min<Index>(Index{longest_prompt} + settings.sampling.max_tokens, config.max_positions);
}

Ledger::Ledger(const Settings& settings, const ModelConfig& config, const Curriculum& curriculum,
               RolloutSource& source)
    : settings_(settings),
      curriculum_(checked(curriculum)),
      longest_(longest_rollout(settings, config, curriculum.longest_prompt)),
      source_(source),
      order_(curriculum.prompts, settings.rl.seed, settings.rl.shuffle),
      coordinator_(rules_of(settings.rl), {}),
      episodes_(source, config, settings.sampling, settings.rl.group) {}

void Ledger::sort_finished_groups(Events& events) {
  const Algorithm& algorithm = settings_.algorithm;
  for (Group& group : episodes_.take_finished()) {
    const Ticket ticket = group.ticket;
    if (algorithm.refill && is_dead(group)) {
      coordinator_.discard(ticket);
      events.discarded.push_back(ticket);
      ++refilled_groups_;
    } else {
      coordinator_.mark_ready(ticket);
      ready_.emplace(ticket, std::move(group));
    }
  }
  require(refilled_groups_ <= Index{algorithm.max_refills} * settings_.rl.prompts, "step ",
          coordinator_.step() + 1, " has replaced ", refilled_groups_,
          " groups whose rewards were all equal, and has ", ready_.size(), " of the ", settings_.rl.prompts,
          " that it needs. The prompts are too hard or too easy, or the reward is constant: read some "
          "completions, raise rl.group or algorithm.max_refills, or turn algorithm.refill off");
}

void Ledger::admit(Events& events) {
  while (episodes_.load() < source_.capacity()) {
    const std::optional<Ticket> ticket = coordinator_.admit(sampler_version_);
    if (!ticket) return;
    events.wanted.push_back(order_.at(*ticket));
    episodes_.open(*ticket, order_.group_key(events.wanted.back()));
  }
}

std::optional<TrainingBatch> Ledger::take_batch(Events& events) {
  ensure(!is_updating(), "a batch was taken while another was open");
  const std::optional<Coordinator::Choice> choice = coordinator_.take_batch();
  if (!choice) return std::nullopt;
  const RlSettings& rl = settings_.rl;
  const Version version = steps_taken_;
  TrainingBatch batch{.version = version,
                      .learning_rate = scheduled_rate(settings_.optimizer, version, rl.steps),
                      .reaches_samplers = coordinator_.is_done() || (version + 1) % rl.sync_every == 0,
                      .report = StepReport(version),
                      .tickets = choice->batch,
                      .dropped_groups = std::ssize(choice->expired)};
  std::vector<Group> groups;
  for (const Ticket ticket : choice->batch) {
    batch.report.add_group(groups.emplace_back(std::move(ready_.extract(ticket).mapped())));
  }
  for (const Ticket ticket : choice->expired) {
    ready_.erase(ticket);
    episodes_.abandon(ticket);
    events.discarded.push_back(ticket);
  }
  if (rl.max_staleness > 0 && rl.probe_every > 0 && version >= next_probe_ && version == sampler_version_) {
    batch.probe = probe_of(groups.front());
    next_probe_ = version + rl.probe_every;
  }
  batch.updates = cut_into_updates(std::move(groups), settings_);
  return batch;
}

/// Draws the end of a rollout again, among the running ones.
std::optional<Request> Ledger::probe_of(const Group& group) const {
  const auto episode = std::ranges::find_if(group.episodes, &Episode::counts);
  if (episode == group.episodes.end()) return std::nullopt;
  const Tokens& tokens = episode->rollout.tokens;
  const Index redrawn = std::min<Index>(kProbeTokens, std::ssize(episode->rollout.records));
  Request request{.prompt = {tokens.begin(), tokens.end() - redrawn},
                  .keys = {order_.probe_key(coordinator_.step())},
                  .sampling = settings_.sampling,
                  .urgent = true};
  request.sampling.max_tokens = static_cast<int>(redrawn);
  return request;
}

void Ledger::close(const TrainingBatch& batch, const Effort& sampling, Metrics figures, Events& events) {
  steps_taken_ = batch.version + 1;
  if (batch.reaches_samplers) sampler_version_ = steps_taken_;
  figures.merge(batch.report.metrics(settings_.algorithm));
  const double seconds = clock_.lap();
  figures.insert({{"lr", batch.learning_rate},
                  {"grad_spike", spikes_.observe(figures["grad_norm"]) ? 1 : 0},
                  {"groups_refilled", std::exchange(refilled_groups_, 0)},
                  {"groups_dropped", batch.dropped_groups},
                  {"preemptions", sampling.preemptions},
                  {"tokens_sampled", sampling.tokens},
                  {"tokens_per_second", figures["tokens"] / seconds},
                  {"seconds", seconds},
                  {"seconds_sampling", sampling.seconds}});
  events.update = std::move(figures);
  events.trained = batch.tickets;
}

Ledger::Progress Ledger::progress() const {
  ensure(!is_updating(), "a run was saved in the middle of a step");
  return {coordinator_.position(), spikes_};
}

Json Ledger::to_json(const Progress& progress) const {
  return {{"step", progress.position.step},
          {"next_ticket", progress.position.next_ticket},
          {"unfinished", progress.position.unfinished},
          {"prompts", curriculum_.prompts},
          {"seed", settings_.rl.seed},
          {"shuffle", settings_.rl.shuffle},
          {"optimizer_updates", progress.optimizer_updates},
          {"recent_norms", progress.spikes.recent}};
}

Ledger::Progress Ledger::from_json(const Json& json, const std::filesystem::path& folder) const {
  require(coordinator_.position().next_ticket == 0, "a loop can resume only before its first step");
  const auto must_match = [&](const char* key, const Json& now, const char* name) {
    require(json.at(key) == now, folder.string(), " was saved when ", name, " was ", show(json.at(key)),
            ", and now it is ", show(now),
            ", so prompts would be skipped or repeated; restore it, or start a new "
            "run from that checkpoint with --model");
  };
  const auto count = [&](const Json& value, Index limit) {
    require(value.is_number_unsigned() && value.get<double>() < static_cast<double>(limit), folder.string(),
            ": the manifest is damaged: its progress has ", show(value));
    return value.get<Index>();
  };
  try {
    must_match("prompts", curriculum_.prompts, "the number of prompts");
    must_match("seed", settings_.rl.seed, "rl.seed");
    must_match("shuffle", settings_.rl.shuffle, "rl.shuffle");
    Coordinator::Position position{static_cast<int>(count(json.at("step"), kMostSteps + 1)),
                                   count(json.at("next_ticket"), kMostTickets),
                                   {}};
    for (const Json& ticket : json.at("unfinished")) {
      position.unfinished.push_back(count(ticket, position.next_ticket));
    }
    const SpikeRule spikes{json.at("recent_norms")};
    return {position, spikes, count(json.at("optimizer_updates"), kMostTickets)};
  } catch (const Json::exception& error) {
    refuse(folder.string(), ": the manifest is incomplete: ", error.what());
  }
}

void Ledger::resume(const Progress& progress) {
  coordinator_ = Coordinator(rules_of(settings_.rl), progress.position);
  spikes_ = progress.spikes;
  sampler_version_ = steps_taken_ = progress.position.step;
  restart_clock();
}

}  // namespace halfbyte
