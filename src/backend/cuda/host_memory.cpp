#include "backend/cuda/host_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <vector>

#include "backend/cuda/context.h"
#include "core/check.h"

namespace halfbyte::cuda {
namespace {

constexpr Index kPageBytes = 4096;
constexpr Index kMostThreads = 16;

/// Pinning would fault the pages in on one thread.
void touch(std::byte* data, Index bytes) {
  const Index share = round_up(
      ceil_div(bytes, std::clamp<Index>(std::thread::hardware_concurrency(), 1, kMostThreads)), kPageBytes);
  std::vector<std::jthread> threads;
  for (Index first = 0; first < bytes; first += share) {
    threads.emplace_back([=] {
      for (Index at = first; at < std::min(first + share, bytes); at += kPageBytes) data[at] = std::byte{0};
    });
  }
}

/// Pins pages of our own. Null unless kernels then see them at the same address, which under WSL2 they do
/// not.
void* map_and_pin(Index bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(data != MAP_FAILED, "the host has no room for ", bytes >> 20, " MiB of optimizer state");
  madvise(data, bytes, MADV_HUGEPAGE);
  madvise(data, bytes, MADV_DONTFORK);
  touch(static_cast<std::byte*>(data), bytes);
  if (cudaHostRegister(data, bytes, cudaHostRegisterMapped) == cudaSuccess) {
    void* seen_as = nullptr;
    if (cudaHostGetDevicePointer(&seen_as, data, 0) == cudaSuccess && seen_as == data) return data;
    cudaHostUnregister(data);
  }
  cudaGetLastError();
  munmap(data, bytes);
  return nullptr;
}

}  // namespace

HostMemory::HostMemory(Index bytes) : data_(map_and_pin(bytes)), bytes_(bytes), is_mapped_(data_ != nullptr) {
  if (is_mapped_) return;
  const cudaError_t status = cudaHostAlloc(&data_, bytes, cudaHostAllocMapped);
  cudaGetLastError();
  require(status == cudaSuccess, "the driver cannot pin ", bytes >> 20, " MiB of host memory (",
          cudaGetErrorString(status), "); lower engine.host_memory_gib, or set engine.offload to off");
  std::memset(data_, 0, bytes);
}

HostMemory::~HostMemory() {
  if (is_mapped_) {
    cudaHostUnregister(data_);
    munmap(data_, bytes_);
  } else {
    cudaFreeHost(data_);
  }
}

}  // namespace halfbyte::cuda
