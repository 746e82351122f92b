#include <algorithm>
#include <cstdlib>
#include <cstring>

#if defined(__aarch64__)
#include <sys/auxv.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "backend/cpu/host.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/staging.h"
#include "backend/open.h"
#include "core/check.h"

namespace halfbyte {
namespace cpu {
namespace {

constexpr int kMostThreads = 1024;
constexpr Index kLeastPieceBytes = Index{1} << 20;

struct Family {
  const char* name;
  const Kernels* kernels;
  bool is_listed = true;  ///< Otherwise it is for tests, and is opened only by name.
};

#if defined(__x86_64__)
/// Linux lends the tiles only to a process that has asked, since they make each signal's frame larger.
bool may_use_amx() {
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

/// Only backward takes the tiles, because they round otherwise than every family's forward does.
template <const Kernels& kFamily, Kernel<LinearBackward>* kBackward>
const Kernels* with_backward() {
  static const Kernels kKernels = [] {
    Kernels kernels = kFamily;
    kernels.run_LinearBackward = kBackward;
    return kernels;
  }();
  return &kKernels;
}
#endif

/// Best first. The features are those that CMakeLists.txt compiles each family with.
std::vector<Family> runnable_families() {
  std::vector<Family> families;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
      families.push_back({"avx512", &avx512::kKernels});
      if (__builtin_cpu_supports("avx512bf16")) {
        // AMD's BF16 dot product does twice the work of an FMA in the same time, which Intel's does not.
        families.insert(__builtin_cpu_is("amd") ? families.begin() : families.end(),
                        {"avx512_bf16", &avx512_bf16::kKernels});
        static const bool kHasAmx = may_use_amx();
        if (kHasAmx)
          families.insert(families.begin(),
                          {"amx", with_backward<avx512::kKernels, avx512_bf16::run_on_tiles>()});
        families.push_back(
            {"amx_emulated", with_backward<avx512::kKernels, avx512_bf16::run_on_emulated_tiles>(), false});
      }
    }
    families.push_back({"avx2", &avx2::kKernels});
    families.push_back({"amx_emulated", with_backward<avx2::kKernels, avx2::run_on_emulated_tiles>(), false});
  }
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) families.push_back({"neon", &neon::kKernels});
#endif
  families.push_back({"portable", &portable::kKernels});
  return families;
}

/// Each op has ended by the time that `run` returns.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Family& family, int threads, bool poison)
      : name_(family.name), kernels_(*family.kernels), poison_(poison), workers_(threads, poison) {}

  bool is_gpu() const override { return false; }

  std::string description() const override {
    return concat("CPU (", name_, ", ", workers_.threads(),
                  workers_.threads() == 1 ? " thread)" : " threads)");
  }

  Index free_bytes() const override { return available_memory(); }
  void* allocate(Index bytes) override { return allocate_aligned(bytes, poison_); }
  void release(void* memory) noexcept override { std::free(memory); }
  void upload(void* device, const void* host, Index bytes) override { copy(device, host, bytes); }
  void download(void* host, const void* device, Index bytes) override { copy(host, device, bytes); }
  void synchronize() override {}

  void copy(void* to, const void* from, Index bytes) override {
    in_pieces(bytes, [&](Index first, Index count) {
      std::memcpy(static_cast<std::byte*>(to) + first, static_cast<const std::byte*>(from) + first, count);
    });
  }

  void zero(void* device, Index bytes) override {
    in_pieces(bytes, [&](Index first, Index count) {
      std::memset(static_cast<std::byte*>(device) + first, 0, count);
    });
  }

  StagedBatch stage(const Batch& batch, const AttentionShape& shape) override {
    StagedBatch staged = staging_.stage(batch, shape.without_window());
    if (shape.window > 0) {
      const StagedBatch windowed = window_staging_.stage(batch.for_window(), shape);
      staged.window_slots = windowed.slots;
      staged.window_schedule = windowed.schedule;
    }
    return staged;
  }

#define HB_DEFINE(Op) \
  void run(const Op& op) override { kernels_.run_##Op(workers_, op); }
  HB_FOR_EACH_OP(HB_DEFINE)
#undef HB_DEFINE

 private:
  /// One piece for each thread at most: the C library keeps a copy out of the cache only if it is large.
  template <typename Body>
  void in_pieces(Index bytes, const Body& body) {
    const Index pieces = std::min<Index>(ceil_div(bytes, kLeastPieceBytes), workers_.threads());
    workers_.for_each(pieces, bytes, [&](Index piece, Scratch&) {
      body(bytes * piece / pieces, bytes * (piece + 1) / pieces - bytes * piece / pieces);
    });
  }

  const char* name_;
  const Kernels& kernels_;
  bool poison_;
  Staging staging_;
  Staging window_staging_;
  Workers workers_;
};

}  // namespace
}  // namespace cpu

std::vector<std::string> cpu_kernel_families() {
  std::vector<std::string> names;
  for (const cpu::Family& family : cpu::runnable_families()) {
    if (family.is_listed) names.emplace_back(family.name);
  }
  return names;
}

std::unique_ptr<Backend> open_cpu_backend(const BackendOptions& options) {
  require(options.threads >= 0 && options.threads <= cpu::kMostThreads, "threads is ", options.threads,
          "; use 1 to ", cpu::kMostThreads, ", or 0 for every core");
  const int threads = options.threads > 0 ? options.threads : cpu::usable_cores();
  std::string choices;
  for (const cpu::Family& family : cpu::runnable_families()) {
    if (options.kernels.empty() || options.kernels == family.name) {
      return std::make_unique<cpu::CpuBackend>(family, threads, options.poison);
    }
    if (family.is_listed) choices += concat(choices.empty() ? "" : ", ", '"', family.name, '"');
  }
  refuse("this CPU cannot run the \"", options.kernels, "\" kernels; use one of ", choices);
}

}  // namespace halfbyte
