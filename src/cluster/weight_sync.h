#pragma once

// Weight sync: trainers send rollout workers the packed bytes that forward reads. Nothing is quantized again,
// so both sides must have the same kind of back end. After the first version only changes travel.

#include <functional>

#include "cluster/wire.h"
#include "model/weights.h"
#include "trainer/state.h"

namespace halfbyte {

/// A run of the weights' bytes. Both sides cut a model into the same ones.
struct Segment {
  ParameterId parameter = 0;
  std::byte* data = nullptr;  ///< In the back end's memory.
  Index bytes = 0;
};

/// Sends the parameters that one trainer owns. It keeps a copy of them, as last sent, on the host.
class WeightSender {
 public:
  using Sink = std::function<void(Bytes piece)>;

  /// Counts the weights as they are now as sent.
  WeightSender(Backend& backend, const Model& model, const Weights& weights, const StateLayout& layout);

  /// Sends the delta from the weights last sent to the current ones.
  void send_changes(const Sink& sink);
  /// Sends the weights last sent in full, for a receiver that has none.
  void send_full(const Sink& sink) const;
  Version version() const { return version_; }

 private:
  struct Copy {
    Index number;
    Segment segment;
    Bytes bytes;
  };

  Backend& backend_;
  const Weights& weights_;
  std::vector<Copy> copies_;
  Version version_;
};

/// Builds the next version in host memory, so that the sampler goes on with the last until it is whole.
class WeightReceiver {
 public:
  WeightReceiver(Backend& backend, const Model& model, Weights& weights);

  /// Throws if the piece is damaged, or changes a version that is not the one here.
  void take(ByteView piece);
  /// Throws, and leaves the weights as they were, unless every segment has reached `version`.
  void swap_to(Version version);

 private:
  struct Copy {
    Segment segment;
    std::byte* bytes = nullptr;
    std::optional<Version> version{};
    bool has_changed = false;
  };

  Backend& backend_;
  Weights& weights_;
  Arena host_;
  std::vector<Copy> copies_;
};

}  // namespace halfbyte
