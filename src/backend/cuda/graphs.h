#pragma once

// A recorded step. The host takes time for each kernel of a graph before the GPU starts on the first, so a
// step is a few graphs of growing length: each is launched while the one before it runs.

#include <cuda_runtime.h>

#include <memory>
#include <type_traits>
#include <vector>

namespace halfbyte::cuda {

class Graphs {
 public:
  bool empty() const { return parts_.empty(); }
  void launch(cudaStream_t stream) const;

 private:
  friend class Recorder;

  struct Destroy {
    void operator()(cudaGraphExec_t graph) const { cudaGraphExecDestroy(graph); }
  };

  std::vector<std::unique_ptr<std::remove_pointer_t<cudaGraphExec_t>, Destroy>> parts_;
};

/// While it lives, the stream's work is recorded and does not run.
class Recorder {
 public:
  explicit Recorder(cudaStream_t stream);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  /// Call it ahead of each op.
  void count_op();
  /// Empty if the GPU has no room for them.
  Graphs finish();

 private:
  void begin_part();
  void end_part();

  cudaStream_t stream_;
  Graphs graphs_;
  int ops_ = 0;
  bool is_recording_ = false;
  bool has_room_ = true;
};

}  // namespace halfbyte::cuda
