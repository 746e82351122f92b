#pragma once

#include <exception>
#include <map>
#include <optional>
#include <vector>

#include "backend/phase_memory.h"
#include "model/transformer.h"
#include "sampler/drafter.h"
#include "sampler/scheduler.h"
#include "sampler/source.h"
#include "sampler/stops.h"

namespace halfbyte {

struct Draw {
  SampleId sample = 0;
  HeadResult result;
  Index row = 0;  ///< Of the step's logits.
};

/// Generates with continuous batching over a paged KV cache. It is passive: each `step` runs one batch.
class Sampler final : public RolloutSource {
 public:
  /// `settings`, `kv_room` and `demand` are a memory plan's. With `shared`, the cache and the activations lie
  /// there.
  Sampler(Backend& backend, const Model& model, const Weights& weights, const EngineSettings& settings,
          Index kv_room, const CacheDemand& demand, PhaseMemory* shared = nullptr);

  /// The bytes of a sampler with this many pages.
  static Index measure(const Model& model, const EngineSettings& settings, const CacheDemand& demand,
                       Index pages);
  /// The most rows in a decode step, with their drafts.
  static int decode_rows(const EngineSettings& settings);
  /// Takes the room of a new plan.
  void limit_cache(Index tokens, const CacheDemand& demand);

  /// Tokens from `size` on are padding, and are never drawn; `end_tokens` join the model's own.
  void set_vocabulary(int size, const Tokens& end_tokens);
  /// Needed for stop strings.
  void set_token_texts(TokenTexts texts);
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
  void start_step() override;
  /// What the latest step drew, in order, and (in the back end's memory) its logits.
  const std::vector<Draw>& draws() const { return draws_; }
  Tensor logits() const { return head_.logits.top(std::ssize(results_)); }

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
  void take_shared_memory();
  void add_drafts(const Schedule& schedule);
  void make_copies(const Schedule& schedule);
  void enqueue(const Schedule& schedule);
  Index finish();
  /// Finishes a step that `start_step` began, ahead of a change. The next `step` reports how it went.
  void settle();
  void update_states(const Batch& batch, const std::vector<bool>& is_accepted);
  void store_routes(const Schedule& schedule);
  void keep_routes(Sequence& sequence) const;
  /// Returns whether the sequence goes on.
  bool append(Sequence& sequence, Index row);

  Backend& backend_;
  const Model& model_;
  const Weights& weights_;
  EngineSettings settings_;
  Index most_pages_;
  CacheDemand demand_;
  Index drawable_;
  Tokens end_tokens_;
  TokenTexts token_texts_;

  Scheduler scheduler_;
  Drafter drafter_;
  PhaseMemory* shared_;
  Arena arena_;
  Activations activations_;
  HeadBuffers head_;
  RandomKey layout_key_;  ///< Tells this set of addresses from every other, for `Backend::replay`.
  Index wanted_pages_ = 0;
  Index needed_pages_ = 0;  ///< For the longest sequence that may be running.
  std::pair<Index, Index>
      granted_;  ///< The pages wanted, and the shared bytes on offer, when they were laid out.

  const Schedule* in_flight_ = nullptr;
  Version flight_version_ = 0;
  Index settled_tokens_ = 0;
  std::exception_ptr settled_failure_;

  std::vector<HeadQuery> queries_;
  std::vector<HeadResult> results_;
  std::vector<Draw> draws_;
  bool records_routes_ = false;
  std::vector<std::int16_t> slot_routes_;  ///< [slot, sparse layer, top_k]: pages carry their routes along.

  SampleId next_id_ = 0;
  std::map<SampleId, Rollout> finished_;
};

}  // namespace halfbyte
