#include "backend/cuda/gemm/product.cuh"

namespace halfbyte::cuda {
namespace {

constexpr TileShape for_few_rows(int tokens, int depth, int residents) {
  return {.groups = 1,
          .slices = 1,
          .tokens = tokens,
          .depth = depth,
          .stages = 3,
          .residents = residents,
          .is_synchronous = true};
}

/// Widening bounds these tiles, and a square takes a sixth less time with eight tokens than with 16.
constexpr TileShape kLongSum = for_few_rows(16, 8, 2);
constexpr TileShape kNarrowLongSum = for_few_rows(8, 8, 2);
/// A few tokens hit too few experts to fill the GPU, so all their tiles should run at once.
constexpr TileShape kFewExperts = for_few_rows(8, 4, 4);
constexpr Index kFewRoutedRows = 64;

}  // namespace

/// The costs are an H100's times, in microseconds, for a layer of Qwen3-30B-A3B with one tile to an expert.
/// Those of the portable tiles are estimates.
void multiply_nvfp4(Context& context, const Product& product) {
  constexpr Format kFormat = Format::kNvfp4;
  constexpr Index kLatency = 220;
  if (context.is_hopper()) {
    const Index rows = product.y.rows;
    if (product.offsets && rows <= kFewRoutedRows && product.rows_per_expert <= 2)
      return launch_product<Kernels::kHopper, kFormat, kFewExperts>(context, product);
    if (!product.offsets && rows <= kNarrowLongSum.tokens)
      return launch_product<Kernels::kHopper, kFormat, kNarrowLongSum>(context, product);
    if (!product.offsets && rows <= kLongSum.tokens)
      return launch_product<Kernels::kHopper, kFormat, kLongSum>(context, product);
    return launch_cheapest<Kernels::kHopper, kFormat, false, TileShape{1, 1, 16, 4, 5, 2, 136},
                           TileShape{1, 2, 16, 2, 3, 4, 122}, TileShape{1, 2, 32, 2, 3, 3, 136},
                           TileShape{1, 1, 64, 2, 4, 2, 260}, TileShape{2, 2, 64, 2, 5, 1, 170},
                           TileShape{2, 2, 128, 2, 4, 1, 260}>(context, product, kLatency);
  }
  launch_cheapest<Kernels::kPortable, kFormat, false, TileShape{1, 1, 16, 4, 5, 1, 180},
                  TileShape{2, 1, 16, 2, 3, 2, 130}, TileShape{2, 1, 32, 1, 4, 2, 180},
                  TileShape{2, 2, 64, 1, 5, 1, 240}, TileShape{2, 2, 128, 1, 3, 1, 400}>(context, product,
                                                                                         kLatency);
}

}  // namespace halfbyte::cuda
