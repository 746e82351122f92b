#include "engine/plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "backend/open.h"
#include "core/check.h"
#include "engine/fit.h"
#include "engine/leanness.h"
#include "engine/weight_sizes.h"
#include "sampler/sampler.h"
#include "settings/checks.h"
#include "trainer/scorer.h"

namespace halfbyte {
namespace {

constexpr Index kGib = Index{1} << 30;
/// The CUDA context, the kernels' code and the allocator's slack.
constexpr Index kRuntimeBytes = kGib;
/// The back end's scratch, unless backward widens a larger matrix in it.
constexpr Index kLeastScratchBytes = kGib / 2;
/// The sampler records a step for each size of batch, up to a limit. Each takes about this much for a layer.
constexpr Index kGraphBytes = 64 << 10;
/// The GPU's page tables have an entry of 8 bytes for each 4 KiB of host memory.
constexpr Index kHostBytesPerTableByte = 512;
/// The host keeps this much for the process itself, the data and the reward workers.
constexpr Index kHostReserve = 3 * kGib;

/// The working memory that a plan sets aside before it places the optimizer's state.
struct Headroom {
  double kv_share;  ///< Of the device.
  int gpu_batch;    ///< Tokens in a micro-batch, as is the next.
  int cpu_batch;
  bool is_beyond_borrowed =
      false;  ///< Whether that share comes on top of what the cache borrows from training.
  bool has_one_steps_sequences =
      false;  ///< Samples no more at once than a step has, so it records fewer graphs.
};

/// From most to least. A plan takes leaner state before it takes less headroom.
constexpr std::array kHeadrooms = {Headroom{0.2, 16384, 1024, true}, Headroom{0.2, 16384, 1024},
                                   Headroom{0.1, 8192, 1024}, Headroom{0, 2048, 256, false, true}};
constexpr int kGpuPrefillTokens = 8192;
constexpr int kCpuPrefillTokens = 512;
/// A GPU does about this many FLOPs while an update takes one byte of state over the host link and back.
constexpr double kFlopsPerOffloadedByte = 15e3;
/// Of the tokens that a step may have, the share that is taken to go through backward.
constexpr double kTrainedShare = 0.25;

const char* class_of(const Parameter& parameter) {
  switch (parameter.role) {
    case Role::kExpert:
      return parameter.experts > 1 ? "experts" : "MLPs";
    case Role::kSharedExpert:
      return "shared experts";
    case Role::kAdapter:
      return "adapters";
    case Role::kAttention:
      return "attention";
    case Role::kEmbedding:
    case Role::kHead:
      return "embedding and head";
    default:
      return "routers, norms and biases";
  }
}

std::string describe_bulk(const StateLayout& layout, Leanness lean) {
  const char* masters = lean.masters ? "24-bit" : "fp32";
  if (layout.kind == OptimizerKind::kSgd) return masters;
  return concat(masters, ", ", lean.first_moment ? "mxfp8" : "fp32", ", ",
                lean.second_moment ? "factored" : "fp32");
}

/// One choice of headroom and state, which may not fit.
class Attempt {
 public:
  Attempt(const Model& model, const Model& trainer, const Settings& settings, Purpose purpose,
          const Capacity& capacity, int longest_prompt, std::optional<Rank> rank, bool shares)
      : model_(model),
        trainer_(trainer),
        settings_(settings),
        trains_(purpose == Purpose::kTraining),
        serves_(purpose == Purpose::kServing),
        samples_(!rank),
        shares_(shares),
        longest_(std::min<Index>(Index{longest_prompt} + settings.sampling.max_tokens,
                                 model.config.max_positions)),
        rollouts_(Index{settings.rl.prompts} * settings.rl.group),
        plan_{.capacity = capacity,
              .state = {settings.optimizer.kind},
              .engine = settings.engine,
              .lines = {}} {
    if (rank) plan_.state.shard(model.parameters, *rank);
    // Drafts change which step draws a token. That shows in its bits only if the weights change between
    // steps, or if batch mates share a scale.
    if (settings.rl.max_staleness > 0 ||
        model.precision.activation_quantizer(settings.recipe.format).scope == Scope::kTensor)
      plan_.engine.draft_tokens = 0;
    sequences_ = std::min<Index>(rollouts_ * (settings.rl.max_staleness + 1), settings.engine.max_sequences);
    plan_.cache_demand = {trains_ ? sequences_ : 0, longest_};
  }

