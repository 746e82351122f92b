#include "sampler/sampler.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr Index kMaxPages = (Index{1} << 30) / kPageTokens;

Index head_rows(const EngineSettings& settings) {
  return std::max(settings.max_sequences + Scheduler::kMaxFollowers, Sampler::decode_rows(settings));
}

Activations::Sizes sizes_for(const Model& model, const EngineSettings& settings, const CacheDemand& demand,
                             Index pages) {
  const Index rows = std::min<Index>(settings.prefill_tokens, pages * kPageTokens);
  return {.rows = rows,
          .cache_slots = pages * kPageTokens,
          .cache = {model.cache, demand, settings.max_sequences, settings.prefill_tokens},
          .draft_rows = settings.draft_tokens > 0 ? Sampler::decode_rows(settings) : 0};
}

RandomKey fresh_key() {
  static std::atomic<std::uint64_t> count = 0;
  return RandomKey(++count);
}

}  // namespace

Sampler::Sampler(Backend& backend, const Model& model, const Weights& weights, const EngineSettings& settings,
                 Index kv_room, const CacheDemand& demand, PhaseMemory* shared)
    : backend_(backend),
      model_(model),
      weights_(weights),
      settings_(settings),
      most_pages_(kv_room / kPageTokens),
      demand_(demand),
      drawable_(model.config.vocabulary),
      end_tokens_(model.config.end_tokens),
      drafter_(model, backend.is_gpu(), settings.draft_tokens > 0 ? decode_rows(settings) : 0),
      shared_(shared) {
  refresh(KvOnUpdate::kKeep);
}

int Sampler::decode_rows(const EngineSettings& settings) {
  constexpr int kMostDraftRows = 256;
  return std::min(
      settings.prefill_tokens,
      settings.max_sequences + std::min(settings.max_sequences * settings.draft_tokens, kMostDraftRows));
}

Index Sampler::measure(const Model& model, const EngineSettings& settings, const CacheDemand& demand,
                       Index pages) {
  return Arena::measure([&](Arena& arena) {
    const Activations activations(arena, model, sizes_for(model, settings, demand, pages));
    const HeadBuffers head(arena, model, head_rows(settings), false);
  });
}

void Sampler::limit_cache(Index tokens, const CacheDemand& demand) {
  most_pages_ = tokens / kPageTokens;
  const bool has_states = model_.cache.recurrent_floats() > 0 || model_.cache.window() > 0;
  if (std::exchange(demand_, demand) == demand || !has_states) return;
  granted_ = {};
  if (shared_ == nullptr) wanted_pages_ = 0;
}

void Sampler::set_vocabulary(int size, const Tokens& end_tokens) {
  require(size > 0, "the vocabulary must have at least one token");
  settle();
  drawable_ = std::min(size, model_.config.vocabulary);
  end_tokens_ = model_.config.end_tokens;
  end_tokens_.insert(end_tokens_.end(), end_tokens.begin(), end_tokens.end());
  layout_key_ = fresh_key();
}

void Sampler::set_token_texts(TokenTexts texts) {
  settle();
  token_texts_ = std::move(texts);
}

void Sampler::record_routes() {
  settle();
  if (std::exchange(records_routes_, true) || scheduler_.limits().pages == 0) return;
  allocate(scheduler_.limits().pages);  // The pages so far have no routes.
}

void Sampler::lay_out(Arena& arena, const Scheduler::Limits& limits) {
  activations_ = Activations(arena, model_, sizes_for(model_, settings_, demand_, limits.pages));
  head_ = HeadBuffers(arena, model_, head_rows(settings_), false);
}

void Sampler::reserve(Index sequences, Index length) {
  settle();
  const Index needed = ceil_div(std::min<Index>(length, model_.config.max_positions), kPageTokens);
  const Index each = sizes_for(model_, settings_, demand_, 0).cache.pages_for(needed * kPageTokens);
  const Index wanted = settings_.kv_tokens > 0 ? ceil_div(settings_.kv_tokens, kPageTokens)
                                               : std::min<Index>(sequences, settings_.max_sequences) * each;
  require(wanted >= needed, "a sequence may reach ", length, " tokens, but engine.kv_tokens is ",
          settings_.kv_tokens, "; raise it, or lower the length limit");
  if (shared_ != nullptr) {
    wanted_pages_ = std::max(wanted_pages_, wanted);
    needed_pages_ = std::max(scheduler_.active() > 0 ? needed_pages_ : 0, needed);
    return take_shared_memory();
  }
  if (wanted <= wanted_pages_ && needed <= scheduler_.limits().pages) return;
  const Index pages =
      settings_.kv_tokens > 0 ? wanted : std::clamp(most_pages_, needed, std::max(wanted, wanted_pages_));
  wanted_pages_ = 0;
  allocate(std::min(pages, kMaxPages));
  wanted_pages_ = wanted;
}

