#include "rl/loop.h"

#include <algorithm>

#include "checkpoint/carried_tensors.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/run_state.h"
#include "core/check.h"
#include "rl/advantages.h"
#include "sampler/stops.h"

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

RlLoop::RlLoop(Engine& engine, const Curriculum& curriculum, const Supervision* supervision)
    : RlLoop(local_workers(engine, checked(curriculum).longest_prompt, supervision), nullptr, curriculum) {}

RlLoop::RlLoop(std::unique_ptr<Workers> owned, Workers* borrowed, const Curriculum& curriculum)
    : owned_(std::move(owned)),
      workers_(owned_ ? *owned_ : *borrowed),
      settings_(workers_.settings()),
      source_(workers_.sampler()),
      curriculum_(checked(curriculum)),
      order_(curriculum.prompts, settings_.rl.seed, settings_.rl.shuffle),
      coordinator_(rules_of(settings_.rl), {}),
      episodes_(source_, workers_.model().config, settings_.sampling, settings_.rl.group) {
  check_stops(workers_.model().config, settings_.sampling);
  const RlSettings& rl = settings_.rl;
  source_.reserve(Index{rl.prompts} * rl.group * (rl.max_staleness + 1),
                  longest_rollout(settings_, workers_.model().config, curriculum.longest_prompt));
}

Events RlLoop::step() {
  Events events;
  buffer_finished_groups(events);
  if (!batch_) take_batch(events);
  if (batch_) advance(*batch_, events);
  // After an update the caller may save or evaluate, so nothing else begins in the same call.
  if (!events.update && !is_done()) {
    admit(events);
    const Stopwatch watch;
    if (events.wanted.empty()) sampling_.tokens += episodes_.sample(events);
    // Under asynchrony the caller's answers may bring an update, which is to come before the next token.
    if (!events.turns.empty() && settings_.rl.max_staleness == 0) source_.start_step();
    if (source_.works_here()) sampling_.seconds += watch.seconds();
  }
  events.done = is_done();
  return events;
}

void RlLoop::buffer_finished_groups(Events& events) {
  const Algorithm& algorithm = settings_.algorithm;
  for (Group& group : episodes_.take_finished()) {
    const Ticket ticket = group.ticket;
    if (algorithm.refill && is_dead(group)) {
      coordinator_.discard(ticket);
      events.discarded.push_back(ticket);
      ++refilled_groups_;
    } else {
      coordinator_.mark_ready(ticket);
      rollout_buffer_.emplace(ticket, std::move(group));
    }
  }
  require(refilled_groups_ <= Index{algorithm.max_refills} * settings_.rl.prompts, "step ",
          coordinator_.step() + 1, " has replaced ", refilled_groups_,
          " groups whose rewards were all equal, and has ", rollout_buffer_.size(), " of the ",
          settings_.rl.prompts,
          " that it needs. The prompts are too hard or too easy, or the reward is constant: read some "
          "completions, raise rl.group or algorithm.max_refills, or turn algorithm.refill off");
}

/// Starts groups only as the samplers have room for them, which keeps them as fresh as they can be.
void RlLoop::admit(Events& events) {
  while (episodes_.load() < source_.capacity()) {
    const std::optional<Ticket> ticket = coordinator_.admit(sampler_version_);
    if (!ticket) return;
    events.wanted.push_back(order_.at(*ticket));
    episodes_.open(*ticket, order_.group_key(events.wanted.back()));
  }
}

void RlLoop::take_batch(Events& events) {
  const std::optional<Coordinator::Choice> choice = coordinator_.take_batch();
  if (!choice) return;
  const RlSettings& rl = settings_.rl;
  const Version version = steps_taken_;
  Batch batch{{.learning_rate = scheduled_rate(settings_.optimizer, version, rl.steps),
               .syncs_weights = coordinator_.is_done() || (version + 1) % rl.sync_every == 0,
               .version = version},
              StepReport(version),
              *choice};
  std::vector<Group> groups;
  for (const Ticket ticket : choice->batch) {
    batch.report.add_group(groups.emplace_back(std::move(rollout_buffer_.extract(ticket).mapped())));
  }
  for (const Ticket ticket : choice->expired) {
    rollout_buffer_.erase(ticket);
    episodes_.abandon(ticket);
    events.discarded.push_back(ticket);
  }
  if (rl.max_staleness > 0 && rl.probe_every > 0 && version >= next_probe_ && version == sampler_version_) {
    batch.probe = submit_probe(groups.front());
    next_probe_ = version + rl.probe_every;
  }
  batch.task.updates = cut_into_updates(std::move(groups), settings_);
  batch_ = std::move(batch);
}

