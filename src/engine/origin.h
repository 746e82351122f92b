#pragma once

#include <filesystem>
#include <memory>

#include "model/weights.h"

namespace halfbyte {

/// Where a model comes from. Under adapters that is their base, and `Settings::lora` says the rest.
struct Origin {
  /// A Hugging Face folder, or a checkpoint of a whole model.
  static Origin in_folder(const std::filesystem::path& folder);
  static Origin random(ModelConfig config, std::uint64_t seed);

  /// As the base of the settings' adapters, if they have any: it knows its own name, and has the rounding
  /// that `lora.adapter` was trained under.
  Origin as_base(const Settings& settings) const;
  /// A whole model, with `lora.adapter` added into its weights as they are read.
  Origin merged(const Settings& settings) const;

  /// Under these settings, with the adapters that they ask for.
  Model model(const Settings& settings) const;
  /// Its base, without any adapters.
  std::unique_ptr<WeightSource> open(const Model& model) const;
  /// With them. `model` is what `settings` made, and must outlive the result.
  std::unique_ptr<WeightSource> open(const Model& model, const Settings& settings,
                                     std::vector<std::string>& warnings) const;

  ModelConfig config;
  std::filesystem::path folder;  ///< Empty for random weights.
  std::uint64_t seed = 0;
  std::filesystem::path merged_adapter{};
  RandomRoutes routes = RandomRoutes::kPlain;
};

}  // namespace halfbyte
