#pragma once

#include <span>
#include <string_view>

#include "halfbyte/settings.h"
#include "tools/simulator/measured.h"

namespace halfbyte::simulator {

/// A GPU, by its datasheet. FLOP/s are dense.
struct Card {
  static std::span<const Card> all();
  static const Card& named(std::string_view name);

  /// Whether the engine was timed on it. The others' rates are projections.
  bool is_measured() const;
  /// The H100's, scaled by the two datasheets. Delays and the host link stay as they are.
  Rates rates() const;
  /// How many times faster than in BF16 it multiplies two operands of `format`.
  double gain(Format format) const;

  std::string_view name;
  double memory_gib;  ///< What a process can have.
  double bandwidth;
  double bf16;
  double mxfp8;
  double nvfp4;
  double link;  ///< NVLink, one way.
};

}  // namespace halfbyte::simulator
