#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "backend/arena.h"

namespace halfbyte {

/// One allocation in which sampling and training take turns:
///
///   training   | gradients | the trainer's activations ...               |
///   sampling   |           ... the KV cache and the sampler's activations |
///
/// The cache reaches into the gradients only while none is pending. They are all zero then, and are zeroed
/// again before their next use. Each side says when it starts, and so the other learns that its contents are
/// gone.
class PhaseMemory {
 public:
  PhaseMemory(Backend& backend, Index gradient_bytes, Index bytes)
      : backend_(backend), gradient_bytes_(gradient_bytes) {
    arena_.build(
        backend, [&](Arena& arena) { arena.take("shared", DType::kU8, 1, bytes); },
        "the gradients and the KV cache", "close other programs, or set engine.device_memory_gib");
  }

  std::span<std::byte> for_gradients() const { return whole().first(gradient_bytes_); }
  std::span<std::byte> for_training() const { return whole().subspan(gradient_bytes_); }
  Index room_for_sampling() const { return arena_.bytes() - (has_gradient_ ? gradient_bytes_ : 0); }
  std::span<std::byte> for_sampling(Index bytes) const { return whole().last(bytes); }

  /// Returns whether the sampler's bytes are as it left them.
  bool start_sampling(Index bytes) {
    intact_bytes_ = std::min(intact_bytes_, arena_.bytes() - bytes);
    return std::exchange(is_sampling_, true);
  }

  /// Before anything uses the trainer's activations or the gradients.
  void start_training() {
    is_sampling_ = false;
    if (intact_bytes_ < gradient_bytes_)
      backend_.zero(whole().data() + intact_bytes_, gradient_bytes_ - intact_bytes_);
    intact_bytes_ = gradient_bytes_;
  }

  bool is_sampling() const { return is_sampling_; }
  void set_has_gradient(bool is_pending) { has_gradient_ = is_pending; }

 private:
  std::span<std::byte> whole() const {
    return {static_cast<std::byte*>(arena_.data()), static_cast<std::size_t>(arena_.bytes())};
  }

  Backend& backend_;
  Index gradient_bytes_;
  Arena arena_;
  Index intact_bytes_ = 0;  ///< The gradients' bytes from here on hold what the sampler left.
  bool is_sampling_ = false;
  bool has_gradient_ = false;
};

}  // namespace halfbyte
