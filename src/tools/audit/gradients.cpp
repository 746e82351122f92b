#include "tools/audit/gradients.h"

#include <algorithm>
#include <cmath>

#include "settings/fields.h"

namespace halfbyte::audit {
namespace {

constexpr Index kChunk = Index{1} << 20;

constexpr std::size_t place_of(BackwardMode mode) { return 1 + static_cast<std::size_t>(mode); }
constexpr std::size_t kDequantized = place_of(BackwardMode::kDequantized);

}  // namespace

std::vector<Recipe> GradientComparison::recipes(Recipe recipe) {
  std::vector<Recipe> all{Recipe::named("bf16")};
  for (std::size_t mode = 0; mode < names_of(BackwardMode{}).size(); ++mode) {
    recipe.backward = static_cast<BackwardMode>(mode);
    all.push_back(recipe);
  }
  return all;
}

GradientComparison::GradientComparison(Backend& backend, Sweep& sweep, layerwise::Weighting weighting)
    : backend_(backend), sweep_(sweep), products_(sweep.size()) {
  for (std::size_t recipe = 0; recipe < sweep.size(); ++recipe) {
    sweep.ends().backward(sweep.input(recipe, sweep.model(recipe).config.depth()), weighting,
                          sweep.d_stream(recipe));
  }
}

void GradientComparison::step_back(Layer& plain) {
  const int index = plain.index();
  const auto run = [&](Layer& layer, std::size_t recipe) {
    layer.backward(sweep_.input(recipe, index), sweep_.d_stream(recipe));
  };
  Layer dequantized(plain, sweep_.model(kDequantized));
  run(plain, 0);
  run(dequantized, kDequantized);
  add_products(products_[0], plain, plain, dequantized);
  add_products(products_[kDequantized], dequantized, plain, dequantized);
  for (std::size_t recipe = 1; recipe < sweep_.size(); ++recipe) {
    if (recipe == kDequantized) continue;
    Layer other(plain, sweep_.model(recipe));
    run(other, recipe);
    add_products(products_[recipe], other, plain, dequantized);
  }
}

void GradientComparison::add_products(Products& products, const Layer& own, const Layer& plain,
                                      const Layer& dequantized) {
  std::vector<float> values;
  std::vector<float> others;
  for (std::size_t id = 0; id < own.gradients().size(); ++id) {
    const Index size = own.gradients()[id].size();
    for (Index first = 0; first < size; first += kChunk) {
      values.resize(std::min(kChunk, size - first));
      others.resize(values.size());
      download<float>(backend_, values, own.gradients()[id].row<float>() + first);
      const auto dot = [&](const Layer& other) {
        if (&other != &own) download<float>(backend_, others, other.gradients()[id].row<float>() + first);
        const std::vector<float>& right = &other == &own ? values : others;
        double sum = 0;
        for (std::size_t at = 0; at < values.size(); ++at) sum += static_cast<double>(values[at]) * right[at];
        return sum;
      };
      products.itself += dot(own);
      products.bf16 += dot(plain);
      products.dequantized += dot(dequantized);
    }
  }
}

Metrics GradientComparison::figures(BackwardMode mode) const {
  const Products& own = products_[place_of(mode)];
  const double norm = std::sqrt(own.itself);
  const double bf16 = std::sqrt(products_[0].itself);
  const double dequantized = std::sqrt(products_[kDequantized].itself);
  return {{"norm", norm},
          {"cosine_bf16", own.bf16 / (norm * bf16)},
          {"norm_ratio_bf16", norm / bf16},
          {"cosine_dequantized", own.dequantized / (norm * dequantized)},
          {"norm_ratio_dequantized", norm / dequantized}};
}

}  // namespace halfbyte::audit
