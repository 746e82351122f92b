#pragma once

// A folder that holds an adapter: as PEFT saves one, or a checkpoint of a run that trains one.

#include <filesystem>
#include <memory>
#include <vector>

#include "checkpoint/adapter_record.h"
#include "model/weights.h"

namespace halfbyte {

class AdapterFolder {
 public:
  /// A folder that also has a whole model counts as that, since the adapter may have been merged into it.
  static bool is_in(const std::filesystem::path& folder);

  explicit AdapterFolder(std::filesystem::path folder);

  /// The one that it was trained on.
  BaseModel base() const;
  /// Refuses that base if it has changed since, and any other if the adapter's rounding is to be used.
  /// Returns false for another.
  bool check_base(const Model& model) const;
  /// People do edit a base's config, as for a longer context, so that is no reason to refuse it.
  bool has_same_config(const Model& model) const;
  /// Refuses unless it was saved from these adapters on this very base.
  void check_same(const Model& model) const;

  /// The calibrated rounding that it was trained under: the base's own, or one in this folder or in its
  /// run's. Null unless `recipe` goes on with that. Refuses if it is lost, since a new one would be another
  /// policy.
  std::shared_ptr<const RoundingSource> rounding(const ModelConfig& base, const Recipe& recipe) const;

  /// Where its factors go in a model of this config.
  std::vector<AdapterSpec> specs(const ModelConfig& base) const;
  /// Its factors, for a model that has those `specs` and outlives the result.
  std::unique_ptr<WeightSource> open(const Model& model) const;

 private:
  bool is_checkpoint() const;
  std::vector<AdapterSpec> recorded_specs(const ModelConfig& base) const;

  std::filesystem::path folder_;
  std::optional<AdapterRecord> record_;
};

}  // namespace halfbyte
