#include "tools/simulator/stability.h"

#include <algorithm>
#include <cmath>

#include "core/random.h"
#include "tools/simulator/measured.h"

namespace halfbyte::simulator {
namespace {

// These are chosen, not measured.
constexpr double kThresholdLoss = 0.15;   ///< The mismatch, as reward lost, that takes all the capacity.
constexpr double kSharedSensitivity = 2;  ///< Of a shared expert's weight, over a routed one's in use.
constexpr double kDriftRate = 0.1;
constexpr double kMostDrift = 4;
constexpr double kSpikeRate = 0.1;  ///< At the threshold.
constexpr double kFirstReward = 0.3;
constexpr double kBestReward = 0.8;
constexpr double kLearningRate = 0.03;
constexpr double kCollapseRate = 0.1;

constexpr double kLastLayers = 0.15;
constexpr std::uint64_t kSpikeStream = ~std::uint64_t{0} - 1;

/// Of the KL that a product has when both operands are plainly rounded.
double error_left(const Model& model, ParameterId id) {
  const bool has_two_errors = model.precision.quantizes_input(id);
  if (!model.parameters[id].is_calibrated) return has_two_errors ? 1 : 0.5;
  constexpr Candidates kMeasured;
  return (has_two_errors ? kMeasured.calibrated_kl : kMeasured.calibrated_a16_kl) / kMeasured.plain_kl;
}

/// Errors in different matrices are taken as independent, so their KLs add. This is the recipe's share of the
/// KL that quantizing every MLP would give.
double exposure(const Model& model) {
  const double layers = model.config.depth();
  const double last = std::floor(kLastLayers * layers + 0.5);
  const double early_share = kAudited.last_kept_kl / kAudited.four_over_six_kl;
  double quantized = 0;
  double mlps = 0;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (parameter.layer < 0) continue;
    const bool is_shared = parameter.role == Role::kSharedExpert;
    const double weight =
        static_cast<double>(parameter.rows * parameter.cols) * parameter.active_experts *
        (is_shared ? kSharedSensitivity : 1) *
        (parameter.layer < layers - last ? early_share / (layers - last) : (1 - early_share) / last);
    if (is_shared || parameter.role == Role::kExpert) mlps += weight;
    if (is_quantized(model.precision.format(id))) quantized += weight * error_left(model, id);
  }
  return quantized / mlps;
}

double quantization_mismatch(const Model& model) {
  const Recipe& recipe = model.precision.recipe();
  const double nvfp4_kl = recipe.four_over_six.enabled ? kAudited.four_over_six_kl : kAudited.plain_kl;
  const double mxfp8_kl = kAudited.mxfp8_kl * kAudited.four_over_six_kl / kAudited.last_kept_kl;
  const double kl = (recipe.format == Format::kMxfp8 ? mxfp8_kl : nvfp4_kl) * exposure(model);
  const double backward = recipe.backward == BackwardMode::kDequantized ? 0 : kLosses.per_kl_backward;
  return kl * (kLosses.per_kl + backward) / kThresholdLoss;
}

}  // namespace

Stability::Stability(const Model& model, const Run& run, std::int64_t seed)
    : quantization(quantization_mismatch(model)) {
  const RandomKey spikes = RandomKey(seed).child(kSpikeStream);
  double drift = 0;
  double reward = kFirstReward;
  for (const Step& step : run.steps) {
    const double mismatch = quantization + step.staleness_mean * kLosses.per_staleness / kThresholdLoss;
    const double corrected = std::min(drift, 1.0);
    drift = std::min(drift + kDriftRate * (mismatch - corrected + (drift - corrected)), kMostDrift);
    reward += drift < 1 ? kLearningRate * (1 - drift / 2) * (kBestReward - reward)
                        : -kCollapseRate * (drift - 1) * reward;
    const double spike_chance = kSpikeRate * std::pow(std::max(mismatch, drift), 4);
    steps.push_back({mismatch, drift, reward, spikes.child(steps.size()).uniform() < spike_chance});
    peak_drift = std::max(peak_drift, drift);
  }
}

}  // namespace halfbyte::simulator
