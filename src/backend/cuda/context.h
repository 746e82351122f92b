#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <unordered_set>
#include <utility>

#include "backend/backend.h"

namespace halfbyte::cuda {

/// Throws if a CUDA call failed. `what` completes "CUDA could not ...".
void check(cudaError_t status, const char* what);

/// The least shared memory that any card with BF16 tensor cores gives a block.
inline constexpr int kPortableSharedBytes = 99 << 10;

/// The last two are the portable ones, but for products of two NVFP4 operands.
enum class Kernels : std::uint8_t { kHopper, kPortable, kFp4, kFp4Emulated };

/// The instructions, beyond sm_80's, that this library's code for the GPU has.
struct Features {
  bool hopper;
  bool fp4;
};

/// Fails if the library has no code for the GPU.
cudaError_t read_features(Features& features);

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
};

/// Device memory that only ever grows.
struct Workspace {
  void* data = nullptr;
  Index bytes = 0;
};

/// One GPU and one stream: what every op needs to launch its kernels.
class Context {
 public:
  explicit Context(const BackendOptions& options);
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  const cudaDeviceProp& properties() const { return properties_; }
  int processors() const { return properties_.multiProcessorCount; }
  /// Whether kernels may use Hopper's own instructions, rather than their portable twins.
  bool is_hopper() const { return kernels_ == Kernels::kHopper; }
  /// Whether NVFP4 activations stay as codes, rather than widen to BF16.
  bool multiplies_codes() const { return kernels_ == Kernels::kFp4 || kernels_ == Kernels::kFp4Emulated; }
  Kernels kernels() const { return kernels_; }
  std::string kernels_name() const;
  cudaStream_t stream() const { return stream_; }

  void* allocate(Index bytes);
  /// Room for `bytes` in `space`, whose contents are lost if it has to move.
  void* reserve(Workspace& space, Index bytes);
  /// Memory for the length of one op.
  void* scratch(Index bytes);
  /// Changes whenever a workspace moves, which makes every captured graph stale.
  std::uint64_t epoch() const { return epoch_; }

  /// On Hopper a kernel may start before the one ahead of it ends, so in every kernel some thread
  /// calls `await_earlier_kernels`.
  template <typename... Parameters, typename... Arguments>
  void launch(void (*kernel)(Parameters...), const Grid& grid, const Arguments&... arguments) {
    [&](Parameters... converted) {
      void* pointers[] = {&converted...};
      launch_untyped(reinterpret_cast<const void*>(kernel), grid, pointers);
    }(arguments...);
  }

  /// Kernels read packed weights ahead of their turn, so one that writes them holds the next launch back.
  void hold_next_launch() { holds_next_ = true; }

  /// Says that a product has waited for these `Dispatch::offsets`, and returns whether an earlier one had
  /// too: then they and their tokens may be read ahead of their turn. Routing passes null.
  bool settle_offsets(const void* offsets) { return std::exchange(settled_offsets_, offsets) == offsets; }

  /// Says that the latest kernel admits the next only once its own inputs are ready, and that it writes
  /// nothing but an adapter's thin tensors. The product that they are for can then run beside it.
  void mark_shrink() { follows_shrink_ = true; }
  bool follows_shrink() const { return follows_shrink_; }

  /// At least `shared_bytes`, and so many that no two such blocks share a processor. Blocks that start early
  /// crowd on the first processors to come free, though they may be too few to fill the rest.
  int to_be_alone(int shared_bytes) const {
    return std::max(shared_bytes,
                    is_hopper() ? static_cast<int>(properties_.sharedMemPerMultiprocessor / 2) : 0);
  }

  /// A grid for a kernel that strides over `count` items, a thread at a time.
  Grid strided(Index count) const;

 private:
  void prepare(const void* kernel) const;
  void launch_untyped(const void* kernel, const Grid& grid, void** arguments);

  cudaDeviceProp properties_{};
  Kernels kernels_ = Kernels::kPortable;
  bool poison_;
  cudaStream_t stream_ = nullptr;
  bool holds_next_ = false;
  bool follows_shrink_ = false;
  const void* settled_offsets_ = nullptr;
  Workspace scratch_;
  std::uint64_t epoch_ = 0;
  std::unordered_set<const void*> prepared_;
};

}  // namespace halfbyte::cuda
