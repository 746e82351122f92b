#include "checkpoint/carried_tensors.h"

#include <algorithm>

#include "checkpoint/model_folder.h"

namespace halfbyte {

bool CarriedTensors::is_one(const std::string& tensor, const TensorNames& names) {
  return std::ranges::any_of(names.carried,
                             [&](const std::string& start) { return tensor.starts_with(start); });
}

std::shared_ptr<const CarriedTensors> CarriedTensors::in_folder(const std::filesystem::path& folder,
                                                                const TensorNames& names) {
  if (names.carried.empty()) return nullptr;
  const auto has = [&](const std::string& name) { return std::filesystem::exists(folder / name); };
  const auto carried = std::make_shared<CarriedTensors>();
  for (const std::string& name :
       has(kWeightsFile) || has(kIndexFile) ? shard_names(folder) : std::set<std::string>{kCarriedFile}) {
    if (!has(name)) continue;
    auto file = std::make_unique<SafetensorsFile>(folder / name);
    const std::size_t before = carried->tensors_.size();
    for (const auto& [tensor_name, tensor] : file->tensors()) {
      if (is_one(tensor_name, names)) carried->tensors_.push_back(&tensor);
    }
    if (carried->tensors_.size() > before) carried->files_.push_back(std::move(file));
  }
  return carried->tensors_.empty() ? nullptr : carried;
}

void CarriedTensors::save(const std::filesystem::path& checkpoint) const {
  std::vector<TensorInfo> infos;
  for (const StoredTensor* tensor : tensors_) infos.push_back({tensor->name, tensor->dtype, tensor->shape});
  SafetensorsWriter writer(checkpoint / kCarriedFile, infos);
  for (const StoredTensor* tensor : tensors_)
    tensor->read_pieces([&](Index /*first*/, std::span<const std::byte> bytes) { writer.append(bytes); });
  writer.commit();
}

}  // namespace halfbyte
