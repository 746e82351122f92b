// Which instructions the code that the driver chose for this card was compiled with. The card's own
// capability cannot say: a build for sm_90 or sm_120 without its suffix, or PTX, has only portable kernels.

#include "backend/cuda/context.h"
#include "backend/cuda/device/basics.cuh"

namespace halfbyte::cuda {
namespace {

__device__ Features compiled_features{kCompilingForHopper, kCompilingForFp4};

}  // namespace

cudaError_t read_features(Features& features) {
  return cudaMemcpyFromSymbol(&features, compiled_features, sizeof features);
}

}  // namespace halfbyte::cuda
