#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfbyte/policy.h"

namespace halfbyte {

/// Numbers the groups of a run, from 0, in the order in which the data gives them.
using Ticket = std::int64_t;

/// One step's figures, by the names in docs/metrics.md. NaN stands for a figure that has no value.
using Metrics = std::map<std::string, double>;

/// The loop's view of the prompts, which stay with the caller.
struct Curriculum {
  std::int64_t prompts = 0;
  int longest_prompt = 0;  ///< In tokens; it sizes the buffers.
};

/// The loop wants this prompt: answer with `Loop::begin`.
struct PromptWanted {
  Ticket ticket = 0;
  std::int64_t prompt = 0;
  std::int64_t epoch = 0;
};

/// The model has ended a turn: answer with `Loop::extend` or `Loop::finish`.
struct Turn {
  Ticket ticket = 0;
  int sample = 0;
  Tokens tokens;
  Finish finish = Finish::kLength;
};

struct Events {
  std::vector<PromptWanted> wanted;
  std::vector<Turn> turns;
  std::optional<Metrics> update;  ///< An RL step was taken...
  std::vector<Ticket> trained;    ///< ...on these groups.
  std::vector<Ticket> discarded;  ///< Replaced or too stale. Later answers about them are ignored.
  bool idle = false;              ///< Nothing more can happen until the caller answers.
  bool done = false;
};

class RlLoop;

/// Reinforcement learning under the learner's settings. It has no thread of its own: `step` does a bounded
/// piece of work and says what it needs, and the caller answers whenever it can, in any order.
class Loop {
 public:
  /// Starts from the learner's weights, with fresh optimizer moments. The learner must outlive the loop.
  Loop(Learner& learner, const Curriculum& curriculum);
  ~Loop();

  Events step();

  /// Starts all of a group's rollouts from one prompt.
  void begin(Ticket ticket, const Tokens& prompt);
  /// Starts one of them. Advantages compare rollouts of the same role, such as a game's first players.
  void begin(Ticket ticket, int sample, const Tokens& prompt, int role = 0);
  /// Appends the environment's tokens, which stay outside the loss, and samples another turn. Returns false,
  /// and appends nothing, if the length limit leaves no room for one.
  bool extend(Ticket ticket, int sample, const Tokens& tokens);
  /// Ends a rollout. One whose reward is not finite, or that never began, is left out of the loss.
  void finish(Ticket ticket, int sample, double reward);

  /// Writes a checkpoint of the last completed step; rollouts in flight are recorded by their prompts.
  void save(const std::filesystem::path& folder);
  /// Continues from a checkpoint. Call it before the first `step`.
  void resume(const std::filesystem::path& folder);

 private:
  std::unique_ptr<RlLoop> loop_;
};

}  // namespace halfbyte
