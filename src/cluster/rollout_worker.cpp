#include "cluster/rollout_worker.h"

#include <algorithm>

#include "engine/engine.h"
#include "settings/checks.h"

namespace halfbyte {
namespace {

/// The driver has settled the kind of device, so there is nothing to warn of.
std::unique_ptr<Backend> open_settled_device(const Settings& settings) {
  std::vector<std::string> warnings;
  return open_device(settings, {}, warnings);
}

}  // namespace

RolloutWorker::RolloutWorker(const WorkerSpec& spec)
    : settings_(Settings::from_json(spec.settings)),
      backend_(open_settled_device(settings_)),
      model_(spec.origin().model(settings_)),
      plan_(
          plan_memory(model_, settings_, Purpose::kInference, Capacity::of(*backend_), spec.longest_prompt)),
      weights_(*backend_, model_, false),
      receiver_(*backend_, model_, weights_),
      sampler_(*backend_, model_, weights_, plan_.engine, plan_.kv_room, plan_.cache_demand) {
  if (model_.has_adapters()) weights_.load_frozen(*spec.origin().open(model_));
  if (spec.vocabulary > 0) sampler_.set_vocabulary(spec.vocabulary, spec.end_tokens);
  sampler_.set_token_texts(spec.token_texts);
  if (settings_.algorithm.replay_routes) sampler_.record_routes();
}

Message RolloutWorker::exchange(ByteView body, std::span<const ByteView> blobs) {
  const auto command = decode<RolloutCommand>(body);
  for (const ByteView piece : blobs) receiver_.take(piece);
  apply(command);
  return {encode(sample(command.seconds))};
}

void RolloutWorker::apply(const RolloutCommand& command) {
  if (command.swap_to) {
    receiver_.swap_to(*command.swap_to);
    sampler_.refresh(kv_on_update_of(settings_));
  }
  if (command.sequences > 0) sampler_.reserve(command.sequences, command.length);
  std::erase_if(drivers_ids_, [&](const auto& ids) {
    const bool is_cancelled = std::ranges::count(command.cancelled, ids.second) > 0;
    if (is_cancelled) sampler_.cancel(ids.first);
    return is_cancelled;
  });
  for (const auto& [ids, request] : command.assigned) {
    SampleId own = sampler_.submit(request);
    for (const SampleId id : ids) drivers_ids_.emplace(own++, id);
  }
}

RolloutReply RolloutWorker::sample(double seconds) {
  RolloutReply reply;
  const Index preemptions = sampler_.scheduler().counters().preemptions;
  const Stopwatch watch;
  while (sampler_.active() > 0) {
    reply.stats.tokens += sampler_.step();
    if (watch.seconds() >= seconds) break;
  }
  reply.stats.seconds = watch.seconds();
  reply.stats.preemptions = sampler_.scheduler().counters().preemptions - preemptions;
  while (!sampler_.finished().empty()) {
    const SampleId own = sampler_.finished().begin()->first;
    reply.ids.push_back(drivers_ids_.extract(own).mapped());
    reply.rollouts.push_back(sampler_.complete(own));
  }
  return reply;
}

}  // namespace halfbyte
