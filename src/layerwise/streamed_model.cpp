#include "layerwise/streamed_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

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

Estimate Corpus::per_token(std::span<const double> sums) const {
  const auto count = static_cast<double>(sums.size());
  const double mean = std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(tokens);
  double squares = 0;
  for (std::size_t index = 0; index < sums.size(); ++index) {
    squares += std::pow(sums[index] - mean * static_cast<double>(sequences[index].records.size()), 2);
  }
  return {mean,
          count > 1 ? std::sqrt(squares * count / (count - 1)) / static_cast<double>(tokens) : std::nan("")};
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
