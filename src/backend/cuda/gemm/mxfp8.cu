#include "backend/cuda/gemm/product.cuh"

namespace halfbyte::cuda {

/// The costs are estimates, in the units of NVFP4's.
void multiply_mxfp8(Context& context, const Product& product) {
  constexpr Format kFormat = Format::kMxfp8;
  constexpr Index kLatency = 280;
  if (context.is_hopper()) {
    return launch_cheapest<Kernels::kHopper, kFormat, false, TileShape{1, 1, 16, 2, 8, 2, 240},
                           TileShape{1, 2, 32, 1, 5, 3, 225}, TileShape{2, 2, 64, 1, 8, 1, 250},
                           TileShape{2, 2, 128, 1, 6, 1, 300}>(context, product, kLatency);
  }
  launch_cheapest<Kernels::kPortable, kFormat, false, TileShape{2, 1, 16, 1, 4, 2, 240},
                  TileShape{2, 2, 64, 1, 3, 1, 320}, TileShape{2, 2, 128, 1, 2, 1, 480}>(context, product,
                                                                                         kLatency);
}

}  // namespace halfbyte::cuda