  /// Takes the least that `headroom` allows, and moves state to the host until the device has room.
  void take_least(const Headroom& headroom, Leanness leanness) {
    const bool is_gpu = plan_.capacity.is_gpu;
    EngineSettings& engine = plan_.engine;
    const int batch = is_gpu ? headroom.gpu_batch : headroom.cpu_batch;
    if (engine.micro_batch_tokens == 0) engine.micro_batch_tokens = batch;
    if (engine.prefill_tokens == 0)
      engine.prefill_tokens = std::min(batch, is_gpu ? kGpuPrefillTokens : kCpuPrefillTokens);
    if (engine.recompute == Recompute::kAuto) engine.recompute = Recompute::kLayers;
    if (trains_ && headroom.has_one_steps_sequences) engine.max_sequences = static_cast<int>(sequences_);
    cache_ = {model_.cache, plan_.cache_demand, engine.max_sequences, engine.prefill_tokens};
    wanted_kv_ = engine.kv_tokens > 0 ? round_up(engine.kv_tokens, kPageTokens)
                                      : sequences_ * cache_.pages_for(longest_) * kPageTokens;
    plan_.state.leanness = leanness;
    const Index borrowed = shares_ && headroom.is_beyond_borrowed
                               ? Gradients::measure(model_.parameters, plan_.state) + scorer_bytes(true)
                               : 0;
    const Index share =
        (static_cast<Index>(headroom.kv_share * static_cast<double>(plan_.capacity.device_bytes)) +
         borrowed) /
        token_bytes();
    plan_.kv_tokens = engine.kv_tokens > 0
                          ? wanted_kv_
                          : std::clamp(share / kPageTokens * kPageTokens, least_kv(), wanted_kv_);
    list();
    if (trains_ && has_host() && engine.offload != Toggle::kOff) offload();
  }

  Index device_room() const { return plan_.capacity.device_bytes - plan_.bytes(false); }
  Index host_room() const { return plan_.capacity.host_bytes - plan_.bytes(true); }
  Index shortfall() const { return std::max<Index>(-device_room(), 0) + std::max<Index>(-host_room(), 0); }

  /// Whether the plan has all that would make the run faster.
  bool is_roomy() const {
    return plan_.kv_tokens == wanted_kv_ &&
           plan_.bytes(true) == plan_.kv_tokens * (has_host() ? route_bytes() : 0) &&
           (!trains_ || settings_.engine.recompute != Recompute::kAuto ||
            plan_.engine.recompute == Recompute::kNothing);
  }

  /// Spends what is left on saved activations and on the KV cache: up to half on the first, unless they share
  /// it.
  MemoryPlan spend_the_rest() {
    if (shares_) return spend_on_both();
    keep_activations(device_room() / 2);
    // The CPU's memory has other tenants, and inference may yet be asked to score.
    const Index spare = !plan_.capacity.is_gpu ? device_room() / 2
                        : trains_              ? device_room()
                                               : device_room() / 10 * 9;
    plan_.kv_room = plan_.kv_tokens + std::max<Index>(spare - cache_.rounding_bytes(), 0) / token_bytes() /
                                          kPageTokens * kPageTokens;
    plan_.kv_tokens = std::min(wanted_kv_, plan_.kv_room);
    plan_.activations = scorer_sizes(trains_);
    list();
    return plan_;
  }

