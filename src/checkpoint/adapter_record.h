#pragma once

// The "adapter" section of halfbyte.json: what a saved adapter needs beside its factors to be the same
// policy.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "model/model.h"

namespace halfbyte {

/// The frozen model under an adapter.
struct BaseModel {
  /// A folder in the hub's cache goes by its hub id, which means the same on any machine.
  static BaseModel in_folder(const std::filesystem::path& folder);
  static BaseModel random(std::uint64_t seed);

  std::string name{};  ///< A hub id or an absolute path. Empty for random weights.
  std::string revision{};
  std::string fingerprint{};  ///< Of its weights. Empty if unknown, as is the next.
  std::string config{};       ///< The fingerprint of its config.json.
};

struct AdapterRecord {
  /// An `AdapterSpec`, with its weight by name.
  struct Module {
    bool operator==(const Module&) const = default;

    std::string weight;
    int part = 0;
    int rank = 0;
    double alpha = 0;
  };

  static AdapterRecord of(const Model& model);
  /// Nothing for a whole model's folder, or for an adapter that another program saved.
  static std::optional<AdapterRecord> read(const std::filesystem::path& folder);

  /// Writes halfbyte.json.
  void write(const std::filesystem::path& folder, const Recipe& recipe) const;

  BaseModel base{};
  std::string rounding{};  ///< The fingerprint of the base's calibrated rounding, if it has one.
  std::string factors{};   ///< That of the PEFT file which `modules` describes. A checkpoint has none.
  std::vector<Module> modules{};
};

/// Empty unless it is a file.
std::string fingerprint_of(const RoundingSource* rounding);

}  // namespace halfbyte
