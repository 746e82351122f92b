// A toolkit that compiles this can compile the back end: it has the headers and the newest instructions.

#include "backend/cuda/device/fp4.cuh"
#include "backend/cuda/device/packed.cuh"

namespace halfbyte::cuda {

__global__ void probe(const std::byte* square, float* result) {
  Fragment fragments[kPanelSteps];
  float sums[8] = {};
  Packed<Format::kNvfp4>::load(square, 0).widen(fragments);
  Mma<kCompilingForHopper>::begin();
  Mma<kCompilingForHopper>::add(sums, fragments[0], Operand<Along::kSum>(shared_base(), 0));
  Mma<kCompilingForHopper>::commit();
  Mma<kCompilingForHopper>::wait();
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
  fp4::add_16x8<!kCompilingForFp4>(sums, fp4::load_left(square, 0), {});
#endif
  *result = sums[0];
}

}  // namespace halfbyte::cuda