/// The cache is as large as the trainer lets it be, and starts afresh if the trainer has been in it.
void Sampler::take_shared_memory() {
  const std::pair request(wanted_pages_, shared_->room_for_sampling());
  if (request != granted_) {
    const auto fits = [&](Index pages) {
      return measure(model_, settings_, demand_, pages) <= request.second;
    };
    const auto counts = std::views::iota(Index{1}, std::min(wanted_pages_, kMaxPages) + 1);
    granted_ = {};
    allocate(std::ranges::partition_point(counts, fits) - counts.begin());
    granted_ = request;
  }
  require(scheduler_.limits().pages >= needed_pages_, "a sequence may reach ", needed_pages_ * kPageTokens,
          " tokens, and the KV cache has room for ", scheduler_.limits().pages * kPageTokens,
          "; lower the length limit, or plan for it with sampling.max_tokens");
  if (!shared_->start_sampling(arena_.bytes())) scheduler_.reset(scheduler_.limits());
}

void Sampler::allocate(Index pages) {
  const Activations::Sizes sizes = sizes_for(model_, settings_, demand_, pages);
  const Scheduler::Limits limits{.pages = static_cast<int>(pages),
                                 .sequences = settings_.max_sequences,
                                 .rows = static_cast<int>(sizes.rows),
                                 .prefix_cache = settings_.prefix_cache,
                                 .states = static_cast<int>(sizes.cache.states(pages)),
                                 .ring_pages = sizes.cache.ring_pages(),
                                 .span_rows = sizes.cache.span_rows()};
  scheduler_.reset({});  // Stays so if the allocation fails.
  const auto layout = [&](Arena& arena) { lay_out(arena, limits); };
  if (shared_ != nullptr) {
    arena_.place(shared_->for_sampling(Arena::measure(layout)), layout);
  } else {
    arena_.build(backend_, layout, "the sampler",
                 "lower the length limit, engine.kv_tokens, engine.max_sequences or engine.prefill_tokens");
  }
  scheduler_.reset(limits);
  slot_routes_.resize(records_routes_ ? pages * kPageTokens * model_.config.routes_per_token() : 0);
  layout_key_ = fresh_key();
}

void Sampler::check_prompt(const Tokens& prompt, const std::string& name) const {
  halfbyte::check_prompt(model_.config, prompt, name);
}

SampleId Sampler::submit(const Request& request) {
  check_prompt(request.prompt, "the prompt");
  check_stops(model_.config, request.sampling);
  require(request.sampling.stop.empty() || !token_texts_.bytes.empty(),
          "sampling.stop needs the model's tokenizer; without one, use sampling.stop_token_ids");
  reserve(1, std::ssize(request.prompt) + request.sampling.max_tokens);
  const SampleId first_id = next_id_;
  const auto ngrams = settings_.draft_tokens > 0 ? std::make_shared<NgramIndex>(request.prompt) : nullptr;
  const auto make = [&](std::size_t sample) {
    Sequence sequence{next_id_++, request.keys[sample], request.sampling, {request.prompt, {}, {}}};
    sequence.ngrams = ngrams;
    if (!request.limits.empty()) sequence.sampling.max_tokens = request.limits[sample];
    return sequence;
  };
  for (std::size_t sample = 0; sample < request.keys.size();) {
    Sequence leader = make(sample++);
    while (sample < request.keys.size() && leader.followers.size() < Scheduler::kMaxFollowers) {
      leader.followers.push_back(make(sample++));
    }
    if (request.urgent) {
      scheduler_.add_first(std::move(leader));
    } else {
      scheduler_.add(std::move(leader));
    }
  }
  return first_id;
}

void Sampler::cancel(SampleId id) {
  settle();
  if (finished_.erase(id) == 0) scheduler_.cancel(id);
}

void Sampler::refresh(KvOnUpdate policy) {
  settle();
  scheduler_.set_version(weights_.version(), policy == KvOnUpdate::kRecompute);
}

Index Sampler::step() {
  if (settled_failure_) std::rethrow_exception(std::exchange(settled_failure_, nullptr));
  start_step();
  return finish() + std::exchange(settled_tokens_, 0);
}

void Sampler::settle() {
  if (in_flight_ == nullptr) return;
  try {
    settled_tokens_ += finish();
  } catch (...) {
    settled_failure_ = std::current_exception();
  }
}

