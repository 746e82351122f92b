#include "backend/cuda/gemm/product.cuh"

namespace halfbyte::cuda {

/// The costs are an H100's times, in microseconds, for a layer of Qwen3-30B-A3B with one tile to an expert.
/// Those of the portable tiles are estimates.
void multiply_nvfp4(Context& context, const Product& product) {
  constexpr Format kFormat = Format::kNvfp4;
  constexpr Index kLatency = 220;
  if (context.is_hopper()) {
    constexpr TileShape kLongSum{.groups = 1,
                                 .slices = 1,
                                 .tokens = 16,
                                 .depth = 8,
                                 .stages = 3,
                                 .residents = 2,
                                 .is_synchronous = true};
    if (!product.offsets && product.y.rows <= kLongSum.tokens)
      return launch_product<Kernels::kHopper, kFormat, kLongSum>(context, product);
    // A token or two hit too few experts to fill the GPU, so all their tiles should run at once.
    constexpr TileShape kFewExperts{.groups = 1,
                                    .slices = 1,
                                    .tokens = 16,
                                    .depth = 4,
                                    .stages = 3,
                                    .residents = 4,
                                    .is_synchronous = true};
    if (product.y.rows <= kFewExperts.tokens)
      return launch_product<Kernels::kHopper, kFormat, kFewExperts>(context, product);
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
