// NVFP4 times NVFP4 on FP4 tensor cores: the portable product, with tokens that arrive as codes.

#include "backend/cuda/gemm/product.cuh"

namespace halfbyte::cuda {
namespace {

/// The start-up check has a case for each of these tiles.
template <Kernels K>
void launch_by_rows(Context& context, const Product& product) {
  constexpr Format kFormat = Format::kNvfp4;
  if (product.rows_per_expert <= 16)
    return launch_product<K, kFormat, TileShape{1, 1, 16, 4, 3, 2}>(context, product);
  if (product.rows_per_expert <= 64)
    return launch_product<K, kFormat, TileShape{2, 1, 64, 4, 3, 1}>(context, product);
  launch_product<K, kFormat, TileShape{2, 1, 128, 4, 2, 1}>(context, product);
}

}  // namespace

void multiply_codes(Context& context, const Product& product) {
  if (context.kernels() == Kernels::kFp4) return launch_by_rows<Kernels::kFp4>(context, product);
  launch_by_rows<Kernels::kFp4Emulated>(context, product);
}

}  // namespace halfbyte::cuda