void Sampler::start_step() {
  if (in_flight_ != nullptr || settled_failure_ || scheduler_.active() == 0) return;
  if (shared_ != nullptr) take_shared_memory();
  const Schedule& schedule = scheduler_.schedule();
  ensure(!schedule.batch.spans.empty(), "the sampler has work, but can schedule none of it");
  if (settings_.draft_tokens > 0 && schedule.is_decode()) add_drafts(schedule);
  enqueue(schedule);
  in_flight_ = &schedule;
  flight_version_ = weights_.version();
}

Index Sampler::finish() {
  draws_.clear();
  if (in_flight_ == nullptr) return 0;
  const Schedule& schedule = *std::exchange(in_flight_, nullptr);
  const bool is_overwritten = shared_ != nullptr && !shared_->is_sampling();
  if (is_overwritten) {
    scheduler_.reset(scheduler_.limits());
    return 0;
  }
  results_.resize(queries_.size());
  download<HeadResult>(backend_, results_, head_.results);
  if (records_routes_) store_routes(schedule);
  for (const HeadResult& result : results_) {
    if (!std::isfinite(result.log_prob)) {
      scheduler_.reset(scheduler_.limits());
      refuse("the model's logits are NaN or Inf at weight version ", flight_version_,
             "; check the checkpoint, or lower the learning rate or raise the temperature");
    }
  }
  scheduler_.advance();
  // A sequence's further rows follow its first, and each counts if the row before it drew its token.
  bool is_kept = true;
  std::vector<bool> is_accepted(results_.size());
  for (Index row = 0; row < std::ssize(results_); ++row) {
    const bool is_drafted = row > 0 && schedule.drawing[row] == schedule.drawing[row - 1];
    if (is_drafted) {
      is_kept = is_kept && results_[row - 1].token == schedule.batch.tokens[row];
      if (!is_kept) continue;
      scheduler_.accept_draft(*schedule.drawing[row]);
      is_accepted[row] = true;
    }
    is_kept = append(*schedule.drawing[row], row);
  }
  if (activations_.states && std::ranges::count(is_accepted, true) > 0)
    update_states(schedule.batch, is_accepted);
  return std::ssize(draws_);
}

/// A recurrent state cannot be wound back, so drafted rows enter it only now that they have been accepted.
void Sampler::update_states(const Batch& batch, const std::vector<bool>& is_accepted) {
  Batch again = batch;
  again.spans.clear();
  for (const Span& span : batch.spans) {
    for (int row = 0; row < span.rows; ++row) {
      const int state = is_accepted[span.first_row + row] ? span.state : -1;
      if (row == 0 || again.spans.back().state != state)
        again.spans.push_back({span.first_row + row, 0, span.start + row, span.page_table, -1, state});
      ++again.spans.back().rows;
    }
  }
  accept_drafts({backend_, model_, weights_, activations_,
                 backend_.stage(again, model_.config.attention_shape()), nullptr, true});
}

void Sampler::add_drafts(const Schedule& schedule) {
  std::vector<Drafter::Candidate> candidates;
  for (const Sequence* sequence : schedule.drawing) {
    const int left =
        std::min(sequence->sampling.max_tokens - static_cast<int>(sequence->rollout.records.size()),
                 model_.config.max_positions - sequence->length());
    candidates.push_back({sequence->ngrams.get(), sequence->rollout.tokens,
                          std::min({settings_.draft_tokens, left - 1, Scheduler::draft_room(*sequence)})});
  }
  if (const std::vector<Tokens> drafts = drafter_.draft(candidates, settings_.max_sequences); !drafts.empty())
    scheduler_.add_drafts(drafts);
}

void Sampler::make_copies(const Schedule& schedule) {
  const CacheLayout& layout = activations_.sizes.cache;
  const int ring = layout.ring_pages();
  std::vector<PageCopy> ring_copies;
  for (const StateCopy& copy : schedule.state_copies)
    ring_copies.push_back({copy.from * ring, copy.to * ring, ring * kPageTokens});
  for (std::size_t index = 0; const LayerCacheSpec& layer : model_.cache.layers) {
    const KvStore& kv = activations_.layers[index++].kv;
    if (!layer.delta) backend_.run(CopyPages{kv, layout.is_in_ring(layer) ? ring_copies : schedule.copies});
  }
  const Tensor& states = activations_.states;
  for (const StateCopy& copy : schedule.state_copies) {
    if (states)
      backend_.copy(states.row<float>(copy.to), states.row<float>(copy.from), states.top(1).bytes());
  }
}

