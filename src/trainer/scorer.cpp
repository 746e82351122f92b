#include "trainer/scorer.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/check.h"

namespace halfbyte {
namespace {

/// Logits held at once. Each chunk reads and writes the head's whole gradient, so a GPU wants few of them.
constexpr Index kCpuLogits = Index{1} << 25;
constexpr Index kGpuLogits = Index{1} << 28;
/// With fewer rows, the gradient of the head's input has too few tiles for a large GPU.
constexpr Index kGpuHeadRows = 2048;
constexpr Index kRowMultiple = 128;

Index head_rows_for(const Model& model, const EngineSettings& settings, const Activations::Sizes& sizes,
                    bool is_gpu) {
  const Index rows = sizes.rows;
  const Index held = (is_gpu ? kGpuLogits : kCpuLogits) / model.config.vocabulary;
  const Index wanted = is_gpu && sizes.keep != Keep::kNothing
                           ? std::min<Index>(kGpuHeadRows, settings.micro_batch_tokens / 8)
                           : 0;
  const Index most = std::min(std::max(held, wanted), std::max<Index>(rows / 4, 1024));
  return std::clamp(most / kRowMultiple * kRowMultiple, kRowMultiple, rows);
}

Index rows_for(const EngineSettings& settings, Index total, Index longest) {
  return round_up(std::max(longest, std::min<Index>(total, settings.micro_batch_tokens)), kRowMultiple);
}

Keep keep_for(Recompute recompute, bool for_backward) {
  if (!for_backward) return Keep::kNothing;
  if (recompute == Recompute::kNothing) return Keep::kEverything;
  return recompute == Recompute::kInputs ? Keep::kOutputs : Keep::kLayerInputs;
}

}  // namespace

Scorer::Buffers::Buffers(Arena& arena, const Model& model, const EngineSettings& settings,
                         const Activations::Sizes& sizes, bool is_gpu)
    : activations(arena, model, sizes) {
  const Index head_rows = head_rows_for(model, settings, sizes, is_gpu);
  if (sizes.keep == Keep::kNothing) {
    head = HeadBuffers(arena, model, head_rows, false);
    return;
  }
  const DType type = model.precision.activation_type();
  d_residual = arena.take_rows("gradient.residual", type, sizes.rows, model.config.hidden);
  d_normed = arena.take_rows("gradient.normed", type, sizes.rows, model.config.hidden);
  order = arena.take("embedding.order", DType::kI32, sizes.rows, 1);
  sorted_tokens = arena.take("embedding.tokens", DType::kI32, sizes.rows, 1);
  arena.overlay({[&] { head = HeadBuffers(arena, model, head_rows, true); },
                 [&] { layer_gradients = LayerGradients(arena, model, sizes.rows); }});
}

Scorer::Scorer(Backend& backend, const Model& model, const Weights& weights, const EngineSettings& settings,
               const Gradients* gradients, PhaseMemory* shared)
    : backend_(backend),
      model_(model),
      weights_(weights),
      settings_(settings),
      gradients_(gradients),
      shared_(shared) {}

void Scorer::replay_routes() { replays_routes_ = true; }

Index Scorer::measure(const Model& model, const EngineSettings& settings, bool is_gpu,
                      const Activations::Sizes& sizes) {
  return Arena::measure([&](Arena& arena) { const Buffers buffers(arena, model, settings, sizes, is_gpu); });
}

Activations::Sizes Scorer::sizes_for(const EngineSettings& settings, bool for_backward, bool replay_routes,
                                     Index total, Index longest) {
  return {rows_for(settings, total, longest), keep_for(settings.recompute, for_backward), 0, replay_routes};
}

Activations::Sizes Scorer::filling(const Model& model, const EngineSettings& settings, bool is_gpu,
                                   Activations::Sizes sizes, Index room) {
  if (sizes.keep != Keep::kLayerInputs) return sizes;
  const auto counts = std::views::iota(1, 2 * model.config.depth() - 1);
  const auto fits = [&](int upgrades) {
    sizes.upgrades = upgrades;
    return measure(model, settings, is_gpu, sizes) <= room;
  };
  sizes.upgrades = static_cast<int>(std::ranges::partition_point(counts, fits) - counts.begin());
  return sizes;
}

void Scorer::reserve(Index total, Index longest) {
  const Activations::Sizes held = buffers_.activations.sizes;
  Activations::Sizes sizes = sizes_for(settings_, gradients_ != nullptr, replays_routes_, total, longest);
  if (sizes.rows <= held.rows && held.replay_routes == replays_routes_) return;
  buffers_ = {};
  latest_rows_ = 0;
  arena_.clear();

  sizes.rows = std::max(sizes.rows, held.rows);
  if (shared_ != nullptr)
    sizes = filling(model_, settings_, backend_.is_gpu(), sizes, std::ssize(shared_->for_training()));
  Buffers buffers;
  const auto layout = [&](Arena& arena) {
    buffers = Buffers(arena, model_, settings_, sizes, backend_.is_gpu());
  };
  if (shared_ != nullptr && Arena::measure(layout) <= std::ssize(shared_->for_training())) {
    arena_.place(shared_->for_training(), layout);
  } else {
    arena_.build(backend_, layout, concat("the trainer's batch of ", sizes.rows, " tokens"),
                 "lower the length limit or engine.micro_batch_tokens");
  }
  buffers_ = std::move(buffers);
}

std::size_t Scorer::first_batch(Rollouts rollouts) const {
  Index rows = 0;
  for (std::size_t index = 0; index < rollouts.size(); ++index) {
    const Rollout& rollout = *rollouts[index];
    const bool shares_prompt =
        index > 0 && std::ranges::equal(rollout.prompt(), rollouts[index - 1]->prompt());
    rows += shares_prompt ? std::ssize(rollout.records) - 1 : rows_of(rollout);
    if (index > 0 && rows > settings_.micro_batch_tokens) return index;
  }
  return rollouts.size();
}

std::vector<Scores> Scorer::score(Rollouts rollouts, double temperature, const LogitsObserver& observe,
                                  Teacher* teacher, const Weights* older) {
  return run(rollouts, temperature, nullptr, observe, teacher, older);
}

std::vector<Scores> Scorer::accumulate(Rollouts rollouts, double temperature, const TokenGradient& gradient,
                                       Teacher* teacher, const Weights* older) {
  ensure(gradients_ != nullptr, "this scorer has nowhere to put gradients");
  return run(rollouts, temperature, &gradient, {}, teacher, older);
}

std::vector<Scores> Scorer::run(Rollouts rollouts, double temperature, const TokenGradient* gradient,
                                const LogitsObserver& observe, Teacher* teacher, const Weights* older) {
  ensure(teacher == nullptr || temperature == 1, "the KL to a teacher is at temperature 1");
  std::vector<Scores> scores;
  for (const Rollout* rollout : rollouts) {
    const std::vector<float> zeros(rollout->records.size());
    scores.push_back({zeros, zeros, teacher == nullptr ? std::vector<float>() : zeros});
  }
  const std::vector<MicroBatch> batches =
      pack(rollouts, settings_.micro_batch_tokens, replays_routes_ ? model_.config.routes_per_token() : 0);
  Index most_rows = 0;
  for (const MicroBatch& micro : batches) most_rows = std::max(most_rows, std::ssize(micro.batch.tokens));
  if (most_rows > 0) reserve(most_rows, most_rows);
  if (shared_ != nullptr) {
    shared_->start_training();
    if (gradient != nullptr) shared_->set_has_gradient(true);
  }
  if (std::exchange(counted_version_, weights_.version()) != weights_.version()) batches_in_version_ = 0;

  const Gradients none;
  const Gradients& gradients = gradient == nullptr ? none : *gradients_;
  for (const MicroBatch& micro : batches) {
    if (micro.targets.empty()) continue;
    if (replays_routes_) upload_routes(micro);
    if (teacher != nullptr) {
      teacher->reserve(buffers_.activations.sizes.rows, buffers_.head.logits.rows);
      teacher->run(micro.batch);
    }
    const Index rows = std::ssize(micro.batch.tokens);
    const BackwardPass pass{
        {backend_, model_, older != nullptr ? *older : weights_, buffers_.activations,
         backend_.stage(micro.batch, model_.config.attention_shape()), filter_ ? &filter_ : nullptr},
        gradients.tensors,
        buffers_.layer_gradients,
        buffers_.d_residual.top(rows),
        buffers_.d_normed.top(rows),
        RandomKey(counted_version_).child(gradient == nullptr ? 0 : batches_in_version_++),
        gradients.int8_sums};
    latest_rows_ = rows;
    forward(pass);
    if (gradient != nullptr) backend_.zero(pass.d_normed.data, pass.d_normed.bytes());
    run_head(pass, micro, rollouts, static_cast<float>(temperature), gradient, observe, teacher, scores);
    if (gradient != nullptr) run_backward(pass, micro.batch);
  }
  return scores;
}

/// Each chunk goes forward, through the loss and back at once, so no logit is kept or computed twice.
void Scorer::run_head(const BackwardPass& pass, const MicroBatch& micro, Rollouts rollouts, float temperature,
                      const TokenGradient* gradient, const LogitsObserver& observe, Teacher* teacher,
                      std::vector<Scores>& scores) {
  const HeadBuffers& head = buffers_.head;
  std::vector<HeadQuery> queries;
  std::vector<HeadResult> results;
  std::vector<float> kls;
  std::vector<float> d_log_probs;
  for (Index first = 0; first < std::ssize(micro.targets); first += head.logits.rows) {
    const Index count = std::min(head.logits.rows, std::ssize(micro.targets) - first);
    const auto targets = std::span(micro.targets).subspan(first, count);
    const Tensor rows = pass.batch.head_rows.slice(first, count);
    queries.clear();
    for (const Target& target : targets) {
      queries.push_back(
          {.target = rollouts[target.rollout]->response()[target.index], .temperature = temperature});
    }
    upload<HeadQuery>(backend_, head.queries, queries);
    head_forward(pass, head, rows, model_.config.vocabulary);
    results.resize(count);
    download<HeadResult>(backend_, results, head.results);
    if (teacher != nullptr) kls = teacher->compare(pass, head, rows);
    d_log_probs.clear();
    for (Index row = 0; row < count; ++row) {
      const Target& target = targets[row];
      scores[target.rollout].log_probs[target.index] = results[row].log_prob;
      scores[target.rollout].entropies[target.index] = results[row].entropy;
      if (observe) observe(target, results[row], head.logits.slice(row, 1));
      if (teacher != nullptr) scores[target.rollout].kls[target.index] = kls[row];
      if (gradient == nullptr) continue;
      d_log_probs.push_back((*gradient)(target, teacher != nullptr ? kls[row] : results[row].log_prob));
    }
    if (gradient == nullptr) continue;
    upload<float>(backend_, head.d_log_prob.data, d_log_probs);
    if (teacher != nullptr) {
      teacher->head_backward(pass, head, rows);
    } else {
      head_backward(pass, head, rows);
    }
  }
}

void Scorer::run_backward(const BackwardPass& pass, const Batch& batch) {
  std::vector<std::int32_t> order(batch.tokens.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::int32_t row) { return batch.tokens[row]; });
  std::vector<std::int32_t> sorted_tokens = batch.tokens;
  std::ranges::sort(sorted_tokens);
  upload<std::int32_t>(backend_, buffers_.order.data, order);
  upload<std::int32_t>(backend_, buffers_.sorted_tokens.data, sorted_tokens);
  backward(pass, buffers_.order.top(pass.tokens()), buffers_.sorted_tokens.top(pass.tokens()));
}

