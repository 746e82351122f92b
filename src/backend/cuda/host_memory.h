#pragma once

#include "core/numeric.h"

namespace halfbyte::cuda {

/// Zeroed host memory that kernels can address as the host does. `cudaHostAlloc` is several times slower than
/// pinning our own pages, so it serves only where that fails.
class HostMemory {
 public:
  explicit HostMemory(Index bytes);
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;
  ~HostMemory();

  void* data() const { return data_; }

 private:
  void* data_;
  Index bytes_;
  bool is_mapped_;
};

}  // namespace halfbyte::cuda
