#pragma once

#include "halfbyte/loop.h"
#include "layerwise/layer.h"

namespace halfbyte::audit {

/// The relative RMS errors of what `recipe` quantizes in a layer: "weight_error" and
/// "activation_error" without 4/6, and each with "_four_over_six". Activations are those of `plain` on
/// `stream`, and each row counts alike. A figure is NaN where nothing is quantized so.
Metrics quantization_errors(Backend& backend, const layerwise::Corpus& corpus, layerwise::Layer& plain,
                            const Tensor& stream, Recipe recipe);

}  // namespace halfbyte::audit