  [[noreturn]] void refuse_with_advice(bool sgd_helps, const std::string& remedy) const {
    const OptimizerSettings& optimizer = settings_.optimizer;
    const EngineSettings& engine = settings_.engine;
    std::string advice;
    const auto suggest = [&](bool applies, const char* text) { advice += applies ? concat(text, "; ") : ""; };
    suggest(engine.device_memory_gib > 0 || engine.host_memory_gib > 0,
            "raise engine.device_memory_gib or engine.host_memory_gib");
    suggest(!is_quantized(settings_.recipe.format), "use the nvfp4 recipe");
    suggest(engine.kv_tokens > 0, "lower engine.kv_tokens");
    if (trains_) {
      suggest(has_host() && engine.offload == Toggle::kOff, "allow engine.offload");
      suggest(model_.has_adapters(), "lower lora.rank, or name fewer lora.targets");
      suggest(allowed_leanness(settings_).back() != Leanness{true, true, true, true} ||
                  optimizer.leaner_gradients == Toggle::kOff,
              "leave the optimizer's lean settings on auto");
      suggest(engine.recompute != Recompute::kAuto || engine.micro_batch_tokens > 0,
              "leave engine.recompute and engine.micro_batch_tokens to the plan");
      suggest(has_reference() && (!model_.has_adapters() || !settings_.lora.adapter.empty()),
              "turn off algorithm.kl_beta and algorithm.log_kl");
      suggest(replayed_versions(settings_) > 0,
              "lower rl.max_staleness, or turn off algorithm.replay_weights");
      suggest(settings_.rl.sync_every > 1, "set rl.sync_every to 1");
      suggest(settings_.recipe.backward != BackwardMode::kDequantized, "use the dequantized backward");
      suggest(model_.trainer_differs(), "unset recipe.trainer_format");
      suggest(sgd_helps, "set optimizer.kind to sgd");
      suggest(true, "lower sampling.max_tokens");
    }
    const auto account = [&](const char* place, bool on_host, Index free) {
      return concat(show_bytes(plan_.bytes(on_host)), " of the ", place, "'s ", show_bytes(free));
    };
    refuse("the model is ", show_bytes(shortfall()), " short of memory: the leanest plan takes ",
           account(plan_.capacity.is_gpu ? "GPU" : "machine", false, plan_.capacity.device_bytes),
           plan_.bytes(true) > 0 ? " and " + account("host", true, plan_.capacity.host_bytes) : "",
           ". What would help: ", advice, "use a smaller model or a larger machine",
           remedy.empty() ? "" : ".", remedy);
  }

 private:
  /// Whether the host's memory is another pool than the device's.
  bool has_host() const { return plan_.capacity.is_gpu && !plan_.capacity.is_integrated; }

  void keep_activations(Index kept_free) {
    if (!trains_ || settings_.engine.recompute != Recompute::kAuto) return;
    for (const Recompute level : {Recompute::kNothing, Recompute::kInputs, Recompute::kLayers}) {
      plan_.engine.recompute = level;
      list();
      if (device_room() >= kept_free) break;
    }
  }

  /// Moves more state to the host, if that costs an update less than a step's second forward pass does.
  void offload_to_keep_activations() {
    if (!has_host() || settings_.engine.offload != Toggle::kAuto ||
        settings_.engine.recompute != Recompute::kAuto || plan_.engine.recompute != Recompute::kLayers)
      return;
    double flops = 0;
    for (const Parameter& parameter : model_.parameters.all) {
      if (parameter.layer != kNoLayer)
        flops += 2 * static_cast<double>(parameter.rows * parameter.cols * parameter.active_experts);
    }
    flops *= kTrainedShare * static_cast<double>(rollouts_ * longest_);
    const MemoryPlan before = plan_;
    plan_.engine.recompute = Recompute::kInputs;
    plan_.state.on_host.assign(model_.parameters.size(), false);
    list();
    offload();
    const auto moved = static_cast<double>(plan_.bytes(true) - before.bytes(true));
    if (shortfall() > 0 || moved * kFlopsPerOffloadedByte * settings_.algorithm.updates_per_batch > flops)
      plan_ = before;
  }

