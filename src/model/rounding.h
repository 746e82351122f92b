#pragma once

#include <filesystem>

#include "backend/arena.h"
#include "model/parameters.h"

namespace halfbyte {

/// Room for the rounding of `experts` of a parameter's matrices.
inline Rounding take_rounding(Arena& arena, const Parameter& parameter, Index experts) {
  const Index rows = experts * parameter.rows;
  return {arena.take(parameter.name + ".offsets", DType::kU8, rows, parameter.cols),
          arena.take(parameter.name + ".scales", DType::kU8, rows, parameter.cols / nvfp4::kBlock),
          arena.take(parameter.name + ".amax", DType::kF32, experts, 1)};
}

/// Where a model's calibrated rounding comes from: a file, or a calibration that is under way.
class RoundingSource {
 public:
  virtual ~RoundingSource() = default;

  virtual bool has(const Parameter& parameter) const = 0;
  /// Fills `out` for the experts from `first` on.
  virtual void read(Backend& backend, const Parameter& parameter, Index first, const Rounding& out) const = 0;
  /// Writes it beside a model's weights.
  virtual void save(const std::filesystem::path& folder) const = 0;
};

}  // namespace halfbyte
