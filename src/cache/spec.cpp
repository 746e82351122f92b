#include "cache/spec.h"

namespace halfbyte {
namespace {

/// A ring is longer than its window by the rows that a step may add, which is about the window again.
constexpr int kLeastSpanRows = 512;
constexpr int kMostSpanRows = 2048;
/// So many running sequences' states come with one more, for prefix hits.
constexpr Index kStatesPerSpare = 4;
/// Most sequences end well short of their limit, so the states are enough for those of this share of it.
constexpr Index kShortestShare = 4;

}  // namespace

int CacheSpec::window() const { return std::ranges::max(layers, {}, &LayerCacheSpec::window).window; }

Index CacheSpec::recurrent_floats() const {
  Index floats = 0;
  for (const LayerCacheSpec& layer : layers) floats += layer.recurrent_floats();
  return floats;
}

double CacheSpec::traffic(double context) const {
  auto bytes = static_cast<double>(2 * recurrent_floats() * size_of(DType::kF32));
  for (const LayerCacheSpec& layer : layers) {
    bytes += static_cast<double>(layer.token_bytes()) *
             (layer.window > 0 ? std::min<double>(context, layer.window) : context);
  }
  return bytes;
}

CacheLayout::CacheLayout(const CacheSpec& spec, const CacheDemand& demand, int step_sequences, int step_rows)
    : sequences_(demand.sequences > 0 ? std::min<Index>(demand.sequences, step_sequences) : step_sequences),
      state_bytes_(spec.recurrent_floats() * size_of(DType::kF32)) {
  const Index longest = std::max<Index>(ceil_div(demand.length, kPageTokens), 1);
  if (const int window = spec.window(); window > 0) {
    // Drafts may fill a page, and both ends of what a step reads may lie within one.
    const int rows =
        std::max(std::min(std::clamp(window, kLeastSpanRows, kMostSpanRows), step_rows), kPageTokens);
    const int pages = ceil_div(window + rows, kPageTokens) + 1;
    if (2 * longest >= Index{3} * pages) {
      ring_pages_ = pages;
      span_rows_ = rows;
    }
  }
  for (const LayerCacheSpec& layer : spec.layers) {
    const Index bytes = layer.token_bytes() * kPageTokens;
    if (is_in_ring(layer)) {
      state_bytes_ += bytes * ring_pages_;
    } else {
      page_bytes_ += bytes;
    }
  }
  if (state_bytes_ == 0) return;
  // Where states are dear, they get no more memory than the pages, unless the longest sequences need that.
  const Index as_dear = page_bytes_ == 0 ? longest : state_bytes_ / page_bytes_;
  // With more states than this, rings would take more memory than the pages that they replace.
  const Index least_for_rings = Index{3} * ring_pages_ / 2;
  pages_per_state_ =
      std::clamp(as_dear, std::max(ceil_div(longest, kShortestShare), least_for_rings), longest);
}

Index CacheLayout::states(Index pages) const {
  if (state_bytes_ == 0) return 0;
  const Index running = std::min(sequences_, ceil_div(pages, pages_per_state_));
  return running + ceil_div(running, kStatesPerSpare);
}

Index CacheLayout::token_bytes() const {
  return page_bytes_ / kPageTokens +
         ceil_div(state_bytes_ + ceil_div(state_bytes_, kStatesPerSpare), pages_per_state_ * kPageTokens);
}

}  // namespace halfbyte
