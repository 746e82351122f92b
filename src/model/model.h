#pragma once

#include "cache/spec.h"
#include "model/precision.h"
#include "settings/checks.h"

namespace halfbyte {

/// A model without its weights.
struct Model {
  Model(ModelConfig model_config, const Recipe& recipe)
      : config(std::move(model_config)), parameters(config), precision(recipe, parameters) {
    for (const LayerSpec& layer : config.layers) {
      cache.layers.push_back(
          {precision.activation_type(), layer.attention.shape.kv_heads, layer.attention.shape.head_dim});
    }
  }

  /// The same model as its trainer runs it, which is another only under `Recipe::trainer_format`.
  Model for_trainer() const {
    Model trainer = *this;
    trainer.precision = {trainer_recipe(precision.recipe()), parameters};
    return trainer;
  }

  bool trainer_differs() const {
    return trainer_recipe(precision.recipe()).format != precision.recipe().format;
  }

  ModelConfig config;
  ParameterTable parameters;
  PrecisionPlan precision;
  CacheSpec cache;
};

}  // namespace halfbyte
