#include "backend/cuda/context.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "core/check.h"

namespace halfbyte::cuda {
namespace {

constexpr int kStridedThreads = 256;
constexpr int kStridedBlocksPerProcessor = 16;
constexpr std::array<std::string_view, 4> kKernelNames = {"hopper", "portable", "fp4", "fp4-emulated"};

/// Hopper's kernels give way to their portable twins, which sum in the same order. FP4's have no such
/// stand-in.
Kernels choose_kernels(const std::string& asked, const cudaDeviceProp& card, const Features& code) {
  if (asked.empty()) return code.hopper ? Kernels::kHopper : code.fp4 ? Kernels::kFp4 : Kernels::kPortable;
  const auto* name = std::ranges::find(kKernelNames, asked);
  require(name != kKernelNames.end(), "the GPU has no \"", asked, "\" kernels; see engine.gpu_kernels");
  const auto kernels = static_cast<Kernels>(name - kKernelNames.begin());
  if (kernels == Kernels::kFp4) {
    require(card.major == 12, "the fp4 kernels need sm_120 or sm_121, and ", card.name, " is sm_", card.major,
            card.minor, "; set engine.gpu_kernels to portable");
    require(code.fp4, "this build has no fp4 kernels for ", card.name,
            "; install Halfbyte again with CUDA 12.9 or later, or set engine.gpu_kernels to portable");
  }
  return kernels == Kernels::kHopper && !code.hopper ? Kernels::kPortable : kernels;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(concat("CUDA could not ", what, ": ", cudaGetErrorString(status)));
}

Context::Context(const BackendOptions& options) : poison_(options.poison) {
  const cudaError_t status = cudaGetDeviceProperties(&properties_, 0);
  require(status != cudaErrorInsufficientDriver, "device \"cuda\": the NVIDIA driver is older than CUDA ",
          CUDART_VERSION / 1000,
          ", which built this package; update it, or install Halfbyte with an older toolkit");
  require(status == cudaSuccess, "device \"cuda\": ", cudaGetErrorString(status));
  Features code{};
  const cudaError_t loaded = read_features(code);
  cudaGetLastError();
  // A missing image shows as one of several errors, depending on the driver.
  require(loaded != cudaErrorNoKernelImageForDevice && loaded != cudaErrorInvalidSymbol &&
              loaded != cudaErrorSymbolNotFound && loaded != cudaErrorUnsupportedPtxVersion,
          "device \"cuda\": this build has no kernels for ", properties_.name, " (sm_", properties_.major,
          properties_.minor, "); install Halfbyte again from source on this machine");
  require(loaded == cudaSuccess, "device \"cuda\": ", cudaGetErrorString(loaded));
  kernels_ = choose_kernels(options.kernels, properties_, code);
  const cudaError_t started = cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
  require(started == cudaSuccess, "device \"cuda\": ", cudaGetErrorString(started));
}

Context::~Context() {
  cudaFree(scratch_.data);
  cudaStreamDestroy(stream_);
}

std::string Context::kernels_name() const { return std::string(kKernelNames[static_cast<int>(kernels_)]); }

void* Context::allocate(Index bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, std::max<Index>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    refuse(properties_.name, " has no room for ", bytes >> 20,
           " MiB more; close other programs that use it, or lower engine.kv_tokens or "
           "engine.micro_batch_tokens");
  }
  check(status, "allocate memory");
  if (poison_) check(cudaMemsetAsync(memory, 0xFF, bytes, stream_), "fill memory");
  return memory;
}

void* Context::reserve(Workspace& space, Index bytes) {
  if (bytes <= space.bytes) return space.data;
  constexpr Index kLeast = Index{1} << 20;
  constexpr Index kMostSlack = Index{1} << 26;
  check(cudaStreamSynchronize(stream_), "finish its work");
  check(cudaFree(space.data), "free memory");
  space = {};
  ++epoch_;
  const Index roomy = std::max(kLeast, bytes + std::min(bytes, kMostSlack));
  space = {allocate(roomy), roomy};
  return space.data;
}

void* Context::scratch(Index bytes) {
  void* memory = reserve(scratch_, bytes);
  if (poison_ && bytes > 0) check(cudaMemsetAsync(memory, 0xFF, bytes, stream_), "fill memory");
  return memory;
}

Grid Context::strided(Index count) const {
  const Index most = Index{processors()} * kStridedBlocksPerProcessor;
  return {static_cast<unsigned>(std::min(ceil_div(count, kStridedThreads), most)), kStridedThreads};
}

/// Every kernel asks for the same split of L1 and shared memory, because a processor can change it only when
/// it is idle, and kernels that start early leave it no such moment. On Hopper the other kernels run only to
/// be tested and timed, and so get what the smallest cards have.
void Context::prepare(const void* kernel) const {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "inspect a kernel");
  const bool is_held_back = properties_.major == 9 && !is_hopper();
  const std::size_t room = is_held_back ? kPortableSharedBytes : properties_.sharedMemPerBlockOptin;
  const auto percent = static_cast<int>(100 * room / properties_.sharedMemPerBlockOptin);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(room - attributes.sharedSizeBytes)),
        "prepare a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, percent),
        "prepare a kernel");
}

void Context::launch_untyped(const void* kernel, const Grid& grid, void** arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) return;
  if (prepared_.insert(kernel).second) prepare(kernel);
  follows_shrink_ = false;
  const bool starts_early = !std::exchange(holds_next_, false) && is_hopper();
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      grid.blocks, dim3(grid.threads),    static_cast<std::size_t>(grid.shared_bytes), stream_,
      &early,      starts_early ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace halfbyte::cuda
