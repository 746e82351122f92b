#include "engine/engine.h"

#include <algorithm>
#include <map>

#include "backend/open.h"
#include "checkpoint/peft.h"
#include "core/check.h"
#include "engine/gpu_choice.h"
#include "settings/checks.h"
#include "settings/fields.h"

namespace halfbyte {
namespace {

Settings checked(Settings settings) {
  settings.check();
  return settings;
}

}  // namespace

RandomKey key_of(std::span<const Token> prompt, std::int64_t seed) {
  RandomKey key(seed);
  for (const Token token : prompt) key = key.child(token);
  return key;
}

std::unique_ptr<Backend> open_device(const Settings& settings, BackendOptions options,
                                     std::vector<std::string>& warnings) {
  const Device device = settings.engine.device;
  options.threads = settings.engine.threads;
  BackendOptions for_gpu = options;
  if (options.kernels.empty() && settings.engine.gpu_kernels != GpuKernels::kAuto)
    for_gpu.kernels = name_of(settings.engine.gpu_kernels);
  if (device == Device::kCuda) return open_checked_gpu(for_gpu, warnings);
  if (device == Device::kAuto && settings.recipe.format != Format::kFp32 && gpu_is_present()) {
    try {
      return open_checked_gpu(for_gpu, warnings);
    } catch (const InputError& error) {
      warnings.push_back(concat("using the CPU, although there is a GPU: ", error.what()));
    }
  }
  return open_cpu_backend(options);
}

std::vector<const Rollout*> addresses_of(std::span<const Rollout> rollouts) {
  std::vector<const Rollout*> addresses;
  for (const Rollout& rollout : rollouts) addresses.push_back(&rollout);
  return addresses;
}

Engine::Engine(const Origin& origin, const Settings& settings, Purpose purpose, BackendOptions options,
               int longest_prompt, Collective* peers)
    : settings_(checked(settings)),
      backend_(open_device(settings, std::move(options), warnings_)),
      model_(origin.model(settings)),
      trainer_model_(purpose == Purpose::kTraining && model_.trainer_differs()
                         ? std::optional(model_.for_trainer())
                         : std::nullopt),
      source_(origin.open(model_, settings, warnings_)),
      plan_(plan_memory(model_, settings, purpose, Capacity::of(*backend_), longest_prompt,
                        peers ? std::optional(peers->rank()) : std::nullopt)),
      weights_(*backend_, trainer_model(), purpose == Purpose::kTraining),
      lagging_(lagging_weights(purpose)),
      shared_(load_frozen_and_share()),
      sampler_(*backend_, model_, lagging_ ? *lagging_ : weights_, plan_.engine, plan_.kv_room,
               plan_.cache_demand, shared_.get()) {
  if (purpose == Purpose::kTraining) {
    optimizer_.emplace(*backend_, trainer_model(), weights_, settings.optimizer, plan_.state, *source_, peers,
                       shared_.get());
    weights_.adopt_codes(*source_);
    scorer_.emplace(*backend_, trainer_model(), weights_, plan_.engine, &optimizer_->gradients(),
                    shared_.get());
  } else {
    weights_.load_trainable(*source_);
    scorer_.emplace(*backend_, model_, weights_, plan_.engine);
  }
  source_.reset();
  sync_sampler(KvOnUpdate::kRecompute);
}

std::unique_ptr<Weights> Engine::lagging_weights(Purpose purpose) {
  if (purpose != Purpose::kTraining || !sampler_has_own_weights(model_, settings_)) return nullptr;
  return std::make_unique<Weights>(*backend_, model_, weights_);
}

/// In that order, since loading stages whole matrices in the room that the rest will take.
std::unique_ptr<PhaseMemory> Engine::load_frozen_and_share() {
  weights_.load_frozen(*source_);
  if (lagging_) lagging_->load_frozen(*source_);
  if (plan_.shared_bytes == 0) return nullptr;
  return std::make_unique<PhaseMemory>(*backend_, Gradients::measure(model_.parameters, plan_.state),
                                       plan_.shared_bytes);
}

Optimizer& Engine::optimizer() {
  if (!optimizer_) throw std::logic_error("this engine was not opened for training");
  return *optimizer_;
}

void Engine::sync_sampler(KvOnUpdate policy) {
  if (trainer_model_) {
    optimizer().publish_to(*lagging_);
    lagging_->set_version(weights_.version());
  } else if (lagging_) {
    lagging_->copy_from(weights_);
  }
  sampler_.refresh(policy);
}

void Engine::plan_for_serving(bool takes_weights) {
  // The cache must hold a whole context, which is far smaller if sliding windows are laid out as rings.
  constexpr int kLongPromptTokens = 1 << 14;
  const int window = settings_.engine.kv_tokens > 0 ? 0 : model_.cache.window();
  if (!takes_weights && window == 0) return;
  plan_ =
      plan_memory(model_, settings_, takes_weights ? Purpose::kServing : Purpose::kInference, plan_.capacity,
                  window > 0 ? std::max(kLongPromptTokens, 2 * window) : kAssumedPromptTokens);
  sampler_.limit_cache(plan_.kv_room, plan_.cache_demand);
}

void Engine::replace_weights(const Weights& other) {
  ensure(!optimizer_, "the weights of an engine that trains were replaced");
  weights_.copy_from(other);
  sync_sampler(settings_.rl.kv_on_update);
}

std::vector<SampleId> Engine::submit(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                                     std::int64_t seed) {
  check(sampling);
  Index longest = 0;
  for (std::size_t index = 0; index < prompts.size(); ++index) {
    sampler_.check_prompt(prompts[index], concat("prompt ", index));
    longest = std::max(longest, std::ssize(prompts[index]));
  }
  if (!prompts.empty()) sampler_.reserve(std::ssize(prompts), longest + sampling.max_tokens);
  return enqueue(prompts, sampling, seed);
}

std::vector<SampleId> Engine::enqueue(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                                      std::int64_t seed) {
  std::vector<SampleId> ids;
  std::map<std::uint64_t, int> times_seen;
  while (ids.size() < prompts.size()) {
    Request request{.prompt = prompts[ids.size()], .keys = {}, .sampling = sampling};
    const RandomKey key = key_of(request.prompt, seed);
    for (std::size_t next = ids.size(); next < prompts.size() && prompts[next] == request.prompt; ++next) {
      request.keys.push_back(key.child(times_seen[key.bits()]++));
    }
    const SampleId first = sampler_.submit(request);
    for (Index sample = 0; sample < std::ssize(request.keys); ++sample) ids.push_back(first + sample);
  }
  return ids;
}

std::vector<Rollout> Engine::generate(std::span<const Tokens> prompts, const SamplingSettings& sampling,
                                      std::int64_t seed) {
  const std::vector<SampleId> ids = submit(prompts, sampling, seed);
  std::vector<Rollout> rollouts;
  try {
    for (const SampleId id : ids) rollouts.push_back(sampler_.complete(id));
  } catch (...) {
    for (const SampleId id : ids) sampler_.cancel(id);
    throw;
  }
  return rollouts;
}

std::vector<Rollout> Engine::join(std::span<const Tokens> prompts,
                                  std::span<const Tokens> completions) const {
  require(prompts.size() == completions.size(), "there are ", prompts.size(), " prompts but ",
          completions.size(), " completions; give one for each");
  std::vector<Rollout> rollouts(prompts.size());
  for (std::size_t index = 0; index < prompts.size(); ++index) {
    sampler_.check_prompt(prompts[index], concat("prompt ", index));
    model_.config.check_tokens(completions[index], concat("completion ", index));
    Tokens& tokens = rollouts[index].tokens = prompts[index];
    tokens.insert(tokens.end(), completions[index].begin(), completions[index].end());
    require(std::ssize(tokens) <= model_.config.max_positions, "prompt and completion ", index, " have ",
            tokens.size(), " tokens, beyond the model's context of ", model_.config.max_positions);
    rollouts[index].records.resize(completions[index].size());
  }
  return rollouts;
}

std::vector<std::vector<float>> Engine::score(std::span<const Tokens> prompts,
                                              std::span<const Tokens> completions, double temperature) {
  check(SamplingSettings{.temperature = temperature});
  const std::vector<Rollout> rollouts = join(prompts, completions);
  std::vector<std::vector<float>> log_probs;
  for (Scores& scores : scorer().score(addresses_of(rollouts), temperature)) {
    log_probs.push_back(std::move(scores.log_probs));
  }
  return log_probs;
}

void Engine::save_model(const std::filesystem::path& folder) {
  const MasterStream masters = std::bind_front(&Optimizer::stream_masters, &optimizer());
  if (model_.has_adapters()) return write_peft_folder(folder, *backend_, model_, masters);
  write_model_folder(folder, *backend_, model_, masters);
}

}  // namespace halfbyte
