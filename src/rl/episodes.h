#pragma once

#include <map>
#include <utility>
#include <vector>

#include "rl/group.h"
#include "rl/supervision.h"
#include "sampler/source.h"

namespace halfbyte {

/// The groups that are being sampled, turn by turn. Its caller's answers are checked; those about a
/// group that is no longer here are ignored.
class Episodes {
 public:
  Episodes(RolloutSource& sampler, const ModelConfig& config, const SamplingSettings& sampling,
           int group_size)
      : sampler_(sampler), config_(config), sampling_(sampling), group_size_(group_size) {}
  Episodes(const Episodes&) = delete;
  Episodes& operator=(const Episodes&) = delete;
  ~Episodes();

  /// Expects the group's prompts. Its samples draw from the children of `key`.
  void open(Ticket ticket, RandomKey key);
  void abandon(Ticket ticket);

  /// As `Loop`'s. `limits`, if given, caps each sample's first turn.
  void begin_all(Ticket ticket, const Tokens& prompt, const std::vector<int>& limits = {});
  void begin(Ticket ticket, int sample, const Tokens& prompt, int role);
  bool extend(Ticket ticket, int sample, const Tokens& tokens);
  void finish(Ticket ticket, int sample, double reward);
  /// In place of all those: the group is these, however many, and nothing is sampled.
  void demonstrate(Ticket ticket, const std::vector<Demonstration>& demonstrations);

  /// Samples until a turn ends, or for a few milliseconds. Sets `turns` and `idle`; returns the tokens drawn.
  Index sample(Events& events);
  /// Whether the caller owes an answer: some rollout is neither being sampled nor finished.
  bool awaits_caller() const { return unfinished_ > std::ssize(owners_); }
  /// Takes the groups whose rollouts have all finished.
  std::vector<Group> take_finished() { return std::exchange(finished_, {}); }

  /// The sequences that the sampler has, or will have once the groups that it expects begin.
  Index load() const { return sampler_.active() + Index{unbegun_} * group_size_; }

 private:
  enum class State : std::uint8_t { kUnbegun, kSampling, kBetweenTurns, kFinished };

  struct OpenGroup {
    Group group;
    RandomKey key;
    std::vector<State> states;
    bool has_begun = false;
  };

  struct Owner {
    Ticket ticket;
    int sample;
  };

  OpenGroup* find(Ticket ticket, int sample, std::initializer_list<State> allowed, const char* verb);
  void submit(OpenGroup& open, int first, int count, Request request);
  void mark_begun(OpenGroup& open);
  void collect(std::vector<Turn>& turns);
  static void merge(Rollout& whole, Rollout turn);

  RolloutSource& sampler_;
  const ModelConfig& config_;
  SamplingSettings sampling_;
  int group_size_;
  std::map<Ticket, OpenGroup> open_groups_;
  std::map<SampleId, Owner> owners_;
  std::vector<Group> finished_;
  int unbegun_ = 0;
  Index unfinished_ = 0;  ///< Rollouts.
};

/// Training or evaluation. `step` does a bounded piece of work and says what it needs, and the caller answers
/// through `episodes`, so the same rewards and environments serve both.
class EpisodeLoop {
 public:
  virtual ~EpisodeLoop() = default;
  virtual Events step() = 0;
  virtual Episodes& episodes() = 0;
};

}  // namespace halfbyte
