#pragma once

// Running a model one layer at a time over fixed text, so that it never has to fit in memory.

#include <memory>
#include <vector>

#include "engine/engine.h"

namespace halfbyte::layerwise {

struct Estimate {
  double mean = 0;
  double error = 0;  ///< The standard error. Sequences are the independent draws, so with only one it is NaN.
};

/// Sequences, packed once. A stream is a tensor of [rows, hidden] with each batch's rows in turn.
struct Corpus {
  Corpus(std::vector<Rollout> rollouts, Index capacity);

  Tensor rows_in(const Tensor& stream, std::size_t batch) const {
    return stream.slice(first_rows[batch], std::ssize(batches[batch].batch.tokens));
  }

  /// The mean for each scored token of `sums`, which has an entry for each sequence.
  Estimate per_token(std::span<const double> sums) const;

  std::vector<Rollout> sequences;
  std::vector<MicroBatch> batches;
  std::vector<Index> first_rows;
  Index rows = 0;
  Index batch_rows = 0;  ///< Room for any one batch.
  Index tokens = 0;      ///< Those that are scored: the responses.
};

/// A model of which only the embedding, the final norm and the head stay on the device. Layers are read from
/// `source` as they are needed.
struct StreamedModel {
  StreamedModel(Backend& device, const Origin& origin);

  Backend& backend;
  Model plain;  ///< In BF16.
  std::unique_ptr<WeightSource> source;
  Weights ends_weights;
};

}  // namespace halfbyte::layerwise
