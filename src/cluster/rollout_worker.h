#pragma once

#include <map>

#include "cluster/messages.h"
#include "cluster/weight_sync.h"
#include "sampler/sampler.h"

namespace halfbyte {

/// One of a cluster's samplers. It reads no file, and any other can redo its work.
class RolloutWorker {
 public:
  explicit RolloutWorker(const WorkerSpec& spec);

  /// Carries out a `RolloutCommand`, and returns a `RolloutReply`.
  Message exchange(ByteView body, std::span<const ByteView> blobs);

 private:
  void apply(const RolloutCommand& command);
  RolloutReply sample(double seconds);

  Settings settings_;
  std::unique_ptr<Backend> backend_;
  Model model_;
  MemoryPlan plan_;
  Weights weights_;
  WeightReceiver receiver_;
  Sampler sampler_;
  std::map<SampleId, SampleId> drivers_ids_;  ///< By the sampler's.
};

}  // namespace halfbyte
