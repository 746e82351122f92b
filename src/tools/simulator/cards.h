#pragma once

#include <span>
#include <string_view>

#include "engine/plan.h"
#include "tools/simulator/measured.h"

namespace halfbyte::simulator {

/// A GPU, by its datasheet. FLOP/s are dense.
struct Card {
  static std::span<const Card> all();
  /// Letter case, punctuation and brands do not count, so "NVIDIA GeForce RTX 4090" is "rtx-4090".
  static const Card& named(std::string_view name);

  /// Whether the engine was timed on it. The others' rates are projections.
  bool is_measured() const;
  /// The H100's, scaled by the two datasheets. Delays and the host link stay as they are.
  Rates rates() const;
  /// How many times faster than in BF16 it multiplies two operands of `format`.
  double gain(Format format) const;
  /// Its memory, beside a host that has `host_gib`.
  Capacity capacity(double host_gib) const;

  std::string_view name;
  double memory_gib;  ///< What a process can have.
  double bandwidth;
  double bf16;
  double mxfp8;
  double nvfp4;
  double link;  ///< To another card, one way: NVLink, or else PCIe or its network port.
  bool is_integrated = false;
};

}  // namespace halfbyte::simulator
