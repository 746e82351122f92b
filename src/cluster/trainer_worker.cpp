#include "cluster/trainer_worker.h"

#include <algorithm>

#include "backend/nccl.h"
#include "checkpoint/run_state.h"
#include "core/check.h"

namespace halfbyte {
namespace {

constexpr double kCallSeconds = 1;

}  // namespace

TrainerWorker::~TrainerWorker() { relay_.close(); }

Letter TrainerWorker::exchange(ByteView body, std::span<const ByteView> parcels) {
  auto order = decode<TrainerOrder>(body);
  if (order.task) start(std::move(*order.task));
  if (order.senders) {
    Relay::Incoming incoming;
    for (std::size_t index = 0; index < parcels.size(); ++index) {
      incoming[order.senders->at(index)] = parcels[index];
    }
    relay_.deliver(std::move(incoming));
  }

  auto [stance, outgoing] = relay_.collect(kCallSeconds);
  Letter letter;
  TrainerReply reply{.awaits_round = stance == Relay::Stance::kAwaitsRound};
  for (auto& [addressee, bytes] : outgoing) {
    reply.labels.push_back({addressee, std::ssize(bytes)});
    letter.parcels.push_back(std::move(bytes));
  }
  if (stance == Relay::Stance::kEnded) {
    reply.outcome = running_.get();
    reply.sent_version = sender_->version();
  }
  letter.body = encode(reply);
  return letter;
}

void TrainerWorker::start(Task task) {
  ensure(!running_.valid(), "a trainer was given a task before it had ended the last");
  relay_.set_stance(Relay::Stance::kWorking);
  std::packaged_task<Outcome()> work([this, task = std::move(task)] {
    return std::visit([this](const auto& kind) { return run(kind); }, task);
  });
  running_ = std::async(std::launch::async, [this, work = std::move(work)]() mutable {
    work();
    relay_.set_stance(Relay::Stance::kEnded);
    return work.get_future().get();
  });
}

std::unique_ptr<Collective> TrainerWorker::join_peers(Rank rank, Device device) {
  if (device != Device::kCuda) return std::make_unique<RelayCollective>(relay_, rank);
  return open_nccl(nccl_library_, rank, [&](NcclId& id) {
    if (rank.index == 0) relay_.send({kOtherTrainers, encode(id)});
    relay_.end_round([&](const Relay::Incoming& parcels) {
      if (rank.index != 0) id = decode<NcclId>(parcels.at(0));
    });
  });
}

Outcome TrainerWorker::run(const task::Open& open) {
  const Brief& brief = open.brief;
  Settings settings = Settings::from_json(brief.settings);
  settings.rl.sync_every = 1;  // The weights that lag are the samplers'.
  peers_ = join_peers(open.rank, settings.engine.device);
  engine_ =
      std::make_unique<Engine>(Origin{brief.model_config(), brief.folder, brief.seed}, settings,
                               Purpose::kTraining, BackendOptions{}, brief.longest_prompt, peers_.get());
  trainer_ = std::make_unique<Trainer>(*engine_);
  const Index longest = longest_rollout(settings, engine_->model().config, brief.longest_prompt);
  trainer_->reserve(Index{settings.rl.prompts} * settings.rl.group * longest, longest);
  count_as_sent();

  outcome::Opened opened{engine_->backend().description(), engine_->plan()};
  for (const Arena::Buffer& buffer : engine_->optimizer().state())
    opened.state_bytes += buffer.tensor.bytes();
  return opened;
}

Outcome TrainerWorker::run(const task::Resume& resume) {
  trainer_->restore(resume.folder, resume.optimizer_updates);
  engine_->set_version(resume.version);
  count_as_sent();
  return {};
}

Outcome TrainerWorker::run(const task::Train& train) {
  const Version version = engine_->weights().version();
  StepReport report(version);
  if (train.probe) trainer_->check(*train.probe, report);
  trainer_->train(train.updates, train.learning_rate, report);
  engine_->set_version(version + 1);
  if (train.sends_changes) sender_->send_changes(to_samplers());
  return outcome::Trained{report, engine_->scorer().expert_load()};
}

Outcome TrainerWorker::run(const task::SendWeights& /*send*/) {
  sender_->send_whole(to_samplers());
  return {};
}

Outcome TrainerWorker::run(const task::Save& save) {
  Optimizer& optimizer = engine_->optimizer();
  const int rank = peers_->rank().index;
  if (!save.as_model) {
    return outcome::Saved{write_state_part(save.folder, rank, engine_->backend(), optimizer.state()).dump(),
                          optimizer.updates()};
  }
  if (rank == 0) {
    engine_->save_model(save.folder);
  } else {
    for (ParameterId id = 0; id < engine_->model().parameters.size(); ++id) {
      optimizer.stream_masters(id, [](const Tensor& /*written_by_rank_0*/) {});
    }
  }
  return {};
}

void TrainerWorker::count_as_sent() {
  sender_.reset();
  sender_ = std::make_unique<WeightSender>(engine_->backend(), engine_->model(), engine_->weights(),
                                           engine_->plan().state);
}

WeightSender::Sink TrainerWorker::to_samplers() {
  return [this](Bytes piece) { relay_.send({kSamplers, std::move(piece)}); };
}

}  // namespace halfbyte
