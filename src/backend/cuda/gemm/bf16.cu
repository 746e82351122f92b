#include "backend/cuda/gemm/product.cuh"

namespace halfbyte::cuda {
namespace {

// A processor takes in bytes at a fixed rate, so a cost is the rows of both operands, over the squares.
constexpr Format kFormat = Format::kBf16;
constexpr TileShape kLarge{2, 2, 128, 1, 4, 1, 96};
constexpr TileShape kMedium{2, 1, 64, 2, 4, 1, 96};
/// For a matrix with too few squares of outputs for the processors. It halves the weights that a block
/// loads, but not `wgmma`'s work.
constexpr TileShape kStrips{
    .groups = 1, .slices = 1, .tokens = 16, .depth = 4, .stages = 9, .residents = 1, .cost = 60, .strip = 32};
// With `mma.sync` the tensor cores bound the large tile, and reads of shared memory the medium one.
constexpr TileShape kPortableLarge{2, 2, 128, 1, 2, 1, 166};
constexpr TileShape kPortableMedium{2, 1, 64, 1, 3, 1, 128};

}  // namespace

void multiply_bf16(Context& context, const Product& product) {
  if (context.is_hopper()) {
    return launch_cheapest<Kernels::kHopper, kFormat, false, kStrips, TileShape{1, 1, 16, 4, 5, 1, 80},
                           TileShape{1, 1, 32, 4, 4, 1, 96}, TileShape{1, 1, 64, 2, 6, 1, 128}, kMedium,
                           TileShape{2, 1, 128, 1, 6, 1, 128}, kLarge>(context, product);
  }
  launch_cheapest<Kernels::kPortable, kFormat, false, TileShape{1, 1, 16, 2, 4, 1, 80},
                  TileShape{1, 1, 32, 1, 7, 1, 96}, kPortableMedium, kPortableLarge>(context, product);
}

void multiply_transposed(Context& context, const Product& product) {
  if (context.is_hopper())
    return launch_cheapest<Kernels::kHopper, kFormat, true, kMedium, kLarge>(context, product);
  launch_cheapest<Kernels::kPortable, kFormat, true, kPortableMedium, kPortableLarge>(context, product);
}

}  // namespace halfbyte::cuda
