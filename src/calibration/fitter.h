#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>

#include "checkpoint/rounding_file.h"
#include "layerwise/layer.h"

namespace halfbyte {

/// Fits a model's rounding to a corpus, one layer after another, and streams it to a file. As a source it has
/// the latest layer's.
class Fitter final : public RoundingSource {
 public:
  /// `model` says which parameters are calibrated.
  Fitter(Model model, const layerwise::Corpus& corpus, const std::filesystem::path& file);

  /// The most that it holds on the device at once.
  static Index bytes(const Model& model, const layerwise::Corpus& corpus);

  void start(const layerwise::StreamedModel& streamed);
  /// Takes the corpus through the next layer, which `plain` holds in BF16, and fits that layer.
  void advance(layerwise::Layer& plain);
  /// After the last layer: completes the file.
  void finish() { writer_.commit(); }

  bool has(const Parameter& parameter) const override { return latest_.contains(parameter.name); }
  void read(Backend& backend, const Parameter& parameter, Index first, const Rounding& out) const override;
  void save(const std::filesystem::path& folder) const override;

 private:
  struct Gram;

  void fit(const Weights& weights, const Gram& gram);

  Model model_;
  const layerwise::Corpus& corpus_;
  SafetensorsWriter writer_;
  Backend* backend_ = nullptr;
  Arena arena_;
  Tensor stream_;
  std::map<std::string, std::array<std::vector<std::byte>, 3>>
      latest_;  ///< A `Rounding`'s tensors, by parameter.
};

}  // namespace halfbyte
