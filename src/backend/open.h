#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace halfbyte {

std::unique_ptr<Backend> open_cpu_backend(const BackendOptions& options = {});

/// The values of `BackendOptions::kernels` that this CPU can run, best first.
std::vector<std::string> cpu_kernel_families();

/// Loads the CUDA library that lies beside this one. Throws InputError, saying what is missing, when there
/// is no such library, driver or usable GPU.
std::unique_ptr<Backend> open_cuda_backend(const BackendOptions& options = {});

/// What the driver says of the first GPU, without making a context on it.
struct Gpu {
  std::string fault{};  ///< Why there is none, with the mend; empty if there is one.
  bool has_driver = false;
  int driver_version = 0;  ///< Of the newest CUDA that it runs: 13000 for 13.0.
  std::string name{};
  int major = 0;
  int minor = 0;
};

Gpu find_gpu();

/// Refuses, as `open_cuda_backend` does, unless this build could use it.
Gpu require_usable_gpu();

/// A file that is installed with this library.
std::filesystem::path beside_library(const char* name);

/// Whether the driver reports a GPU, whatever this build can do with it.
bool gpu_is_present();

}  // namespace halfbyte