  MemoryPlan spend_on_both() {
    const Index kept_free = plan_.capacity.is_gpu ? 0 : device_room() / 2;
    keep_activations(kept_free);
    offload_to_keep_activations();
    const Index unused = plan_.shared_bytes - sampler_bytes(plan_.kv_tokens);
    const Index spare = device_room() - kept_free + unused;
    plan_.kv_tokens =
        std::min(wanted_kv_, plan_.kv_tokens + spare / token_bytes() / kPageTokens * kPageTokens);
    for (list(); device_room() < kept_free && plan_.kv_tokens > least_kv(); list())
      plan_.kv_tokens -= kPageTokens;
    plan_.kv_room = plan_.kv_tokens;
    plan_.activations =
        Scorer::filling(trainer_, plan_.engine, plan_.capacity.is_gpu, scorer_sizes(true),
                        plan_.shared_bytes - Gradients::measure(model_.parameters, plan_.state));
    return plan_;
  }

  std::string_view kv_precision(std::string_view plain) const {
    return settings_.recipe.kv_format == KvFormat::kInt8 ? name_of(KvFormat::kInt8) : plain;
  }
  Index least_kv() const { return trains_ ? round_up(longest_, kPageTokens) : kPageTokens; }
  Index sampler_bytes(Index kv_tokens) const {
    return Sampler::measure(model_, plan_.engine, plan_.cache_demand, kv_tokens / kPageTokens);
  }
  Activations::Sizes scorer_sizes(bool for_backward) const {
    return Scorer::sizes_for(plan_.engine, for_backward, for_backward && settings_.algorithm.replay_routes,
                             rollouts_ * longest_, longest_);
  }
  Index scorer_bytes(bool for_backward) const {
    return Scorer::measure(trainer_, plan_.engine, plan_.capacity.is_gpu, scorer_sizes(for_backward));
  }

  /// Lists what sampling takes beyond the memory that it borrows. A pending gradient leaves room for one
  /// sequence.
  void list_shared(std::string_view plain) {
    const Index gradients = Gradients::measure(model_.parameters, plan_.state);
    const Index training = gradients + scorer_bytes(true);
    plan_.shared_bytes =
        std::max({training, sampler_bytes(plan_.kv_tokens), gradients + sampler_bytes(least_kv())});
    add("KV cache, beyond what it borrows from training", kv_precision(plain), plan_.shared_bytes - training);
  }

  bool has_reference() const { return settings_.algorithm.kl_beta > 0 || settings_.algorithm.log_kl; }

  Index runtime_bytes() const {
    const Index graphs =
        samples_ ? std::min<Index>(
                       plan_.engine.max_sequences +
                           std::max(Sampler::decode_rows(plan_.engine) - plan_.engine.max_sequences, 0) /
                               Drafter::kRowMultiple,
                       Backend::kMostReplays)
                 : 0;
    // Adapters add a kernel to each product.
    const Index graph_bytes = model_.has_adapters() ? kGraphBytes * 4 / 3 : kGraphBytes;
    return kRuntimeBytes + scratch_bytes() + graphs * model_.config.depth() * graph_bytes +
           plan_.bytes(true) / kHostBytesPerTableByte;
  }

  /// A GPU's backward widens a quantized matrix to BF16: a few experts at a time, or a dense one whole.
  Index scratch_bytes() const {
    Index most = kLeastScratchBytes;
    for (ParameterId id = 0; id < model_.parameters.size() && trains_; ++id) {
      const Parameter& parameter = model_.parameters[id];
      if (is_quantized(trainer_.precision.format(id)))
        most = std::max(most, parameter.rows * parameter.cols * size_of(DType::kBf16));
    }
    return most;
  }

  /// Weights that do not train load before all else is allocated, a matrix at a time and in FP32.
  Index loading_bytes() const {
    Index most = 0;
    for (const Parameter& parameter : model_.parameters.all) {
      if (!parameter.is_trainable || !trains_)
        most = std::max(most, parameter.rows * parameter.cols * size_of(DType::kF32));
    }
    return most;
  }

  /// The sampler keeps each cached token's routes in host memory.
  Index route_bytes() const {
    return trains_ && settings_.algorithm.replay_routes
               ? model_.config.routes_per_token() * Index{sizeof(std::int16_t)}
               : 0;
  }

