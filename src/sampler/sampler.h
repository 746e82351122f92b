#pragma once

#include <map>
#include <optional>
#include <vector>

#include "model/transformer.h"
#include "sampler/scheduler.h"
#include "sampler/source.h"
#include "sampler/stops.h"

namespace halfbyte {

struct Draw {
  SampleId sample = 0;
  HeadResult result;
};

/// Generates with continuous batching over a paged KV cache. It is passive: each `step` runs one batch.
class Sampler final : public RolloutSource {
 public:
  /// `settings` and `kv_room` are a memory plan's.
  Sampler(Backend& backend, const Model& model, const Weights& weights, const EngineSettings& settings,
          Index kv_room);

  /// The bytes of a sampler with this many pages.
  static Index measure(const Model& model, const EngineSettings& settings, Index pages);
  /// Takes the room of a new plan.
  void limit_cache(Index tokens) { most_pages_ = tokens / kPageTokens; }

  /// Tokens from `size` on are padding, and are never drawn; `end_tokens` join the model's own.
  void set_vocabulary(int size, const Tokens& end_tokens);
  /// Needed for stop strings.
  void set_token_texts(TokenTexts texts) { token_texts_ = std::move(texts); }
  /// Fills `Rollout::routes` from now on.
  void record_routes();

  void reserve(Index sequences, Index length) override;
  /// Refuses a prompt that `submit` would refuse. `name` says which one it is.
  void check_prompt(const Tokens& prompt, const std::string& name) const;

  SampleId submit(const Request& request) override;
  void cancel(SampleId id) override;

  /// Call it when the weights have changed.
  void refresh(KvOnUpdate policy);

  bool works_here() const override { return true; }
  Index step() override;
  /// What the latest step drew, and (in the back end's memory) a row of logits for each draw.
  const std::vector<Draw>& draws() const { return draws_; }
  Tensor logits() const { return head_.logits.top(std::ssize(draws_)); }

  std::optional<Rollout> take(SampleId id) override;
  /// Steps until the sample is finished, and removes its rollout.
  Rollout complete(SampleId id);
  const std::map<SampleId, Rollout>& finished() const override { return finished_; }
  Index active() const override { return scheduler_.active(); }
  Index capacity() const override { return settings_.max_sequences; }
  int prefill_tokens() const { return settings_.prefill_tokens; }
  const Scheduler& scheduler() const { return scheduler_; }
  const Activations& activations() const { return activations_; }

 private:
  void lay_out(Arena& arena, const Scheduler::Limits& limits);
  void allocate(Index pages);
  void run(const Schedule& schedule);
  void store_routes(const Schedule& schedule);
  void keep_routes(Sequence& sequence) const;
  void append(Sequence& sequence, const HeadResult& result);

  Backend& backend_;
  const Model& model_;
  const Weights& weights_;
  EngineSettings settings_;
  Index most_pages_;
  Index drawable_;
  Tokens end_tokens_;
  TokenTexts token_texts_;

  Scheduler scheduler_;
  Arena arena_;
  Activations activations_;
  HeadBuffers head_;
  RandomKey layout_key_;  ///< Tells this set of addresses from every other, for `Backend::replay`.
  Index wanted_pages_ = 0;

  std::vector<HeadQuery> queries_;
  std::vector<HeadResult> results_;
  std::vector<Draw> draws_;
  bool records_routes_ = false;
  std::vector<std::int16_t> slot_routes_;  ///< [slot, sparse layer, top_k]: pages carry their routes along.

  SampleId next_id_ = 0;
  std::map<SampleId, Rollout> finished_;
};

}  // namespace halfbyte
