#pragma once

#include <vector>

#include "halfbyte/settings.h"
#include "model/parameters.h"

namespace halfbyte {

/// A recipe applied to a model: the one place that decides each tensor's format.
class PrecisionPlan {
 public:
  PrecisionPlan(const Recipe& recipe, const ParameterTable& parameters);

  const Recipe& recipe() const { return recipe_; }
  DType activation_type() const { return recipe_.format == Format::kFp32 ? DType::kF32 : DType::kBf16; }
  Format format(ParameterId id) const { return formats_[id]; }

  /// Whether the linear with this weight, if there is one, reads quantized activations.
  bool quantizes_input(ParameterId id) const { return id != kAbsent && quantizes_input_[id]; }
  /// For the input of weights in this format.
  Quantizer activation_quantizer(Format format) const;

  bool has_square_blocks(ParameterId id) const;

  /// The recipe's, for a quantized weight. Any other's backward reads what forward read.
  BackwardMode backward(ParameterId id) const;
  /// Whether backward needs a BF16 matrix of its own beside the quantized one.
  bool has_backward_copy(ParameterId id) const;

 private:
  Recipe recipe_;
  std::vector<Format> formats_;
  std::vector<bool> quantizes_input_;
};

}  // namespace halfbyte
