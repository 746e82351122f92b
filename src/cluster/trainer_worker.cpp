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

Message TrainerWorker::exchange(ByteView body, std::span<const ByteView> blobs) {
  auto command = decode<TrainerCommand>(body);
  if (command.task) start(std::move(*command.task));
  if (command.senders) {
    Relay::Incoming incoming;
    for (std::size_t index = 0; index < blobs.size(); ++index) {
      incoming[command.senders->at(index)] = blobs[index];
    }
    relay_.deliver(std::move(incoming));
  }

  auto [state, outgoing] = relay_.collect(kCallSeconds);
  Message message;
  TrainerReply reply{.awaits_round = state == Relay::State::kAwaitsRound};
  for (auto& [destination, bytes] : outgoing) {
    reply.headers.push_back({destination, std::ssize(bytes)});
    message.blobs.push_back(std::move(bytes));
  }
  if (state == Relay::State::kEnded) {
    reply.outcome = running_.get();
    reply.sent_version = sender_->version();
  }
  message.body = encode(reply);
  return message;
}

void TrainerWorker::start(Task task) {
  ensure(!running_.valid(), "a trainer was given a task before it had ended the last");
  relay_.set_state(Relay::State::kWorking);
  std::packaged_task<Outcome()> work([this, task = std::move(task)] {
    return std::visit([this](const auto& kind) { return run(kind); }, task);
  });
  running_ = std::async(std::launch::async, [this, work = std::move(work)]() mutable {
    work();
    relay_.set_state(Relay::State::kEnded);
    return work.get_future().get();
  });
}

std::unique_ptr<Collective> TrainerWorker::join_peers(Rank rank, Device device) {
  if (device != Device::kCuda) return std::make_unique<RelayCollective>(relay_, rank);
  return open_nccl({nccl_library_}, rank, [&](NcclId& id) {
    if (rank.index == 0) relay_.send({kOtherTrainers, encode(id)});
    relay_.end_round([&](const Relay::Incoming& blobs) {
      if (rank.index != 0) id = decode<NcclId>(blobs.at(0));
    });
  });
}

Outcome TrainerWorker::run(const task::Open& open) {
  const WorkerSpec& spec = open.spec;
  Settings settings = Settings::from_json(spec.settings);
  settings.rl.sync_every = 1;  // The rollout workers hold the lagging weights, so the engine needs no copy.
  peers_ = join_peers(open.rank, settings.engine.device);
  engine_ = std::make_unique<Engine>(spec.origin(), settings, Purpose::kTraining, BackendOptions{},
                                     spec.longest_prompt, peers_.get());
  trainer_ = std::make_unique<Trainer>(*engine_, spec.longest_prompt);
  reset_sender();

  outcome::Opened opened{engine_->backend().description(), engine_->plan(), 0, engine_->backend().kernels(),
                         engine_->warnings()};
  for (const Arena::Buffer& buffer : engine_->optimizer().state())
    opened.state_bytes += buffer.tensor.bytes();
  return opened;
}

Outcome TrainerWorker::run(const task::Resume& resume) {
  trainer_->learner().restore(resume.folder, resume.version, resume.optimizer_updates);
  reset_sender();
  return {};
}

Outcome TrainerWorker::run(const task::Train& train) {
  StepReport report = trainer_->step(train);
  if (train.syncs_weights) sender_->send_changes(to_samplers());
  return report;
}

Outcome TrainerWorker::run(const task::SendWeights& /*send*/) {
  sender_->send_full(to_samplers());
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
      if (!engine_->model().parameters[id].is_trainable) continue;
      optimizer.stream_masters(id, [](const Tensor& /*written_by_rank_0*/) {});
    }
  }
  return {};
}

void TrainerWorker::reset_sender() {
  sender_.reset();
  sender_ = std::make_unique<WeightSender>(engine_->backend(), engine_->model(), engine_->weights(),
                                           engine_->plan().state);
}

WeightSender::Sink TrainerWorker::to_samplers() {
  return [this](Bytes piece) { relay_.send({kSamplers, std::move(piece)}); };
}

}  // namespace halfbyte
