#pragma once

// What a model's published weights take, whatever the machine.

#include <optional>

#include "model/model.h"

namespace halfbyte {

Index published_bytes(const Parameter& parameter, Format format);

/// The size of a model's published weights, or of one layer's, as the sampler holds them.
Index weight_bytes(const Model& model, std::optional<int> only_layer = {});

/// The bytes that a decode step reads under BF16, over those under the model's recipe, at even routing.
double decode_speedup(const Model& model, Index batch, Index context);

}  // namespace halfbyte
