#include "layerwise/ends.h"

#include <algorithm>

#include "engine/weight_sizes.h"
#include "layerwise/layer.h"

namespace halfbyte::layerwise {
namespace {

/// The rows of logits that are held at once.
constexpr Index kChunkRows = 128;

}  // namespace

Ends::Buffers::Buffers(Arena& arena, const Model& model, Index rows, bool for_backward)
    : activations(arena, model, {.rows = rows, .keep = Keep::kEverything, .only_layer = kNoLayer}),
      head(arena, model, kChunkRows, for_backward),
      reference_head(arena, model, kChunkRows, false),
      kl(arena.take("kl", DType::kF32, kChunkRows, 1)) {
  if (!for_backward) return;
  d_residual = arena.take_rows("gradient.residual", DType::kBf16, rows, model.config.hidden);
  d_normed = arena.take_rows("gradient.normed", DType::kBf16, rows, model.config.hidden);
}

Ends::Ends(const StreamedModel& streamed, const Corpus& corpus, bool for_backward)
    : streamed_(streamed), corpus_(corpus) {
  arena_.build(
      streamed.backend,
      [&](Arena& arena) { buffers_ = Buffers(arena, streamed.plain, corpus.batch_rows, for_backward); },
      "the head by itself", "use shorter sequences, or a larger device");
}

Index Ends::bytes(const Model& model, Index rows, bool for_backward) {
  return weight_bytes(model, kNoLayer) +
         Arena::measure([&](Arena& arena) { const Buffers buffers(arena, model, rows, for_backward); });
}

Pass Ends::stage(std::size_t batch) {
  return {streamed_.backend, streamed_.plain, streamed_.ends_weights, buffers_.activations,
          streamed_.backend.stage(corpus_.batches[batch].batch, streamed_.plain.config.attention_shape())};
}

void Ends::normalize(const Pass& pass, const Tensor& rows) {
  const Activations& activations = buffers_.activations;
  copy_rows(pass.backend, activations.output, rows);
  pass.add_norm(activations.output, {}, activations.output, pass.model.parameters.final_norm,
                {activations.normed.top(rows.rows), {}});
}

std::vector<HeadQuery> Ends::queries_for(std::span<const Target> targets) const {
  std::vector<HeadQuery> queries;
  for (const Target& target : targets)
    queries.push_back({corpus_.sequences[target.rollout].response()[target.index]});
  return queries;
}

void Ends::embed(const Tensor& stream) {
  const Activations& activations = buffers_.activations;
  for (std::size_t batch = 0; batch < corpus_.batches.size(); ++batch) {
    const Pass pass = stage(batch);
    halfbyte::embed(pass, activations.output);
    copy_rows(pass.backend, corpus_.rows_in(stream, batch), activations.output.top(pass.tokens()));
  }
}

void Ends::compare(std::size_t batch, std::span<const Tensor> streams, std::span<Divergence> divergences) {
  Backend& backend = streamed_.backend;
  const Pass pass = stage(batch);
  const std::vector<Target>& targets = corpus_.batches[batch].targets;
  for (Index first = 0; first < std::ssize(targets); first += kChunkRows) {
    const Index count = std::min(kChunkRows, std::ssize(targets) - first);
    const std::vector<HeadQuery> greedy(count, {.temperature = 0});
    const std::vector<HeadQuery> scoring = queries_for(std::span(targets).subspan(first, count));
    const auto ask = [&](const HeadBuffers& head, const std::vector<HeadQuery>& queries) {
      upload<HeadQuery>(backend, head.queries, queries);
      backend.run(Head{head.logits.top(count), head.queries, head.logits.cols, head.results});
      std::vector<HeadResult> results(count);
      download<HeadResult>(backend, results, head.results);
      return results;
    };
    const HeadBuffers& reference = buffers_.reference_head;
    std::vector<HeadResult> expected;
    std::vector<float> kl(count);
    for (std::size_t index = 0; index < streams.size(); ++index) {
      const HeadBuffers& head = index == 0 ? reference : buffers_.head;
      normalize(pass, corpus_.rows_in(streams[index], batch));
      head_logits(pass, head, pass.batch.head_rows.slice(first, count));
      const std::vector<HeadResult> likeliest = ask(head, greedy);
      const std::vector<HeadResult> scored = ask(head, scoring);
      if (index == 0) expected = likeliest;
      backend.run(KlDivergence{reference.logits, reference.results, head.logits, head.results,
                               buffers_.kl.top(count)});
      download<float>(backend, kl, buffers_.kl.data);
      Divergence& divergence = divergences[index];
      divergence.kl.resize(corpus_.sequences.size());
      for (Index row = 0; row < count; ++row) {
        divergence.kl[targets[first + row].rollout] += kl[row];
        divergence.loss -= scored[row].log_prob;
        divergence.agreements += likeliest[row].token == expected[row].token ? 1 : 0;
      }
    }
  }
}

void Ends::score(std::size_t batch, const Tensor& stream, double temperature,
                 std::span<std::vector<float>> log_probs) {
  const Pass pass = stage(batch);
  const HeadBuffers& head = buffers_.head;
  const std::span<const Target> targets = corpus_.batches[batch].targets;
  normalize(pass, corpus_.rows_in(stream, batch));
  for (Index first = 0; first < std::ssize(targets); first += kChunkRows) {
    const Index count = std::min(kChunkRows, std::ssize(targets) - first);
    std::vector<HeadQuery> queries = queries_for(targets.subspan(first, count));
    for (HeadQuery& query : queries) query.temperature = static_cast<float>(temperature);
    head_logits(pass, head, pass.batch.head_rows.slice(first, count));
    upload<HeadQuery>(pass.backend, head.queries, queries);
    pass.backend.run(Head{head.logits.top(count), head.queries, head.logits.cols, head.results});
    std::vector<HeadResult> results(count);
    download<HeadResult>(pass.backend, results, head.results);
    for (Index row = 0; row < count; ++row)
      log_probs[targets[first + row].rollout][targets[first + row].index] = results[row].log_prob;
  }
}

void Ends::backward(const Tensor& stream, Weighting weighting, const Tensor& d_stream) {
  Backend& backend = streamed_.backend;
  const HeadBuffers& head = buffers_.head;
  const LayerGradients no_layers;
  const std::vector<Tensor> frozen(streamed_.plain.parameters.size());
  const auto share = static_cast<float>(1.0 / static_cast<double>(corpus_.tokens));
  for (std::size_t batch = 0; batch < corpus_.batches.size(); ++batch) {
    const Tensor rows = corpus_.rows_in(stream, batch);
    const BackwardPass pass{stage(batch), frozen, no_layers, buffers_.d_residual.top(rows.rows),
                            buffers_.d_normed.top(rows.rows)};
    normalize(pass, rows);
    backend.zero(pass.d_normed.data, pass.d_normed.bytes());
    backend.zero(pass.d_residual.data, pass.d_residual.bytes());
    const std::vector<Target>& targets = corpus_.batches[batch].targets;
    for (Index first = 0; first < std::ssize(targets); first += kChunkRows) {
      const auto chunk = std::span(targets).subspan(first, std::min(kChunkRows, std::ssize(targets) - first));
      std::vector<float> d_log_probs;
      for (const Target& target : chunk)
        d_log_probs.push_back(weighting == Weighting::kAlternating && target.index % 2 == 1 ? share : -share);
      upload<float>(backend, head.d_log_prob.data, d_log_probs);
      upload<HeadQuery>(backend, head.queries, queries_for(chunk));
      const Tensor head_rows = pass.batch.head_rows.slice(first, std::ssize(chunk));
      head_forward(pass, head, head_rows, pass.model.config.vocabulary);
      head_backward(pass, head, head_rows);
    }
    pass.norm_backward({.direct = pass.d_normed}, pass.activations.output, pass.model.parameters.final_norm);
    copy_rows(backend, corpus_.rows_in(d_stream, batch), pass.d_residual);
  }
}

}  // namespace halfbyte::layerwise
