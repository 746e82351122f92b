#pragma once

// What happens to a model before an engine opens it: fitting its rounding, measuring each recipe's KL from
// BF16, and choosing among them under `auto`. docs/calibration.md has the method.

#include <filesystem>
#include <memory>
#include <vector>

#include "calibration/fitter.h"
#include "calibration/samples.h"
#include "engine/fit.h"
#include "layerwise/sweep.h"

namespace halfbyte {

/// `auto` takes the first recipe whose KL from BF16 is under this many nats a token.
inline constexpr double kAcceptableKl = 0.02;

struct MeasuredRecipe {
  Recipe recipe;
  layerwise::Estimate kl{};
  /// Where `auto` had to quantize more so that the run fits: what the KL would be without that.
  std::optional<double> kl_on_a_larger_card{};
};

/// It holds one thing at a time: first a 4-bit sampler, then one layer. It is passive, like the RL loop.
class Calibration {
 public:
  /// A rounding that it fits goes to `file`. Unless it `measures` in any case, it does only what the recipe
  /// needs. Given the `workload` that follows, `auto` also makes that fit.
  Calibration(const Origin& origin, const Settings& settings, CalibrationPrompts prompts,
              std::filesystem::path file, bool measures, const std::optional<Workload>& workload = {});

  /// Whether the recipe leaves something to be fitted or chosen before an engine can run it.
  static bool is_needed(const Origin& origin, const Settings& settings);

  /// Whether it fits a rounding. That is written only if the chosen recipe uses it.
  bool fits() const { return fits_; }
  /// Whether `auto` has quantized more than usual, for the workload's sake.
  bool shrinks() const { return roomy_.has_value(); }
  bool is_done() const { return is_done_; }
  /// From 0 to 1.
  double progress() const;
  /// One step of the sampler, or one layer.
  void step();

  // The rest holds once it is done.

  /// With the chosen recipe.
  const Settings& settings() const { return settings_; }
  /// With the rounding, if that recipe has one.
  const Origin& origin() const { return origin_; }
  /// In the order of preference; empty if there was no need or no way to measure.
  const std::vector<MeasuredRecipe>& measured() const { return measured_; }
  std::size_t chosen() const { return chosen_; }
  Index measured_tokens() const { return held_out_ ? held_out_->tokens : 0; }

 private:
  void shrink_to_fit(const std::optional<Workload>& workload);
  void start_sweep();
  void choose();

  Origin origin_;
  Settings settings_;
  CalibrationPrompts prompts_;
  std::filesystem::path file_;
  std::vector<MeasuredRecipe> measured_;
  std::optional<Recipe> roomy_;  ///< The recipe before it shrank.
  std::size_t chosen_ = 0;
  bool fits_ = false;
  bool is_done_ = false;

  std::unique_ptr<Samples> samples_;
  std::unique_ptr<layerwise::Corpus> fitting_;
  std::unique_ptr<layerwise::Corpus> held_out_;
  std::unique_ptr<Backend> backend_;
  std::shared_ptr<Fitter> fitter_;
  std::unique_ptr<layerwise::StreamedModel> streamed_;
  std::unique_ptr<layerwise::Sweep> sweep_;
  int next_layer_ = 0;
};

/// Opens an engine, after whatever calibration its recipe needs, on the model's unprompted samples.
std::unique_ptr<Engine> open_calibrated(const Origin& origin, const Settings& settings, Purpose purpose);

}  // namespace halfbyte
