#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "model/config.h"
#include "sampler/sequence.h"

namespace halfbyte {

/// Samples of one prompt, which is computed once for them all.
struct Request {
  Tokens prompt;
  std::vector<RandomKey> keys;  ///< One for each sample.
  SamplingSettings sampling{};
  std::vector<int> limits{};  ///< Optional: each sample's own `max_tokens`, at most the request's.
  bool urgent = false;        ///< Goes ahead of everything that is running.
};

/// Refuses a prompt that no sampler could continue. `name` says which one it is.
void check_prompt(const ModelConfig& config, const Tokens& prompt, const std::string& name);

/// What turns requests into rollouts: a sampler in this process, or many elsewhere.
class RolloutSource {
 public:
  virtual ~RolloutSource() = default;

  /// Grows the KV cache for `sequences` at once of up to `length` tokens, as far as memory allows.
  virtual void reserve(Index sequences, Index length) = 0;
  /// Returns the first sample's id; the others follow it. A response also ends at the model's last position.
  virtual SampleId submit(const Request& request) = 0;
  virtual void cancel(SampleId id) = 0;

  /// Whether the work is done by `step`. Otherwise the caller has to wait for it.
  virtual bool works_here() const = 0;
  /// Runs one batch, and returns how many tokens it drew.
  virtual Index step() = 0;
  /// Sets the next batch going, so that the device need not wait while the caller is busy. Any call may
  /// follow.
  virtual void start_step() {}

  virtual const std::map<SampleId, Rollout>& finished() const = 0;
  /// Removes a sample's rollout, if it is finished.
  virtual std::optional<Rollout> take(SampleId id) = 0;

  /// The samples that are unfinished, and how many can run at once.
  virtual Index active() const = 0;
  virtual Index capacity() const = 0;
};

}  // namespace halfbyte
