#include "layerwise/ends.h"

#include <algorithm>
#include <cmath>

#include "layerwise/layer.h"

namespace halfbyte::layerwise {
namespace {

/// The rows of logits that are held at once, on the device and on the host.
constexpr Index kChunkRows = 128;

float log_prob_of(float logit, const HeadResult& result) { return (logit - result.peak) - result.log_total; }

/// A chunk's predictions, on the host.
struct Predictions {
  void fetch(Backend& backend, const HeadBuffers& head, Index rows) {
    stride = head.logits.stride;
    vocabulary = head.logits.cols;
    logits.resize(rows * stride);
    results.resize(rows);
    download<float>(backend, logits, head.logits.data);
    download<HeadResult>(backend, results, head.results);
  }

  float log_prob(Index row, Index token) const {
    return log_prob_of(logits[row * stride + token], results[row]);
  }

  Index stride = 0;
  Index vocabulary = 0;
  std::vector<float> logits;
  std::vector<HeadResult> results;
};

/// Keeps its probabilities, so that each comparison with it takes no exponential.
struct Reference : Predictions {
  explicit Reference(const Predictions& predictions) : Predictions(predictions) {
    probabilities.reserve(results.size() * vocabulary);
    for (Index row = 0; row < std::ssize(results); ++row) {
      for (Index token = 0; token < vocabulary; ++token) {
        probabilities.push_back(std::exp(log_prob(row, token)));
      }
    }
  }

  double kl_to(const Predictions& other, Index row) const {
    double sum = 0;
    for (Index token = 0; token < vocabulary; ++token) {
      sum += probabilities[row * vocabulary + token] * (log_prob(row, token) - other.log_prob(row, token));
    }
    return sum;
  }

  std::vector<float> probabilities;
};

}  // namespace

Ends::Buffers::Buffers(Arena& arena, const Model& model, Index rows, bool for_backward)
    : activations(arena, model, {.rows = rows, .keep = Keep::kEverything, .only_layer = kNoLayer}),
      head(arena, model, kChunkRows, for_backward) {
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

Token Ends::token_of(const Target& target) const {
  return corpus_.sequences[target.rollout].response()[target.index];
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
  const Pass pass = stage(batch);
  const std::vector<Target>& targets = corpus_.batches[batch].targets;
  upload<HeadQuery>(pass.backend, buffers_.head.queries,
                    std::vector(kChunkRows, HeadQuery{.temperature = 0}));
  Predictions own;
  for (Index first = 0; first < std::ssize(targets); first += kChunkRows) {
    const Index count = std::min(kChunkRows, std::ssize(targets) - first);
    const auto predict = [&](const Tensor& stream) -> const Predictions& {
      normalize(pass, corpus_.rows_in(stream, batch));
      head_forward(pass, buffers_.head, pass.batch.head_rows.slice(first, count),
                   pass.model.config.vocabulary);
      own.fetch(pass.backend, buffers_.head, count);
      return own;
    };
    const Reference reference(predict(streams.front()));
    for (std::size_t index = 0; index < streams.size(); ++index) {
      if (index > 0) predict(streams[index]);
      Divergence& divergence = divergences[index];
      divergence.kl.resize(corpus_.sequences.size());
      for (Index row = 0; row < count; ++row) {
        const Target& target = targets[first + row];
        divergence.kl[target.rollout] += reference.kl_to(own, row);
        divergence.loss -= own.log_prob(row, token_of(target));
        divergence.agreements += own.results[row].token == reference.results[row].token ? 1 : 0;
      }
    }
  }
}

void Ends::backward(const Tensor& stream, const Tensor& d_stream) {
  Backend& backend = streamed_.backend;
  const HeadBuffers& head = buffers_.head;
  const LayerGradients no_layers;
  const std::vector<Tensor> frozen(streamed_.plain.parameters.size());
  const auto d_log_prob = static_cast<float>(-1.0 / static_cast<double>(corpus_.tokens));
  upload<float>(backend, head.d_log_prob.data, std::vector(kChunkRows, d_log_prob));
  for (std::size_t batch = 0; batch < corpus_.batches.size(); ++batch) {
    const Tensor rows = corpus_.rows_in(stream, batch);
    const BackwardPass pass{stage(batch), frozen, no_layers, buffers_.d_residual.top(rows.rows),
                            buffers_.d_normed.top(rows.rows)};
    normalize(pass, rows);
    backend.zero(pass.d_normed.data, pass.d_normed.bytes());
    backend.zero(pass.d_residual.data, pass.d_residual.bytes());
    const std::vector<Target>& targets = corpus_.batches[batch].targets;
    for (Index first = 0; first < std::ssize(targets); first += kChunkRows) {
      std::vector<HeadQuery> queries(std::min(kChunkRows, std::ssize(targets) - first));
      for (Index row = 0; row < std::ssize(queries); ++row)
        queries[row].target = token_of(targets[first + row]);
      upload<HeadQuery>(backend, head.queries, queries);
      const Tensor head_rows = pass.batch.head_rows.slice(first, std::ssize(queries));
      head_forward(pass, head, head_rows, pass.model.config.vocabulary);
      head_backward(pass, head, head_rows);
    }
    pass.norm_backward({.direct = pass.d_normed}, pass.activations.output, pass.model.parameters.final_norm);
    copy_rows(backend, corpus_.rows_in(d_stream, batch), pass.d_residual);
  }
}

}  // namespace halfbyte::layerwise
