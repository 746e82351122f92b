#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "backend/ops.h"

namespace halfbyte {

struct BackendOptions {
  int threads = 0;  ///< CPU workers; 0 for as many as this process may use.
  /// Forces a family of kernels: a value of engine.gpu_kernels, or a CPU instruction set. Empty for the best.
  std::string kernels{};
  bool poison = false;  ///< Fills new memory and scratch with 0xFF, to expose reads of unwritten bytes.
};

/// A device: memory, and coarse ops on views of it. Ops only enqueue, and run in order. A back end keeps
/// scratch memory of its own, which grows to the largest op seen. One thread uses it at a time.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual bool is_gpu() const = 0;
  /// Such as "NVIDIA H100 80GB HBM3" or "CPU (avx2, 2 threads)".
  virtual std::string description() const = 0;
  /// The family of kernels in use, as `BackendOptions::kernels` names it.
  virtual std::string kernels() const { return {}; }
  virtual Index free_bytes() const = 0;
  /// Whether it is a GPU whose memory is the host's.
  virtual bool is_integrated() const { return false; }

  /// 256-byte aligned, with unspecified contents. Throws InputError when the device is full.
  virtual void* allocate(Index bytes) = 0;
  /// Zeroed host memory, which the lean ops and the calls below take as they do the device's.
  virtual void* allocate_on_host(Index bytes) {
    void* memory = allocate(bytes);
    zero(memory, bytes);
    return memory;
  }

  virtual void release(void* memory) noexcept = 0;
  /// The host's bytes may be reused as soon as this returns.
  virtual void upload(void* device, const void* host, Index bytes) = 0;
  /// Waits for everything enqueued so far.
  virtual void download(void* host, const void* device, Index bytes) = 0;
  virtual void copy(void* to, const void* from, Index bytes) = 0;
  virtual void zero(void* device, Index bytes) = 0;
  virtual void synchronize() = 0;

  virtual StagedBatch stage(const Batch& batch, const AttentionShape& shape) = 0;

  /// About how many keys `replay` remembers at once.
  static constexpr Index kMostReplays = 1024;

  /// Runs `enqueue`, or replays what it enqueued earlier under the same key. The caller promises that equal
  /// keys mean the same ops on the same addresses, and that `enqueue` does nothing but run ops. The staged
  /// batch may differ in all but its numbers of rows and head rows.
  virtual void replay(std::uint64_t /*key*/, const std::function<void()>& enqueue) { enqueue(); }

#define HB_DECLARE(Op) virtual void run(const Op& op) = 0;
  HB_FOR_EACH_OP(HB_DECLARE)
#undef HB_DECLARE
};

template <typename T>
void upload(Backend& backend, void* device, std::span<const T> host) {
  backend.upload(device, host.data(), static_cast<Index>(host.size_bytes()));
}

template <typename T>
void download(Backend& backend, std::span<T> host, const void* device) {
  backend.download(host.data(), device, static_cast<Index>(host.size_bytes()));
}

}  // namespace halfbyte
