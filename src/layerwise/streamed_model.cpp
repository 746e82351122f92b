#include "layerwise/streamed_model.h"

#include <algorithm>

namespace halfbyte::layerwise {
namespace {

constexpr Index kRowMultiple = 128;

}  // namespace

Corpus::Corpus(std::vector<Rollout> rollouts, Index capacity)
    : sequences(std::move(rollouts)), batches(pack(addresses_of(sequences), capacity, 0)) {
  for (const MicroBatch& micro : batches) {
    first_rows.push_back(rows);
    rows += std::ssize(micro.batch.tokens);
    batch_rows = std::max(batch_rows, round_up(std::ssize(micro.batch.tokens), kRowMultiple));
    tokens += std::ssize(micro.targets);
  }
}

StreamedModel::StreamedModel(Backend& device, const Origin& origin)
    : backend(device),
      plain(origin.config, Recipe::named("bf16")),
      source(origin.open(plain)),
      ends_weights(backend, plain, false, kNoLayer) {
  if (backend.is_gpu()) plain.config.check_gpu_shapes();
  ends_weights.load(*source);
}

}  // namespace halfbyte::layerwise
