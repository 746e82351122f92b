#pragma once

#include <algorithm>

#include "cache/spec.h"
#include "core/check.h"
#include "model/precision.h"
#include "model/rounding.h"
#include "settings/checks.h"

namespace halfbyte {

/// A model without its weights.
struct Model {
  Model(ModelConfig model_config, const Recipe& recipe, std::span<const AdapterSpec> adapters = {})
      : config(std::move(model_config)), parameters(config, adapters), precision(recipe, parameters) {
    for (ParameterId id = 0; id < parameters.size(); ++id) {
      parameters.all[id].is_calibrated =
          recipe.calibration_tokens != 0 && precision.format(id) == Format::kNvfp4;
    }
    const bool is_int8 = recipe.kv_format == KvFormat::kInt8;
    if (const std::string obstacle = is_int8 ? config.obstacle_to_int8() : ""; !obstacle.empty())
      refuse(obstacle, "; set recipe.kv_format to bf16");
    for (const LayerSpec& layer : config.layers) {
      const AttentionShape& shape = layer.attention.shape;
      cache.layers.push_back({precision.activation_type(), layer.delta ? 0 : shape.kv_heads, shape.head_dim,
                              is_int8, shape.window, layer.delta});
    }
  }

  /// The same model, with its adapters, under another recipe.
  Model under(const Recipe& recipe) const {
    return {config, recipe, std::vector<AdapterSpec>(parameters.adapters.begin(), parameters.adapters.end())};
  }

  /// The same model as its trainer runs it, which is another only under `Recipe::trainer_format`.
  Model for_trainer() const {
    Model trainer = *this;
    trainer.precision = {trainer_recipe(precision.recipe()), parameters};
    return trainer;
  }

  bool has_adapters() const { return !parameters.adapters.empty(); }

  bool trainer_differs() const {
    return trainer_recipe(precision.recipe()).format != precision.recipe().format;
  }

  bool is_calibrated() const { return std::ranges::any_of(parameters.all, &Parameter::is_calibrated); }
  /// Whether `config.rounding` has all that the recipe needs.
  bool has_rounding() const {
    return std::ranges::all_of(parameters.all, [&](const Parameter& parameter) {
      return !parameter.is_calibrated || (config.rounding && config.rounding->has(parameter));
    });
  }

  ModelConfig config;
  ParameterTable parameters;
  PrecisionPlan precision;
  CacheSpec cache;
};

}  // namespace halfbyte