  /// What one more cached token takes of the device.
  Index token_bytes() const { return cache_.token_bytes() + (has_host() ? 0 : route_bytes()); }

  /// The experts go first: they are the most bytes for each use.
  void offload() {
    const ParameterTable& table = model_.parameters;
    std::vector<ParameterId> order(table.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_partition(
        order, [&](ParameterId id) { return table[id].role == Role::kExpert || table[id].experts > 1; });
    plan_.state.on_host.assign(table.size(), false);
    const bool is_forced = settings_.engine.offload == Toggle::kOn;
    Index needed = -device_room();
    Index room = host_room();
    for (const ParameterId id : order) {
      const Index bytes = measure_state(table[id], plan_.state).bulk;
      if (!plan_.state.owns(id) || !table[id].is_trainable) continue;
      if (!StateLayout::can_offload(table[id]) || (!is_forced && (needed <= 0 || bytes > room))) continue;
      plan_.state.on_host[id] = true;
      needed -= bytes - ceil_div(bytes, kHostBytesPerTableByte);
      room -= bytes;
    }
    list();
  }

  void add(const std::string& name, std::string_view precision, Index bytes, bool is_on_host = false) {
    is_on_host &= has_host();
    const auto same = std::ranges::find_if(plan_.lines, [&](const PlanLine& line) {
      return line.name == name && line.precision == precision && line.is_on_host == is_on_host;
    });
    if (same != plan_.lines.end()) {
      same->bytes += bytes;
    } else if (bytes > 0) {
      plan_.lines.push_back({name, std::string(precision), is_on_host, bytes});
    }
  }

  void list() {
    const ParameterTable& table = model_.parameters;
    const bool is_gpu = plan_.capacity.is_gpu;
    const std::string_view plain = model_.precision.activation_type() == DType::kF32 ? "fp32" : "bf16";
    plan_.lines.clear();
    Index spare = 0;
    for (ParameterId id = 0; id < table.size(); ++id) {
      const Format format = model_.precision.format(id);
      add(concat("weights: ", class_of(table[id])), name_of(format), published_bytes(table[id], format));
      spare += table[id].is_trainable ? published_bytes(table[id], format) : 0;
    }
    add("room for publishing", "", Weights::measure_staging(model_));
    add("weights that a reload reads into", "", serves_ ? spare + Weights::measure_staging(model_) : 0);
    const Index loaded = plan_.bytes(false);
    if (trains_) list_training(plain);
    if (shares_) {
      list_shared(plain);
    } else if (samples_) {
      const Index cache = cache_.bytes(plan_.kv_tokens / kPageTokens);
      add("sampler's activations", plain, sampler_bytes(plan_.kv_tokens) - cache);
      add("KV cache", kv_precision(plain), cache);
    }
    add("routes to replay", "", samples_ ? plan_.kv_tokens * route_bytes() : 0, is_gpu);
    add("room for loading, beyond what is free until then", "",
        loading_bytes() - (plan_.bytes(false) - loaded));
    add("CUDA context and scratch", "", is_gpu ? runtime_bytes() : 0);
  }

  void list_training(std::string_view plain) {
    const bool has_two_copies = sampler_has_own_weights(model_, settings_);
    const int replayed = replayed_versions(settings_);
    add("room for publishing", "",
        (replayed + (has_two_copies ? 1 : 0)) * Weights::measure_staging(trainer_));
    const ParameterTable& table = model_.parameters;
    for (ParameterId id = 0; id < table.size(); ++id) {
      const Parameter& parameter = table[id];
      const Index unquantized = published_bytes(parameter, plain == "fp32" ? Format::kFp32 : Format::kBf16);
      add("weights for backward", plain, trainer_.precision.has_backward_copy(id) ? unquantized : 0);
      const bool is_in_reference =
          parameter.is_trainable && (!model_.has_adapters() || !settings_.lora.adapter.empty());
      add("weights of the KL reference", plain, has_reference() && is_in_reference ? unquantized : 0);
      add(model_.trainer_differs() ? "weights of the trainer" : "weights of the lagging sampler", "",
          has_two_copies && !can_borrow(model_, trainer_, id)
              ? published_bytes(parameter, trainer_.precision.format(id))
              : 0);
      add("weights of older versions, to replay", "",
          parameter.is_trainable ? replayed * published_bytes(parameter, trainer_.precision.format(id)) : 0);
      const Leanness lean = plan_.state.leanness_of(parameter);
      const StateBytes bytes = measure_state(parameter, plan_.state);
      const char* group = parameter.role == Role::kExpert || parameter.role == Role::kAdapter
                              ? class_of(parameter)
                              : "the rest";
      add(concat("gradients: ", group),
          lean.int8_gradients ? "int8"
          : lean.gradients    ? "bf16"
                              : "fp32",
          bytes.gradient);
      if (!plan_.state.owns(id) || !parameter.is_trainable) continue;
      const Index rounding = Arena::measure([&](Arena& arena) {
        if (parameter.is_calibrated) take_rounding(arena, parameter, parameter.experts);
      });
      add("copy of what the samplers were last sent", "",
          samples_ ? 0 : published_bytes(parameter, model_.precision.format(id)), plan_.capacity.is_gpu);
      add(concat(plan_.state.kind == OptimizerKind::kSgd ? "masters: " : "masters and moments: ", group),
          describe_bulk(plan_.state, lean), bytes.bulk - rounding, plan_.state.is_on_host(id));
      add("calibrated rounding", "", rounding, plan_.state.is_on_host(id));
      add("moments' scales and factors", "", lean.first_moment || lean.second_moment ? bytes.small : 0);
    }
    Arena unplaced;
    add("room for one gradient", "bf16", Gradients(unplaced, table.all, plan_.state).buffer_bytes);
    add("trainer's activations", plain,
        scorer_bytes(true) + (has_reference() && !shares_ ? scorer_bytes(false) : 0));
  }

  const Model& model_;
  const Model& trainer_;
  const Settings& settings_;
  bool trains_;
  bool serves_;
  bool samples_;
  bool shares_;
  Index longest_;
  Index rollouts_;
  Index sequences_ = 0;  ///< The most that training samples at once.
  CacheLayout cache_;
  Index wanted_kv_ = 0;
  MemoryPlan plan_;
};

/// The weights, and a byte for each gradient: a bound that spares a hopeless case the search.
Index least_device_bytes(const Model& model, Purpose purpose) {
  Index bytes = weight_bytes(model);
  for (const Parameter& parameter : model.parameters.all)
    bytes += purpose == Purpose::kTraining && parameter.is_trainable ? parameter.size() : 0;
  return bytes;
}

/// What a plan may use of it.
Capacity usable(Capacity capacity, const EngineSettings& settings) {
  Index& host_pool = capacity.is_integrated ? capacity.device_bytes : capacity.host_bytes;
  host_pool = std::max<Index>(host_pool - kHostReserve, 0);
  return capacity.within(settings);
}

/// Sharing drops the KV cache at each update, so no rollout may be running then.
bool can_share_memory(const Settings& settings, Purpose purpose, std::optional<Rank> rank) {
  return purpose == Purpose::kTraining && !rank && settings.rl.max_staleness == 0;
}

struct Choice {
  const Headroom* headroom;
  Leanness leanness;
};

/// From the best. A cache that cannot borrow is starved by the least headroom, which is worse than any state.
std::vector<Choice> choices_in_order(const std::vector<std::vector<Leanness>>& tiers, bool can_starve) {
  std::vector<Choice> choices;
  for (const std::vector<Leanness>& tier : tiers) {
    for (const Headroom& headroom : kHeadrooms) {
      for (const Leanness leanness : tier) choices.push_back({&headroom, leanness});
    }
  }
  if (can_starve) {
    std::ranges::stable_partition(choices,
                                  [](const Choice& choice) { return choice.headroom != &kHeadrooms.back(); });
  }
  return choices;
}

}  // namespace

Capacity Capacity::of(const Backend& backend) {
  if (!backend.is_gpu()) return {false, backend.free_bytes(), 0};
  constexpr Index kContextBytes = kGib / 2;  // Already taken, and counted in every plan.
  const Index host_bytes = open_cpu_backend({.threads = 1})->free_bytes();
  // An integrated GPU's driver counts the page cache as taken, though the system would give it up.
  if (backend.is_integrated()) return {true, host_bytes + kContextBytes, 0, true};
  return {true, backend.free_bytes() + kContextBytes, host_bytes};
}

Capacity Capacity::within(const EngineSettings& settings) const {
  const auto cap = [](Index bytes, double gib) {
    return gib > 0 ? std::min(bytes, static_cast<Index>(gib * kGib)) : bytes;
  };
  return {is_gpu, cap(device_bytes, settings.device_memory_gib), cap(host_bytes, settings.host_memory_gib),
          is_integrated};
}

Index MemoryPlan::bytes(bool on_host) const {
  Index total = 0;
  for (const PlanLine& line : lines) total += line.is_on_host == on_host ? line.bytes : 0;
  return total;
}

std::optional<MemoryPlan> find_plan(const Model& model, const Settings& settings, Purpose purpose,
                                    Capacity capacity, int longest_prompt, std::optional<Rank> rank) {
  if (capacity.is_gpu) model.config.check_gpu_shapes();
  capacity = usable(capacity, settings.engine);
  const Model trainer = purpose == Purpose::kTraining ? model.for_trainer() : model;
  const auto attempt = [&](const Headroom& headroom, Leanness leanness, bool shares) {
    Attempt tried(model, trainer, settings, purpose, capacity, longest_prompt, rank, shares);
    tried.take_least(headroom, leanness);
    return tried;
  };
  const std::vector<std::vector<Leanness>> tiers = tiers_of_leanness(model, settings, rank.has_value());
  if (least_device_bytes(model, purpose) > capacity.device_bytes) return std::nullopt;
  // Sharing fixes the cache's size, so a run with room for everything goes without.
  const bool can_share = can_share_memory(settings, purpose, rank);
  if (Attempt apart = attempt(kHeadrooms.front(), tiers.front().front(), false);
      can_share && apart.shortfall() == 0) {
    if (MemoryPlan plan = apart.spend_the_rest(); apart.is_roomy()) return plan;
  }
  const bool can_starve = purpose == Purpose::kTraining && !rank && !can_share;
  for (const auto& [headroom, leanness] : choices_in_order(tiers, can_starve)) {
    if (Attempt tried = attempt(*headroom, leanness, can_share); tried.shortfall() == 0)
      return tried.spend_the_rest();
  }
  return std::nullopt;
}

MemoryPlan plan_memory(const Model& model, const Settings& settings, Purpose purpose, Capacity capacity,
                       int longest_prompt, std::optional<Rank> rank) {
  if (std::optional<MemoryPlan> plan = find_plan(model, settings, purpose, capacity, longest_prompt, rank))
    return *plan;
  const Model trainer = purpose == Purpose::kTraining ? model.for_trainer() : model;
  const auto leanest = [&](const Settings& under) {
    Attempt tried(model, trainer, under, purpose, usable(capacity, under.engine), longest_prompt, rank,
                  can_share_memory(under, purpose, rank));
    tried.take_least(kHeadrooms.back(), tiers_of_leanness(model, under, rank.has_value()).back().back());
    return tried;
  };
  Settings with_sgd = settings;
  with_sgd.optimizer.kind = OptimizerKind::kSgd;
  const Attempt tried = leanest(settings);
  tried.refuse_with_advice(leanest(with_sgd).shortfall() < tried.shortfall(),
                           advise_on_fitting(model, {settings, purpose, capacity, longest_prompt, rank}));
}

bool sampler_has_own_weights(const Model& model, const Settings& settings) {
  return model.trainer_differs() || settings.rl.sync_every > 1;
}

Model reference_model(const Model& trainer, const Settings& settings) {
  if (!trainer.has_adapters()) return Teacher::model_for(trainer.config, settings.recipe);
  return settings.lora.adapter.empty() ? Model(trainer.config, trainer.precision.recipe()) : trainer;
}

}  // namespace halfbyte
