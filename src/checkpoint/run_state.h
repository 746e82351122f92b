#pragma once

// A run's checkpoint: state.safetensors, then manifest.json. A folder without a manifest is no checkpoint.
// Several trainers each write a part, with whole parameters in it. State is found by name, in whichever part.

#include <filesystem>
#include <future>
#include <map>
#include <vector>

#include "checkpoint/safetensors.h"
#include "core/json.h"
#include "model/weights.h"

namespace halfbyte {

inline constexpr const char* kStateManifest = "manifest.json";

/// Writes one checkpoint at a time.
class StateWriter {
 public:
  /// Saves the buffers, named as state_codec.h says, and `progress`. Where the host has room for a copy of
  /// them it returns once that is made, and writes in the background. Otherwise it streams them to disk
  /// first.
  void start(const std::filesystem::path& folder, Backend& backend, const std::vector<Arena::Buffer>& buffers,
             const Json& progress);
  /// Whether the last checkpoint is on disk. Throws what writing it threw, once.
  bool is_done(bool wait);

 private:
  std::future<void> writing_;
};

/// Streams one part to disk, and returns its tensors' entries for the manifest.
Json write_state_part(const std::filesystem::path& folder, int part, Backend& backend,
                      const std::vector<Arena::Buffer>& buffers);
/// Makes a checkpoint of the parts that `tensors` describes.
void write_manifest(const std::filesystem::path& folder, const Json& tensors, const Json& progress);
/// Reads and checks the manifest alone.
Json read_progress(const std::filesystem::path& folder);

/// An opened checkpoint. As a source of weights it gives the masters.
class SavedState : public WeightSource {
 public:
  static bool is_in(const std::filesystem::path& folder);
  /// Deletes the files of a checkpoint that has one part.
  static void discard(const std::filesystem::path& folder);

  /// Checks the manifest, and every tensor against its checksum: or, given `wanted`, only their parameters'.
  explicit SavedState(const std::filesystem::path& folder, const std::vector<Arena::Buffer>& wanted = {});

  const Json& progress() const { return manifest_.at("progress"); }
  /// Refuses, before it changes any of them, unless the checkpoint has every buffer's values, in any
  /// encoding.
  void restore(Backend& backend, const std::vector<Arena::Buffer>& buffers) const;
  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override;

 private:
  const SafetensorsFile& file_of(const std::string& parameter) const;

  Json manifest_;
  std::map<Index, SafetensorsFile> parts_;
  std::map<std::string, Index> part_of_;  ///< By parameter.
};

}  // namespace halfbyte
