#pragma once

// The driver's side of the transport. Weights and gradients go from worker to worker as blobs, which the
// caller keeps where it likes (Ray: in its object store). The driver sees only their numbers.

#include <memory>
#include <utility>

#include "cluster/wire.h"

namespace halfbyte {

/// Trainers have their ranks, and samplers the numbers after those. None is used twice.
using WorkerId = int;
using BlobId = std::int64_t;

/// Pass `body` and the blobs to the worker's `exchange`, after its earlier calls, and bring back its
/// message.
struct Call {
  WorkerId worker = 0;
  Bytes body{};
  std::vector<BlobId> blobs{};
};

/// A counted reference to a blob, like Ray's ObjectRef. The caller must keep the blob while any copy lasts.
struct BlobRef {
  std::shared_ptr<const BlobId> id;
  Index bytes = 0;
};

class Outbox {
 public:
  BlobRef hold(BlobId id, Index bytes) {
    const auto release = [released = released_](const BlobId* held) {
      released->push_back(*held);
      delete held;
    };
    return {{new BlobId(id), release}, bytes};
  }

  void send(WorkerId worker, Bytes body, std::span<const BlobRef> blobs) {
    Call& call = calls_.emplace_back(Call{worker, std::move(body)});
    for (const BlobRef& blob : blobs) call.blobs.push_back(*blob.id);
  }

  std::vector<Call> take_calls() { return std::exchange(calls_, {}); }
  /// The blobs that no call after those already taken will name.
  std::vector<BlobId> take_released() { return std::exchange(*released_, {}); }

 private:
  std::vector<Call> calls_;
  std::shared_ptr<std::vector<BlobId>> released_ = std::make_shared<std::vector<BlobId>>();
};

}  // namespace halfbyte