void Sampler::enqueue(const Schedule& schedule) {
  const Batch& batch = schedule.batch;
  make_copies(schedule);
  queries_.clear();
  for (std::size_t row = 0, ahead = 0; row < schedule.drawing.size(); ++row) {
    const Sequence* sequence = schedule.drawing[row];
    ahead = row > 0 && sequence == schedule.drawing[row - 1] ? ahead + 1 : 0;
    queries_.push_back({.temperature = static_cast<float>(sequence->sampling.temperature),
                        .top_p = static_cast<float>(sequence->sampling.top_p),
                        .top_k = sequence->sampling.top_k,
                        .uniform = sequence->key.child(sequence->length() + ahead).uniform()});
  }
  upload<HeadQuery>(backend_, head_.queries, queries_);
  const bool has_drafts = activations_.states && std::ranges::any_of(batch.spans, &Span::drafted);
  const Pass pass{
      backend_, model_,    weights_, activations_, backend_.stage(batch, model_.config.attention_shape()),
      nullptr,  has_drafts};
  const auto work = [&] {
    forward(pass);
    if (!queries_.empty()) head_forward(pass, head_, pass.batch.head_rows, drawable_);
  };
  if (schedule.is_decode()) {
    backend_.replay(layout_key_.child(2 * batch.tokens.size() + (has_drafts ? 1 : 0)).bits(), work);
  } else {
    work();
  }
  drafter_.learn();
}

void Sampler::store_routes(const Schedule& schedule) {
  const Batch& batch = schedule.batch;
  const Index width = model_.config.routes_per_token();
  const auto at_slot = [&](Index slot) { return slot_routes_.begin() + slot * width; };
  for (const PageCopy& copy : schedule.copies) {
    std::copy_n(at_slot(Index{copy.from} * kPageTokens), copy.tokens * width,
                at_slot(Index{copy.to} * kPageTokens));
  }
  Index column = 0;
  for (const LayerActivations& layer : activations_.layers) {
    if (!layer.chosen) continue;
    const Index top_k = layer.chosen.cols;
    std::vector<std::int32_t> chosen(batch.tokens.size() * top_k);
    download<std::int32_t>(backend_, chosen, layer.chosen.data);
    for (const Span& span : batch.spans) {
      for (int row = 0; row < span.rows; ++row) {
        std::copy_n(chosen.begin() + (span.first_row + row) * top_k, top_k,
                    at_slot(slot_of(span, batch.pages.data(), span.start + row)) + column);
      }
    }
    column += top_k;
  }
}

/// A token keeps the routes that it first had, though newer weights may compute it again.
void Sampler::keep_routes(Sequence& sequence) const {
  const Index width = model_.config.routes_per_token();
  std::vector<std::int16_t>& kept = sequence.rollout.routes;
  for (; sequence.routed < sequence.computed; ++sequence.routed) {
    const auto routes =
        slot_routes_.begin() + slot_of({.page_table = 0}, sequence.pages.data(), sequence.routed) * width;
    if (sequence.routed * width == std::ssize(kept)) {
      kept.insert(kept.end(), routes, routes + width);
    } else if (!std::equal(routes, routes + width, kept.begin() + sequence.routed * width)) {
      sequence.is_rerouted = true;
    }
  }
}

bool Sampler::append(Sequence& sequence, Index row) {
  const HeadResult& result = results_[row];
  Rollout& rollout = sequence.rollout;
  draws_.push_back({sequence.id, result, row});
  if (sequence.ngrams) drafter_.observe(sequence.ngrams, rollout.tokens, result.token);
  if (records_routes_) keep_routes(sequence);
  rollout.tokens.push_back(result.token);
  rollout.records.push_back({result.log_prob, flight_version_,
                             sequence.is_rerouted ? kUncheckable : sequence.context_version, true,
                             result.entropy});
  const bool has_ended =
      (!sequence.sampling.ignore_eos && std::ranges::count(end_tokens_, result.token) > 0) ||
      reaches_stop(sequence.sampling, token_texts_, rollout.response());
  const bool has_room = std::ssize(rollout.records) < sequence.sampling.max_tokens &&
                        sequence.length() < model_.config.max_positions;
  if (!has_ended && has_room) return true;
  rollout.finish = has_ended ? Finish::kEndToken : Finish::kLength;
  finished_.emplace(sequence.id, std::move(rollout));
  scheduler_.retire(sequence);
  return false;
}

std::optional<Rollout> Sampler::take(SampleId id) {
  auto node = finished_.extract(id);
  return node.empty() ? std::nullopt : std::optional(std::move(node.mapped()));
}

Rollout Sampler::complete(SampleId id) {
  while (!finished_.contains(id)) {
    ensure(scheduler_.active() > 0, "sample ", id, " is not in the sampler");
    step();
  }
  return std::move(finished_.extract(id).mapped());
}

}  // namespace halfbyte
