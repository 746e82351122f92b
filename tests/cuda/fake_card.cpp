// For test_fake_card.py: opens a `Context` and pins memory, on a CUDA runtime that the arguments describe.
//
//   fake_card CAPABILITY CODE KERNELS HOST

#include <cstring>
#include <iostream>
#include <string_view>

#include "backend/cuda/context.h"
#include "backend/cuda/host_memory.h"

namespace {

int capability = 0;
std::string_view code;  ///< "hopper", "fp4", "plain", or "none" for the card.
std::string_view host;  ///< "linux", "wsl2", or "wsl2-full" if it can pin no more.
int pinned = 0;

}  // namespace

cudaError_t halfbyte::cuda::read_features(Features& features) {
  features = {code == "hopper", code == "fp4"};
  return code == "none" ? cudaErrorNoKernelImageForDevice : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  std::strcpy(card->name, "Fake");
  card->major = capability / 10;
  card->minor = capability % 10;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** seen_as, void* data, unsigned) {
  *seen_as = host == "linux" ? data : &pinned;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned) {
  if (host != "wsl2") return cudaErrorMemoryAllocation;
  *data = std::memset(std::malloc(bytes), 0xFF, bytes);
  return ++pinned, cudaSuccess;
}

cudaError_t cudaFreeHost(void* data) { return std::free(data), --pinned, cudaSuccess; }
cudaError_t cudaHostRegister(void*, std::size_t, unsigned) { return ++pinned, cudaSuccess; }
cudaError_t cudaHostUnregister(void*) { return --pinned, cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaFree(void*) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaSuccess ? "no error" : "out of memory";
}

int main(int, char** arguments) {
  capability = std::stoi(arguments[1]);
  code = arguments[2];
  host = arguments[4];
  try {
    std::cout << halfbyte::cuda::Context({.kernels = arguments[3]}).kernels_name();
    const halfbyte::cuda::HostMemory memory(1 << 20);
    if (pinned != 1 || static_cast<const char*>(memory.data())[12345] != 0) return 1;
  } catch (const std::exception& error) {
    std::cout << "refused: " << error.what();
  }
  return pinned;
}
