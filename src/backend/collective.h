#pragma once

#include <span>

#include "backend/backend.h"

namespace halfbyte {

/// One trainer's place among those that share a run.
struct Rank {
  int index = 0;
  int count = 1;
};

/// A dense tensor of which every rank has a copy. A reduction ends at its owner, and a broadcast starts
/// there.
struct Owned {
  Tensor tensor;
  int owner = 0;
};

/// How trainers combine their work. Every rank makes the same calls in the same order, on tensors of the same
/// shapes in its own back end's memory. A call follows all that is enqueued, and has ended when it returns.
class Collective {
 public:
  explicit Collective(Rank rank) : rank_(rank) {}
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  virtual ~Collective() = default;

  Rank rank() const { return rank_; }

  /// The owner's copy of each tensor, F32 or BF16, becomes the sum of all copies. The others are unspecified.
  virtual void reduce(Backend& backend, std::span<const Owned> tensors) = 0;
  /// Every copy of each tensor becomes the owner's, byte for byte.
  virtual void broadcast(Backend& backend, std::span<const Owned> tensors) = 0;

 private:
  Rank rank_;
};

}  // namespace halfbyte
