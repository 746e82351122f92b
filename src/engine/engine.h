#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/origin.h"
#include "engine/plan.h"
#include "sampler/sampler.h"
#include "trainer/optimizer.h"
#include "trainer/scorer.h"

namespace halfbyte {

/// One model on one device: its weights, and the sampler and the trainer that read them.
class Engine {
 public:
  /// With `peers`, which must outlive it, it is one of a cluster's trainers: see `Optimizer`.
  Engine(const Origin& origin, const Settings& settings, Purpose purpose, BackendOptions options = {},
         int longest_prompt = kAssumedPromptTokens, Collective* peers = nullptr);

  /// Queues one sample of each prompt. Its random numbers depend on the seed, the prompt's tokens and how
  /// often those came earlier in the list, and on nothing else.
  std::vector<SampleId> submit(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                               std::int64_t seed);
  /// As `submit`, for prompts and settings that are checked, and within the KV cache as it is.
  std::vector<SampleId> enqueue(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                                std::int64_t seed);
  std::vector<Rollout> generate(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                                std::int64_t seed);
  /// Checks prompts and their completions, and makes the scorer's input of them.
  std::vector<Rollout> join(std::span<const Tokens> prompts, std::span<const Tokens> completions) const;
  /// The trainer's log-prob of each token of each completion.
  std::vector<std::vector<float>> score(std::span<const Tokens> prompts, std::span<const Tokens> completions,
                                        double temperature);

  /// Labels the trainer's weights; the sampler's follow at the next `sync_sampler`.
  void set_version(Version version) { weights_.set_version(version); }
  void sync_sampler(KvOnUpdate policy);
  /// Plans for requests of any length and, if asked, a spare set of weights. Call it before anything is
  /// sampled.
  void plan_for_serving(bool takes_weights);
  /// Takes the values and the version of other weights, for an engine that does not train.
  void replace_weights(const Weights& other);

  /// A Hugging Face folder or, for adapters, PEFT's, without their base's rounding.
  void save_model(const std::filesystem::path& folder);

  const Settings& settings() const { return settings_; }
  /// Why the device or the base is not the one that the user may expect.
  const std::vector<std::string>& warnings() const { return warnings_; }
  const MemoryPlan& plan() const { return plan_; }
  Backend& backend() { return *backend_; }
  const Model& model() const { return model_; }
  const Model& trainer_model() const { return trainer_model_ ? *trainer_model_ : model_; }
  /// Null unless sampling and training take turns in one allocation.
  PhaseMemory* shared_memory() { return shared_.get(); }
  /// The trainer's.
  const Weights& weights() const { return weights_; }
  Sampler& sampler() { return sampler_; }
  Scorer& scorer() { return *scorer_; }  // NOLINT(*-unchecked-optional-access): the constructor sets it.
  Optimizer& optimizer();

 private:
  std::unique_ptr<Weights> lagging_weights(Purpose purpose);
  std::unique_ptr<PhaseMemory> load_frozen_and_share();

  Settings settings_;
  std::vector<std::string> warnings_;
  std::unique_ptr<Backend> backend_;
  Model model_;
  std::optional<Model> trainer_model_;    ///< When the trainer's format is not the sampler's.
  std::unique_ptr<WeightSource> source_;  ///< Checked before anything is allocated; closed once it is read.
  MemoryPlan plan_;
  Weights weights_;
  std::unique_ptr<Weights> lagging_;     ///< The sampler's own weights, if it has any.
  std::unique_ptr<PhaseMemory> shared_;  ///< If the plan has sampling and training take turns in it.
  Sampler sampler_;
  std::optional<Optimizer> optimizer_;
  std::optional<Scorer> scorer_;
};

/// Opens the device that `settings` asks for. `auto` falls back to the CPU, and says why if it saw a GPU.
std::unique_ptr<Backend> open_device(const Settings& settings, BackendOptions options,
                                     std::vector<std::string>& warnings);

RandomKey key_of(std::span<const Token> prompt, std::int64_t seed);
std::vector<const Rollout*> addresses_of(std::span<const Rollout> rollouts);

}  // namespace halfbyte
