#include "checkpoint/fingerprint.h"

#include <algorithm>
#include <list>

#include "checkpoint/model_folder.h"
#include "checkpoint/run_state.h"
#include "core/checksum.h"

namespace halfbyte {

std::string fingerprint_of(std::span<const SafetensorsFile* const> files) {
  constexpr Index kBytesRead = Index{1} << 26;  // Stored fingerprints depend on it.
  std::map<std::string, const StoredTensor*> tensors;
  for (const SafetensorsFile* file : files) {
    for (const auto& [name, tensor] : file->tensors()) tensors.emplace(name, &tensor);
  }
  Checksum checksum;
  for (const auto& [name, tensor] : tensors) {
    checksum.add(std::as_bytes(std::span(name)));
    checksum.add(tensor->read<std::byte>(0, std::min(tensor->bytes(), kBytesRead / std::ssize(tensors))));
  }
  return checksum.text();
}

std::string fingerprint_of_weights(const std::filesystem::path& folder) {
  if (SavedState::is_in(folder)) return show(read_json_object(folder / kStateManifest)["checksum"]);
  if (!std::filesystem::exists(folder / kWeightsFile) && !std::filesystem::exists(folder / kIndexFile))
    return "";
  std::list<SafetensorsFile> shards;
  std::vector<const SafetensorsFile*> files;
  for (const std::string& name : shard_names(folder)) {
    if (!std::filesystem::exists(folder / name)) return "";
    files.push_back(&shards.emplace_back(folder / name));
  }
  return fingerprint_of(files);
}

}  // namespace halfbyte
