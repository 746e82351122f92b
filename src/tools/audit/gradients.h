#pragma once

#include <vector>

#include "halfbyte/loop.h"
#include "layerwise/sweep.h"

namespace halfbyte::audit {

using layerwise::Layer;
using layerwise::Sweep;

/// Compares gradients of the layers' parameters on the way back through a sweep, one layer's at a time.
class GradientComparison {
 public:
  /// BF16, and then `recipe` under each backward mode, in the order of their names.
  static std::vector<Recipe> recipes(Recipe recipe);

  /// `sweep` ran those recipes, for backward, through every layer.
  GradientComparison(Backend& backend, Sweep& sweep, layerwise::Weighting weighting);

  /// Takes every gradient back through the next layer from the end, which `plain` holds in BF16.
  void step_back(Layer& plain);

  /// "norm", and "cosine_" and "norm_ratio_" against "bf16" and "dequantized".
  Metrics figures(BackwardMode mode) const;

 private:
  /// The dot products of one gradient with itself, and with the two that it is compared with.
  struct Products {
    double itself = 0;
    double bf16 = 0;
    double dequantized = 0;
  };

  void add_products(Products& products, const Layer& own, const Layer& plain, const Layer& dequantized);

  Backend& backend_;
  Sweep& sweep_;
  std::vector<Products> products_;  ///< By recipe.
};

}  // namespace halfbyte::audit
