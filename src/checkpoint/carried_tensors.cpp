#include "checkpoint/carried_tensors.h"

#include <algorithm>

#include "checkpoint/model_folder.h"
#include "checkpoint/quantization_config.h"
#include "formats/format.h"

namespace halfbyte {

bool CarriedTensors::is_one(const std::string& tensor, const TensorNames& names) {
  return std::ranges::any_of(names.carried,
                             [&](const std::string& start) { return tensor.starts_with(start); });
}

std::shared_ptr<const CarriedTensors> CarriedTensors::in_folder(const std::filesystem::path& folder,
                                                                const TensorNames& names) {
  if (names.carried.empty()) return nullptr;
  const auto has = [&](const std::string& name) { return std::filesystem::exists(folder / name); };
  const std::set<std::string> files =
      has(kWeightsFile) || has(kIndexFile) ? shard_names(folder) : std::set<std::string>{kCarriedFile};
  if (!std::ranges::all_of(files, has)) return nullptr;
  const auto carried = std::make_shared<CarriedTensors>();
  for (const std::string& name : files) {
    auto file = std::make_unique<SafetensorsFile>(folder / name);
    const std::size_t before = carried->stored_.size();
    for (const auto& [tensor_name, tensor] : file->tensors()) {
      if (is_one(tensor_name, names)) carried->stored_.emplace(tensor_name, &tensor);
    }
    if (carried->stored_.size() > before) carried->files_.push_back(std::move(file));
  }
  if (carried->stored_.empty()) return nullptr;
  carried->list(folder);
  return carried;
}

void CarriedTensors::list(const std::filesystem::path& folder) {
  const std::optional<QuantizationConfig> config = QuantizationConfig::read(folder);
  std::set<const StoredTensor*> decoded;
  for (const auto& [name, tensor] : stored_) {
    const bool may_be_codes = name.ends_with(".weight") || name.ends_with(kCompressedTensorsSuffixes.codes);
    if (!config || !may_be_codes || tensor->shape.size() != 2) continue;
    std::set<const StoredTensor*> seen;
    const auto lookup = [&](const std::string& wanted) -> const StoredTensor* {
      const auto found = stored_.find(wanted);
      return found == stored_.end() ? nullptr : *seen.insert(found->second).first;
    };
    const Index rows = tensor->shape[0];
    const Index cols = tensor->shape[1] * (tensor->dtype == "U8" ? 2 : 1);
    if (std::optional<StoredMatrix> matrix =
            StoredMatrix::find(lookup, {folder.string(), module_of(name), rows, cols, config->fp8_block})) {
      tensors_.push_back({module_of(name) + ".weight", "BF16", {rows, cols}});
      quantized_.emplace(tensors_.back().name, std::move(*matrix));
      decoded.merge(seen);
    }
  }
  for (const auto& [name, tensor] : stored_) {
    if (!decoded.contains(tensor)) tensors_.push_back({name, tensor->dtype, tensor->shape});
  }
}

void CarriedTensors::read(const std::function<void(std::span<const std::byte>)>& sink) const {
  for (const TensorInfo& tensor : tensors_) {
    const auto matrix = quantized_.find(tensor.name);
    if (matrix == quantized_.end()) {
      stored_.at(tensor.name)->read_pieces([&](Index /*first*/, auto bytes) { sink(bytes); });
      continue;
    }
    constexpr Index kRowsAtOnce = 256;
    for (Index row = 0; row < tensor.shape[0] && tensor.shape[1] > 0; row += kRowsAtOnce) {
      std::vector<float> values(std::min(kRowsAtOnce, tensor.shape[0] - row) * tensor.shape[1]);
      std::vector<std::uint16_t> rounded(values.size());
      matrix->second.decode(row, values);
      std::ranges::transform(values, rounded.begin(), [](float value) { return float_to_bf16(value); });
      sink(std::as_bytes(std::span(rounded)));
    }
  }
}

void CarriedTensors::save(const std::filesystem::path& checkpoint) const {
  SafetensorsWriter writer(checkpoint / kCarriedFile, tensors_);
  read([&](std::span<const std::byte> bytes) { writer.append(bytes); });
  writer.commit();
}

}  // namespace halfbyte
