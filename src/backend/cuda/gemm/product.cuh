#pragma once

// The one kernel behind the linear layers, from a decode step to a training batch.

#include <algorithm>
#include <array>
#include <limits>

#include "backend/cuda/gemm/consumer.cuh"
#include "backend/cuda/gemm/producer.cuh"

namespace halfbyte::cuda {

/// An expert's last tile is often nearly empty, and then takes a narrower product.
template <typename T, bool Expands>
HB_DEVICE void consume(const Job& job, const TileTable<T>& tiles, int group) {
  constexpr int kNarrow = T::kTokens >= 64 && T::kSquares > 1 ? 32 : T::kTokens;
  // Widening leaves no registers for a third width.
  constexpr int kHalf = T::kMovesRegisters && T::kFormat == Format::kBf16 ? T::kTokens / 2 : T::kTokens;
  job.await_operands();
  admit_next_kernel();
  T::has_turn() = true;
  typename T::Pipeline ring;
#pragma unroll 1
  for (int turn = 0; tiles.has(turn); ++turn) {
    const Tile tile = tiles[turn];
    const int rows = kNarrow < T::kTokens ? __shfl_sync(kAllLanes, tile.rows, 0) : T::kTokens;
    if (kNarrow < T::kTokens && rows <= kNarrow) {
      Consumer<T, kNarrow, Expands>(job, tile, group).run(ring);
    } else if (kHalf < T::kTokens && rows <= kHalf) {
      Consumer<T, kHalf, Expands>(job, tile, group).run(ring);
    } else {
      Consumer<T, T::kTokens, Expands>(job, tile, group).run(ring);
    }
  }
}

/// Adapters have kernels of their own, since their epilogue costs registers.
template <typename T, bool Expands>
__global__ void __launch_bounds__(T::kThreads, T::kResidents)
    product_kernel(const __grid_constant__ Job job) {
  if constexpr (T::kCompiles) {
    if (threadIdx.x == 0) {
      T::Pipeline::initialize(T::kProducers, T::kConsumers / kWarp);
      T::has_turn() = false;
    }
    if (Expands && job.runs_beside_shrink) __threadfence();  // Drops what L1 holds of earlier operands.
    if (!job.starts_early) job.await_operands();
    const TileTable<T> tiles(job);
    const int group = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kGroupThreads, 0);
    if (group == T::kGroups) {
      if constexpr (T::kMovesRegisters) shrink_registers<72>();
      produce(job, tiles);
    } else {
      if constexpr (T::kMovesRegisters) grow_registers<216>();
      consume<T, Expands>(job, tiles, group);
    }
  }
}

template <Kernels K, Format F, TileShape Shape, bool Transposed = false>
void launch_product(Context& context, const Product& product) {
  using T = Tiling<K, F, Transposed, Shape>;
  static_assert(!T::kTakesCodes || T::fits(kMaxExperts));
  const int down = squares_down(product.weight);
  const int across = squares_across(product.weight);
  const int outputs = Transposed ? across : down;
  const int tiles_across = ceil_div(outputs * T::kStrips, T::kSquares);
  const Index rows = product.y.rows;
  const Index tiles_down = product.offsets ? std::min(rows, rows / T::kTokens + product.weight.experts)
                                           : ceil_div(rows, T::kTokens);
  const Index most_tiles = tiles_down * tiles_across;
  const auto blocks = static_cast<int>(std::min<Index>(most_tiles, context.processors() * T::kResidents));
  const int pace = product.offsets ? Pace::kBehindProduct : Pace::kUsual;
  const Job job{product,
                outputs,
                Transposed ? down : across,
                tiles_across,
                Transposed ? 1 : across,
                Transposed ? across : 1,
                static_cast<std::uint32_t>(product.x.stride / Eight::kSize),
                product.offsets == nullptr || context.settle_offsets(product.offsets),
                product.expand.count > 0 && context.follows_shrink(),
                product.rows_per_expert <= T::kTokens,
                blocks * T::kSquares * T::kDepth * T::kWeightBytes / pace};
  const int shared_bytes = T::shared_bytes(product.weight.experts);
  const bool is_few = most_tiles <= context.processors();
  context.launch(
      product.expand.count > 0 ? product_kernel<T, true> : product_kernel<T, false>,
      {static_cast<unsigned>(blocks), T::kThreads, is_few ? context.to_be_alone(shared_bytes) : shared_bytes},
      job);
}

/// The busiest processor's time. One that has little to do still takes `latency` for each square of a group,
/// and about half of that goes to filling and draining its pipeline.
inline Index cost_of(const TileShape& shape, Index latency, int processors, const Product& product) {
  const Index spread = product.offsets ? std::min<Index>(product.rows_per_expert / 2, 32) : 0;
  const Index tiles = ceil_div(product.y.cols, shape.groups * shape.slices * shape.strip) *
                      std::min(product.weight.experts, product.y.rows) *
                      ceil_div(product.rows_per_expert + spread, shape.tokens);
  return shape.slices *
         (std::max(ceil_div(tiles, processors) * shape.groups * shape.cost, latency) + latency / 2);
}

/// Launches the kernel in whichever of `Shapes` should end first, of those with room for the table of tiles.
template <Kernels K, Format F, bool Transposed, TileShape... Shapes>
void launch_cheapest(Context& context, const Product& product, Index latency = 0) {
  static_assert((Tiling<K, F, Transposed, Shapes>::fits(128) && ...));
  static_assert((Tiling<K, F, Transposed, Shapes>::fits(kMaxExperts) || ...));
  constexpr std::array kLaunchers = {&launch_product<K, F, Shapes, Transposed>...};
  const std::array costs = {(Tiling<K, F, Transposed, Shapes>::fits(product.weight.experts)
                                 ? cost_of(Shapes, latency, context.processors(), product)
                                 : std::numeric_limits<Index>::max())...};
  kLaunchers[std::ranges::min_element(costs) - costs.begin()](context, product);
}

}  // namespace halfbyte::cuda