/// Stale tokens cannot show that the sampler's and the trainer's log-probs are equal. A probe can: it draws
/// the end of one rollout again, among the running ones, and is scored before the weights move.
std::optional<SampleId> RlLoop::submit_probe(const Group& group) {
  const auto episode = std::ranges::find_if(group.episodes, &Episode::counts);
  if (episode == group.episodes.end()) return std::nullopt;
  const Tokens& tokens = episode->rollout.tokens;
  const Index redrawn = std::min<Index>(kProbeTokens, std::ssize(episode->rollout.records));
  Request request{.prompt = {tokens.begin(), tokens.end() - redrawn},
                  .keys = {order_.probe_key(coordinator_.step())},
                  .sampling = settings_.sampling,
                  .urgent = true};
  request.sampling.max_tokens = static_cast<int>(redrawn);
  return source_.submit(request);
}

void RlLoop::advance(Batch& batch, Events& events) {
  if (batch.probe) {
    const Stopwatch watch;
    if (source_.works_here()) {
      while (!source_.finished().contains(*batch.probe)) sampling_.tokens += source_.step();
      sampling_.seconds += watch.seconds();
    }
    batch.task.probe = source_.take(*batch.probe);
    if (!batch.task.probe) {
      if (workers_.can_sample()) return;
      source_.cancel(*batch.probe);  // Training does not wait for a new machine just to be probed.
    }
    batch.probe.reset();
  }
  if (!std::exchange(batch.is_training, true)) workers_.start_step(batch.task);
  if (std::optional<StepResult> result = workers_.take_step()) {
    finish_step(batch, std::move(*result), events);
    batch_.reset();
  }
}

void RlLoop::finish_step(Batch& batch, StepResult result, Events& events) {
  ++steps_taken_;
  if (batch.task.syncs_weights) sampler_version_ = steps_taken_;
  batch.report.add(result.report);
  result.sampling.add(std::exchange(sampling_, {}));
  Metrics& metrics = events.update.emplace(batch.report.metrics(settings_.algorithm));
  metrics.merge(result.metrics);
  const double seconds = clock_.lap();
  metrics.insert({{"lr", batch.task.learning_rate},
                  {"grad_spike", spikes_.observe(metrics["grad_norm"]) ? 1 : 0},
                  {"groups_refilled", std::exchange(refilled_groups_, 0)},
                  {"groups_dropped", batch.choice.expired.size()},
                  {"preemptions", result.sampling.preemptions},
                  {"tokens_sampled", result.sampling.tokens},
                  {"tokens_per_second", metrics["tokens"] / seconds},
                  {"seconds", seconds},
                  {"seconds_sampling", result.sampling.seconds}});
  events.trained = batch.choice.batch;
}

void RlLoop::start_saving(const std::filesystem::path& folder) {
  ensure(!is_updating(), "a run was saved in the middle of a step");
  const Coordinator::Position position = coordinator_.position();
  const Model& model = workers_.model();
  write_model_description(folder, model);
  if (model.config.carried && !model.has_adapters()) model.config.carried->save(folder);
  workers_.start_saving(folder, {{"step", position.step},
                                 {"next_ticket", position.next_ticket},
                                 {"unfinished", position.unfinished},
                                 {"prompts", curriculum_.prompts},
                                 {"seed", settings_.rl.seed},
                                 {"shuffle", settings_.rl.shuffle},
                                 {"recent_norms", spikes_.recent}});
}

void RlLoop::resume(const std::filesystem::path& folder) {
  const Json json = read_progress(folder);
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
    workers_.resume(folder, position.step, count(json.at("optimizer_updates"), kMostTickets));
    coordinator_ = Coordinator(rules_of(settings_.rl), position);
    spikes_ = spikes;
    sampler_version_ = steps_taken_ = position.step;
    restart_clock();
  } catch (const Json::exception& error) {
    refuse(folder.string(), ": the manifest is incomplete: ", error.what());
  }
}

}  // namespace halfbyte
