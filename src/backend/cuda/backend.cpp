#include <optional>
#include <unordered_map>
#include <utility>

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/graphs.h"
#include "backend/cuda/host_memory.h"
#include "backend/cuda/ops.h"
#include "core/check.h"

namespace halfbyte::cuda {
namespace {

/// Tells an op's kernels which layout its quantized rows have.
template <typename Op>
Op with_row_layout(Op op, const Context& context) {
  if constexpr (requires { op.quantized.holds_codes; }) op.quantized.holds_codes = context.multiplies_codes();
  if constexpr (requires { op.y.holds_codes; }) op.y.holds_codes = context.multiplies_codes();
  return op;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const BackendOptions& options) : context_(options) {}

  ~CudaBackend() override {
    cudaFree(staging_.data);
    cudaFree(window_staging_.data);
  }

  bool is_gpu() const override { return true; }
  std::string description() const override { return context_.properties().name; }
  std::string kernels() const override { return context_.kernels_name(); }
  bool is_integrated() const override { return context_.properties().integrated != 0; }

  Index free_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure its memory");
    return static_cast<Index>(free);
  }

  void* allocate(Index bytes) override { return context_.allocate(bytes); }

  void* allocate_on_host(Index bytes) override {
    auto memory = std::make_unique<HostMemory>(bytes);
    void* data = memory->data();
    on_host_.emplace(data, std::move(memory));
    return data;
  }

  void release(void* memory) noexcept override {
    cudaStreamSynchronize(context_.stream());
    if (on_host_.erase(memory) == 0) cudaFree(memory);
  }

  // The driver stages pageable memory before it returns, so the host's bytes are free at once.
  void upload(void* device, const void* host, Index bytes) override { copy(device, host, bytes); }

  void download(void* host, const void* device, Index bytes) override {
    copy(host, device, bytes);
    synchronize();
  }

  void copy(void* to, const void* from, Index bytes) override {
    if (bytes > 0)
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, context_.stream()), "copy memory");
  }

  void zero(void* device, Index bytes) override {
    if (bytes > 0) check(cudaMemsetAsync(device, 0, bytes, context_.stream()), "clear memory");
  }

  void synchronize() override { check(cudaStreamSynchronize(context_.stream()), "finish its work"); }

  StagedBatch stage(const Batch& batch, const AttentionShape& shape) override {
    StagedBatch staged = stage(stager_, staging_, batch, shape.without_window());
    if (shape.window > 0) {
      const StagedBatch windowed = stage(window_stager_, window_staging_, batch.for_window(), shape);
      staged.window_slots = windowed.slots;
      staged.window_schedule = windowed.schedule;
    }
    context_.scratch(schedule_of(staged).decode_scratch_bytes(shape));  // A replay cannot grow it.
    return staged;
  }

  /// The first use of a key runs as usual, which sizes the workspaces; the second is captured.
  void replay(std::uint64_t key, const std::function<void()>& work) override {
    if (std::exchange(graph_epoch_, context_.epoch()) != context_.epoch() ||
        std::ssize(graphs_) > kMostReplays) {
      graphs_.clear();
    }
    if (stager_.has_prefill()) return work();  // Its grids depend on the batch.
    const auto [entry, is_new] = graphs_.try_emplace(key);
    if (is_new) return work();
    if (entry->second.empty()) entry->second = capture(work);
    if (entry->second.empty()) {
      graphs_.clear();
      return work();
    }
    entry->second.launch(context_.stream());
  }

#define HB_DEFINE(Op) \
  void run(const Op& op) override { run_op(op); }
  HB_FOR_EACH_OP(HB_DEFINE)
#undef HB_DEFINE

 private:
  StagedBatch stage(Stager& stager, Workspace& space, const Batch& batch, const AttentionShape& shape) {
    const std::span<const std::byte> image = stager.prepare(batch, shape, context_.is_hopper());
    void* device = context_.reserve(space, std::ssize(image));
    const StagedBatch staged = stager.bind(device);
    upload(device, image.data(), std::ssize(image));
    return staged;
  }

  template <typename Op>
  void run_op(const Op& op) {
    if (recorder_) recorder_->count_op();
    enqueue(context_, with_row_layout(op, context_));
  }

  Graphs capture(const std::function<void()>& work) {
    recorder_.emplace(context_.stream());
    try {
      work();
      Graphs graphs = recorder_->finish();
      recorder_.reset();
      return graphs;
    } catch (...) {
      recorder_.reset();
      throw;
    }
  }

  Context context_;
  std::unordered_map<void*, std::unique_ptr<HostMemory>> on_host_;
  Stager stager_;
  Workspace staging_;
  Stager window_stager_;
  Workspace window_staging_;
  std::unordered_map<std::uint64_t, Graphs> graphs_;
  std::optional<Recorder> recorder_;
  std::uint64_t graph_epoch_ = 0;
};

}  // namespace
}  // namespace halfbyte::cuda

extern "C" __attribute__((visibility("default"))) halfbyte::Backend* halfbyte_open_cuda(
    const halfbyte::BackendOptions& options) {
  return new halfbyte::cuda::CudaBackend(options);
}
