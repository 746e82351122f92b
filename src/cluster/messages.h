#pragma once

// All that the driver and the workers say to one another. The driver sends a command and the worker replies;
// both may have blobs attached, which are too large for the driver to handle (see outbox.h).

#include <string>

#include "checkpoint/carried_tensors.h"
#include "checkpoint/rounding_file.h"
#include "cluster/wire.h"
#include "engine/engine.h"
#include "rl/workers.h"

namespace halfbyte {

inline auto fields(Rollout& self) { return std::tie(self.tokens, self.records, self.routes, self.finish); }
inline auto fields(Response& self) { return std::tie(self.rollout, self.advantage, self.share); }
inline auto fields(TrainTask& self) {
  return std::tie(self.learning_rate, self.updates, self.probe, self.syncs_weights, self.version,
                  self.reports_norms);
}
inline auto fields(SamplingSettings& self) {
  auto& [max_tokens, temperature, top_p, top_k, ignore_eos, stop, stop_token_ids] =
      self;  // None is forgotten.
  return std::tie(max_tokens, temperature, top_p, top_k, ignore_eos, stop, stop_token_ids);
}
inline auto fields(TokenTexts& self) { return std::tie(self.bytes, self.special); }
inline auto fields(Request& self) {
  return std::tie(self.prompt, self.keys, self.sampling, self.limits, self.urgent);
}
inline auto fields(PlanLine& self) {
  return std::tie(self.name, self.precision, self.is_on_host, self.bytes);
}
/// Only the fields that the driver shows to the user.
inline auto fields(MemoryPlan& self) {
  return std::tie(self.capacity, self.state.leanness, self.engine, self.lines);
}

/// What every worker is told at its start.
struct WorkerSpec {
  std::string settings{};  ///< JSON, as are the next two.
  std::string config{};
  std::string generation_config{};
  std::string folder{};  ///< Of the weights, which only trainers read. Empty for random ones.
  std::uint64_t seed = 0;
  int longest_prompt = 0;
  int vocabulary = 0;  ///< The tokenizer's, with its end tokens; 0 without one.
  Tokens end_tokens{};
  std::string
      rounding_folder{};     ///< Where a calibrated model's rounding is. Rollout workers need not see it.
  TokenTexts token_texts{};  ///< Empty unless there are stop strings.

  ModelConfig model_config() const {
    ModelConfig model = ModelConfig::parse(config, "config.json");
    if (!generation_config.empty()) model.read_generation_config(generation_config, "generation_config.json");
    if (!rounding_folder.empty()) model.rounding = rounding_of_model(rounding_folder);
    if (!folder.empty()) model.carried = CarriedTensors::in_folder(folder, model.names);
    return model;
  }

  Origin origin() const { return {model_config(), folder, seed}; }

  friend auto fields(WorkerSpec& self) {
    return std::tie(self.settings, self.config, self.generation_config, self.folder, self.seed,
                    self.longest_prompt, self.vocabulary, self.end_tokens, self.rounding_folder,
                    self.token_texts);
  }
};

// Rollout workers.

struct Assignment {
  std::vector<SampleId> ids{};  ///< The driver's, one for each of the request's keys.
  Request request{};

  friend auto fields(Assignment& self) { return std::tie(self.ids, self.request); }
};

/// Its blobs are pieces of weights. They are taken first, and then the fields in order.
struct RolloutCommand {
  std::optional<Version> swap_to{};  ///< The pieces so far make this version whole.
  Index sequences = 0;               ///< With `length`, what to reserve.
  Index length = 0;
  std::vector<SampleId> cancelled{};
  std::vector<Assignment> assigned{};
  double seconds = 0;  ///< How long to sample before replying, if there is that much to do.

  friend auto fields(RolloutCommand& self) {
    return std::tie(self.swap_to, self.sequences, self.length, self.cancelled, self.assigned, self.seconds);
  }
};

struct RolloutReply {
  std::vector<SampleId> ids{};
  std::vector<Rollout> rollouts{};
  SamplingStats stats{};

  friend auto fields(RolloutReply& self) { return std::tie(self.ids, self.rollouts, self.stats); }
};

// Trainers, which all do the same task at once.

namespace task {

struct Open {
  WorkerSpec spec{};
  Rank rank{};

  friend auto fields(Open& self) { return std::tie(self.spec, self.rank); }
};

struct Resume {
  std::string folder{};
  Version version = 0;
  Index optimizer_updates = 0;

  friend auto fields(Resume& self) { return std::tie(self.folder, self.version, self.optimizer_updates); }
};

using Train = TrainTask;

/// The whole of the version that samplers were last sent, for those that have none.
struct SendWeights {};

struct Save {
  std::string folder{};
  bool as_model = false;  ///< A Hugging Face folder, rather than a checkpoint's parts.

  friend auto fields(Save& self) { return std::tie(self.folder, self.as_model); }
};

}  // namespace task

using Task = std::variant<task::Open, task::Resume, task::Train, task::SendWeights, task::Save>;

namespace outcome {

struct Opened {
  std::string device{};
  MemoryPlan plan{};
  Index state_bytes = 0;
  std::string gpu_kernels{};
  std::vector<std::string> warnings{};

  friend auto fields(Opened& self) {
    return std::tie(self.device, self.plan, self.state_bytes, self.gpu_kernels, self.warnings);
  }
};

struct Saved {
  std::string tensors{};  ///< The manifest's entries, as JSON.
  Index optimizer_updates = 0;

  friend auto fields(Saved& self) { return std::tie(self.tensors, self.optimizer_updates); }
};

}  // namespace outcome

using Outcome = std::variant<std::monostate, outcome::Opened, StepReport, outcome::Saved>;

/// With neither field set, it asks how the task is going.
struct TrainerCommand {
  std::optional<Task> task{};
  std::optional<std::vector<int>> senders{};  ///< Ends a round, and gives the rank behind each blob.

  friend auto fields(TrainerCommand& self) { return std::tie(self.task, self.senders); }
};

/// A blob's destination, when that is not one rank.
inline constexpr int kOtherTrainers = -1;
inline constexpr int kSamplers = -2;

struct BlobHeader {
  int destination = 0;
  Index bytes = 0;
};

struct TrainerReply {
  std::vector<BlobHeader> headers{};  ///< One for each blob.
  bool awaits_round = false;          ///< It can go on only once it has the other ranks' blobs.
  std::optional<Outcome> outcome{};   ///< The task has ended.
  Version sent_version = 0;           ///< With an outcome: that of the weights last sent.

  friend auto fields(TrainerReply& self) {
    return std::tie(self.headers, self.awaits_round, self.outcome, self.sent_version);
  }
};

/// A worker's encoded reply to one call, with its blobs.
struct Message {
  Bytes body{};
  std::vector<Bytes> blobs{};
};

}  // namespace halfbyte
