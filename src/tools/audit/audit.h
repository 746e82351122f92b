#pragma once

// Measures what a recipe does to a model before any training. docs/audit.md defines the figures.

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tools/audit/gradients.h"

namespace halfbyte::audit {

using layerwise::Corpus;
using layerwise::StreamedModel;

using Table = std::vector<std::pair<std::string, Metrics>>;

struct Report {
  Table recipes;
  std::vector<Metrics> layers;
  Table backward;
  Table choices;  ///< Keeping no layer, the last ones, and the most sensitive ones.
  std::vector<int> last;
  std::vector<int> sensitive;
  Recipe recipe;  ///< Keeps `sensitive`.
  Metrics totals;
};

/// The even sequences choose the layers and give the gradients; the odd ones are held out for the rest.
class Audit {
 public:
  /// `is_sampled` says that the recipe drew the responses.
  /// `budget` bounds the bytes of the chosen recipe's weights; 0 for those of `settings.recipe`.
  /// Whatever cannot be done is refused here, before a weight is read.
  Audit(Origin origin, const Settings& settings, std::span<const Tokens> prompts,
        std::span<const Tokens> responses, bool is_sampled, Index budget);

  /// The weights' bytes that an audit with this `budget` may spend. Refuses a budget or a recipe that it
  /// cannot use.
  static Index checked_budget(const ModelConfig& config, const Recipe& recipe, Index budget);

  Index steps_left() const { return std::ssize(work_); }
  /// Does about one layer's work.
  void step();

  /// Complete when no step is left.
  const Report& report() const { return report_; }
  const std::vector<std::string>& warnings() const { return warnings_; }
  std::string device() const { return backend_->description(); }

 private:
  using Recipes = std::vector<Recipe>;

  void plan_sweep(const Corpus& corpus, std::function<Recipes()> recipes, bool for_backward,
                  const std::function<void(Layer&)>& before_layer = {});
  void plan_comparison(const Corpus& corpus);
  void plan_layers();
  void plan_recipes();
  void plan_gradients();
  void choose();
  Metrics figures(std::size_t recipe) const;
  Index device_bytes() const;

  Origin origin_;
  Recipe given_;
  Recipe recipe_;  ///< The same, without calibration.
  Index budget_;
  layerwise::Weighting weighting_;
  Corpus choosing_;
  Corpus held_out_;
  std::vector<std::string> warnings_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<StreamedModel> streamed_;
  std::unique_ptr<Sweep> sweep_;
  std::unique_ptr<GradientComparison> gradients_;
  std::deque<std::function<void()>> work_;
  Report report_;
};

}  // namespace halfbyte::audit
