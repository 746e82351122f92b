// NCCL and the driver are opened on demand, so their few declarations that we need are stated here.

#include "backend/nccl.h"

#include <dlfcn.h>

#include <chrono>
#include <thread>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr int kUint8 = 1;  // ncclDataType_t
constexpr int kFloat32 = 7;
constexpr int kBfloat16 = 9;
constexpr int kSum = 0;  // ncclRedOp_t
/// The default stream. The back end's does not wait for it, nor it for the back end's.
constexpr void* kStream = nullptr;

/// Never closed, since NCCL has threads of its own.
class Library {
 public:
  Library(const std::string& name, const char* mend)
      : name_(name), handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) {
      refuse("trainers on GPUs need ", name, " (", dlerror(), "); ", mend);  // NOLINT(concurrency-mt-unsafe)
    }
  }

  template <typename Signature>
  Signature* find(const char* function) const {
    auto* address = reinterpret_cast<Signature*>(dlsym(handle_, function));
    require(address != nullptr, name_, " has no ", function, "; install a newer one");
    return address;
  }

  template <typename Result = int, typename... Arguments>
  Result call(const char* function, Arguments... arguments) const {
    return find<Result(Arguments...)>(function)(arguments...);
  }

 private:
  std::string name_;
  void* handle_;
};

class Nccl final : public Collective {
 public:
  Nccl(const NcclOptions& options, Rank rank, const std::function<void(NcclId&)>& agree)
      : Collective(rank),
        most_seconds_(options.most_seconds),
        nccl_(options.library, "install it on every machine with `pip install nvidia-nccl-cu13`"),
        driver_(options.driver, "install NVIDIA's driver, or use --device cpu") {
    int device = 0;
    driver("cuInit", 0U);
    driver("cuDeviceGet", &device, 0);
    driver("cuDevicePrimaryCtxRetain", &context_, device);  // The one that the back end uses.
    driver("cuCtxSetCurrent", context_);
    NcclId id{};
    if (rank.index == 0) nccl("ncclGetUniqueId", &id);
    agree(id);
    nccl("ncclCommInitRank", &communicator_, rank.count, id, rank.index);
  }

  ~Nccl() override { abort_(communicator_); }

  void reduce(Backend& backend, std::span<const Owned> tensors) override {
    as_one_launch(backend, tensors, [&](const Tensor& tensor, int owner) {
      nccl("ncclReduce", tensor.data, tensor.data, static_cast<std::size_t>(tensor.size()),
           tensor.dtype == DType::kBf16 ? kBfloat16 : kFloat32, kSum, owner, communicator_, kStream);
    });
  }

  void broadcast(Backend& backend, std::span<const Owned> tensors) override {
    as_one_launch(backend, tensors, [&](const Tensor& tensor, int owner) {
      nccl("ncclBroadcast", tensor.data, tensor.data, static_cast<std::size_t>(tensor.bytes()), kUint8, owner,
           communicator_, kStream);
    });
  }

 private:
  void as_one_launch(Backend& backend, std::span<const Owned> tensors, const auto& enqueue) {
    backend.synchronize();
    driver("cuCtxSetCurrent", context_);
    nccl("ncclGroupStart");
    for (const auto& [tensor, owner] : tensors) enqueue(tensor, owner);
    nccl("ncclGroupEnd");
    await_stream();
  }

  /// Waiting in the driver would last for ever once a link is cut, since NCCL's kernels then never end.
  void await_stream() const {
    using namespace std::chrono;
    constexpr int kNotReady = 600;  // CUDA_ERROR_NOT_READY
    const auto deadline = steady_clock::now() + duration<double>(most_seconds_);
    while (driver_.call("cuStreamQuery", kStream) == kNotReady) {
      int status = 0;
      nccl("ncclCommGetAsyncError", communicator_, &status);
      check_nccl("a collective", status);
      if (steady_clock::now() > deadline)
        throw std::runtime_error(
            concat("the other trainers have not answered over NCCL for ", most_seconds_, " s"));
      std::this_thread::sleep_for(50us);
    }
    driver("cuStreamSynchronize", kStream);
  }

  void nccl(const char* function, auto... arguments) const {
    check_nccl(function, nccl_.call(function, arguments...));
  }

  void check_nccl(const char* what, int status) const {
    if (status == 0) return;
    throw std::runtime_error(concat(what, " failed: ", nccl_.call<const char*>("ncclGetErrorString", status),
                                    " (", nccl_.call<const char*>("ncclGetLastError", communicator_),
                                    "); NCCL_DEBUG=INFO says more"));
  }

  void driver(const char* function, auto... arguments) const {
    if (const int status = driver_.call(function, arguments...); status != 0) {
      throw std::runtime_error(concat(function, " failed with CUDA error ", status));
    }
  }

  double most_seconds_;
  Library nccl_;
  Library driver_;
  /// Unlike ncclCommDestroy, it waits for no other rank.
  int (*abort_)(void*) = nccl_.find<int(void*)>("ncclCommAbort");
  void* context_ = nullptr;
  void* communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<Collective> open_nccl(const NcclOptions& options, Rank rank,
                                      const std::function<void(NcclId&)>& agree) {
  return std::make_unique<Nccl>(options, rank, agree);
}

}  // namespace halfbyte
