#include "backend/open.h"

#include <dlfcn.h>

#include <array>
#include <filesystem>
#include <string>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr const char* kCudaLibrary = "libhalfbyte_cuda.so";

}  // namespace

std::filesystem::path beside_library(const char* name) {
  Dl_info info{};
  ensure(dladdr(reinterpret_cast<void*>(&gpu_is_present), &info) != 0, "cannot locate the Halfbyte library");
  return std::filesystem::absolute(info.dli_fname).parent_path() / name;
}

Gpu find_gpu() {
  constexpr int kNoDevice = 100;     // CUDA_ERROR_NO_DEVICE
  constexpr int kMajorVersion = 75;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, and then its MINOR.
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (driver == nullptr)
    return {"the NVIDIA driver (libcuda.so.1) is missing; install it (a container needs --gpus all)"};
  const auto call = [&](const char* name, auto... arguments) {
    auto* function = reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(driver, name));
    return function == nullptr ? -1 : function(arguments...);
  };
  Gpu gpu{.has_driver = true};
  call("cuDriverGetVersion", &gpu.driver_version);
  const int status = call("cuInit", 0U);
  int count = 0;
  if (status != 0 && status != kNoDevice) {
    gpu.fault =
        concat("the NVIDIA driver fails to start, with CUDA error ", status, "; see what `nvidia-smi` says");
  } else if (status != 0 || call("cuDeviceGetCount", &count) != 0 || count == 0) {
    gpu.fault = "the NVIDIA driver reports no GPU; check `nvidia-smi` and CUDA_VISIBLE_DEVICES";
  } else {
    std::array<char, 256> name{};
    call("cuDeviceGetName", name.data(), static_cast<int>(name.size()) - 1, 0);
    call("cuDeviceGetAttribute", &gpu.major, kMajorVersion, 0);
    call("cuDeviceGetAttribute", &gpu.minor, kMajorVersion + 1, 0);
    gpu.name = name.data();
  }
  return gpu;
}

bool gpu_is_present() { return find_gpu().fault.empty(); }

Gpu require_usable_gpu() {
  Gpu gpu = find_gpu();
  require(gpu.fault.empty(), "device \"cuda\": ", gpu.fault, ", or use --device cpu");
  require(gpu.major >= 8, "device \"cuda\": ", gpu.name, " (sm_", gpu.major, gpu.minor,
          ") has no BF16 tensor cores, and Halfbyte needs sm_80 or later; use --device cpu");
  const std::filesystem::path path = beside_library(kCudaLibrary);
  require(
      std::filesystem::exists(path), "device \"cuda\": this build has no CUDA back end (", path.string(),
      " is missing); install Halfbyte again on this machine, with a driver of version 580 or later or the "
      "nvcc of CUDA ",
      gpu.major < 10 ? "12.4" : "12.9", " or later on PATH. `pip install -v` says why a toolkit is not used");
  return gpu;
}

std::unique_ptr<Backend> open_cuda_backend(const BackendOptions& options) {
  require_usable_gpu();
  const std::filesystem::path path = beside_library(kCudaLibrary);
  // Never closed: the back end's code and exception types must outlive every use of them.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) refuse("device \"cuda\": ", dlerror());  // NOLINT(concurrency-mt-unsafe)
  auto* create = reinterpret_cast<Backend* (*)(const BackendOptions&)>(dlsym(library, "halfbyte_open_cuda"));
  require(create != nullptr, path.string(), " is not Halfbyte's CUDA back end; install Halfbyte again");
  return std::unique_ptr<Backend>(create(options));
}

}  // namespace halfbyte