double Scorer::expert_load() {
  if (shared_ != nullptr && shared_->is_sampling()) latest_rows_ = 0;
  double total = 0;
  double layers = 0;
  for (const LayerActivations& layer : buffers_.activations.layers) {
    if (!layer.chosen || latest_rows_ == 0) continue;
    std::vector<std::int32_t> chosen(latest_rows_ * layer.chosen.cols);
    download<std::int32_t>(backend_, chosen, layer.chosen.data);
    std::vector<int> rows(layer.dispatch.offsets.rows - 1);
    for (const std::int32_t expert : chosen) ++rows[expert];
    total +=
        static_cast<double>(std::ranges::max(rows) * std::ssize(rows)) / static_cast<double>(chosen.size());
    ++layers;
  }
  return layers > 0 ? total / layers : std::numeric_limits<double>::quiet_NaN();
}

void Scorer::upload_routes(const MicroBatch& micro) {
  const Index width = model_.config.routes_per_token();
  Index column = 0;
  for (const LayerActivations& layer : buffers_.activations.layers) {
    if (!layer.forced) continue;
    const Index top_k = layer.forced.cols;
    std::vector<std::int32_t> forced(micro.batch.tokens.size() * top_k, -1);
    for (std::size_t index = 0; index < micro.routes.size(); ++index) {
      const Span& span = micro.batch.spans[index];
      for (Index row = 0; row < span.rows && !micro.routes[index].empty(); ++row) {
        std::copy_n(micro.routes[index].begin() + row * width + column, top_k,
                    forced.begin() + (span.first_row + row) * top_k);
      }
    }
    upload<std::int32_t>(backend_, layer.forced.data, forced);
    column += top_k;
  }
}

}  // namespace halfbyte
