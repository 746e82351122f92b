#include "backend/cuda/graphs.h"

#include <algorithm>
#include <array>

#include "backend/cuda/context.h"

namespace halfbyte::cuda {
namespace {

/// The ops that start a new graph. A kernel runs at least ten times as long as it takes to launch.
constexpr std::array kCuts = {12, 84};

}  // namespace

void Graphs::launch(cudaStream_t stream) const {
  for (const auto& part : parts_) check(cudaGraphLaunch(part.get(), stream), "replay a graph");
}

Recorder::Recorder(cudaStream_t stream) : stream_(stream) { begin_part(); }

Recorder::~Recorder() {
  cudaGraph_t graph = nullptr;
  if (is_recording_ && cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
}

void Recorder::count_op() {
  if (std::ranges::count(kCuts, ops_++) == 0) return;
  end_part();
  begin_part();
}

Graphs Recorder::finish() {
  end_part();
  return has_room_ ? std::move(graphs_) : Graphs{};
}

void Recorder::begin_part() {
  check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "begin a graph");
  is_recording_ = true;
}

void Recorder::end_part() {
  cudaGraph_t graph = nullptr;
  is_recording_ = false;
  check(cudaStreamEndCapture(stream_, &graph), "capture a graph");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph, 0);
  cudaGraphDestroy(graph);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    has_room_ = false;
    return;
  }
  check(status, "instantiate a graph");
  graphs_.parts_.emplace_back(executable);
}

}  // namespace halfbyte::cuda
