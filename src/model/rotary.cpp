#include "model/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace halfbyte {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kRotaryShare = "partial_rotary_factor";
constexpr const char* kOriginalLength = "original_max_position_embeddings";

/// Moves a frequency towards frequency / factor, by `share` in [0, 1].
void stretch(float& frequency, double factor, double share) {
  const double clamped = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (1 - clamped + clamped / factor));
}

/// Llama 3 leaves alone the waves that turn often within the original context, and stretches the slow ones.
void scale_as_llama3(const ConfigFields& scaling, double original, RotarySpec& rotary) {
  const double factor = scaling.positive("factor");
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.reject("high_freq_factor", "it must be above \"low_freq_factor\"");
  for (float& frequency : rotary.frequencies) {
    stretch(frequency, factor, (high - original * frequency / kTurn) / (high - low));
  }
}

double yarn_gain(const ConfigFields& scaling, double factor) {
  const auto gain = [&](double weight) { return factor <= 1 ? 1.0 : 0.1 * weight * std::log(factor) + 1; };
  const auto given = [&](const char* key) { return scaling.has(key) && scaling.at(key) != 0; };
  if (scaling.has("attention_factor")) return scaling.positive("attention_factor");
  if (!given("mscale") || !given("mscale_all_dim")) return gain(1);
  return gain(scaling.positive("mscale")) / gain(scaling.positive("mscale_all_dim"));
}

/// YaRN (Peng et al.) does the same with a ramp over the pairs' indices, and sharpens attention.
void scale_as_yarn(const ConfigFields& scaling, double original, double factor, double theta,
                   RotarySpec& rotary) {
  const auto width = static_cast<double>(2 * rotary.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return width * std::log(original / (times * kTurn)) / (2 * std::log(theta));
  };
  double low = pair_that_turns(scaling.positive("beta_fast", 32));
  double high = pair_that_turns(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, width - 1);
  const double ramp = high == low ? 0.001 : high - low;
  for (int pair = 0; float& frequency : rotary.frequencies) {
    stretch(frequency, factor, (pair++ - low) / ramp);
  }
  rotary.gain = static_cast<float>(yarn_gain(scaling, factor));
}

}  // namespace

RotarySpec read_rotary(const ConfigFields& fields, int head_dim, const DecoderDefaults& defaults,
                       int& max_positions) {
  // transformers 4 writes "rope_theta" and "rope_scaling"; 5 puts both into "rope_parameters". A
  // "rope_scaling" added by hand to the latter wins there too.
  const auto section = [&](const char* key, const ConfigFields& otherwise) {
    return fields.has(key) && !fields.at(key).empty() ? fields.section(key) : otherwise;
  };
  const ConfigFields parameters = section("rope_parameters", {Json::object(), fields.origin()});
  const ConfigFields scaling = section("rope_scaling", parameters);
  double share = defaults.rotary_share.value_or(1);
  for (const ConfigFields* place : {&fields, &parameters, &scaling}) {
    share = place->positive(kRotaryShare, share);
    if (share != 1 && !defaults.rotary_share)
      place->reject(kRotaryShare, "only 1 is supported for this family");
  }
  const int width = share <= 1 ? static_cast<int>(head_dim * share) : 0;
  require(width >= 2 && width % 2 == 0, fields.origin(), ": \"", kRotaryShare, "\" is ", share,
          "; it must leave an even number of a head's ", head_dim, " values");
  const double theta = scaling.positive(
      "rope_theta", fields.positive("rope_theta", parameters.positive("rope_theta", defaults.rope_theta)));
  require(theta > 1, fields.origin(), ": \"rope_theta\" is ", theta, "; it must be above 1");

  // In FP32, as transformers does it: at long positions the last bit of a frequency shows.
  RotarySpec rotary;
  for (int index = 0; index < width; index += 2) {
    const float exponent = static_cast<float>(index) / static_cast<float>(width);
    rotary.frequencies.push_back(1.0F / static_cast<float>(std::pow(theta, exponent)));
  }

  const char* type_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(type_key, "default");
  const double original = fields.positive(kOriginalLength, scaling.positive(kOriginalLength, max_positions));
  double reach = 0;
  if (type == "linear") {
    reach = original * scaling.positive("factor");
    for (float& frequency : rotary.frequencies) stretch(frequency, scaling.positive("factor"), 1);
  } else if (type == "llama3") {
    scale_as_llama3(scaling, original, rotary);
  } else if (type == "yarn") {
    const double factor = scaling.positive("factor", max_positions / original);
    reach = original * factor;
    scale_as_yarn(scaling, original, factor, theta, rotary);
  } else if (type != "default") {
    scaling.reject(type_key, "the supported kinds are default, linear, llama3 and yarn");
  }
  max_positions = static_cast<int>(std::clamp<double>(reach, max_positions, kMaxPositions));
  return rotary;
}

}  // namespace halfbyte
