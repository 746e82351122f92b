#include "checkpoint/shard_writer.h"

#include <fnmatch.h>

#include <algorithm>
#include <iomanip>

#include "checkpoint/model_folder.h"
#include "core/check.h"
#include "core/json.h"

namespace halfbyte {

ShardWriter::ShardWriter(std::filesystem::path folder, std::span<const TensorInfo> tensors, Index shard_bytes,
                         const CarriedTensors* carried)
    : folder_(std::move(folder)), carried_(carried), tensors_(tensors.begin(), tensors.end()), shards_(1) {
  if (carried != nullptr)
    tensors_.insert(tensors_.end(), carried->tensors().begin(), carried->tensors().end());
  for (const TensorInfo& tensor : tensors_) {
    if (shards_.back().bytes > 0 && shards_.back().bytes + tensor.bytes() > shard_bytes)
      shards_.emplace_back();
    shards_.back().tensors.push_back(tensor);
    shards_.back().bytes += tensor.bytes();
  }
  for (std::size_t number = 0; Shard& shard : shards_) {
    shard.name = shards_.size() == 1 ? kWeightsFile
                                     : concat(std::setfill('0'), "model-", std::setw(5), ++number, "-of-",
                                              std::setw(5), shards_.size(), ".safetensors");
  }
  make_folder(folder_);
}

void ShardWriter::append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    while (tensor_ < tensors_.size() && given_ == tensors_[tensor_].bytes()) {
      ++tensor_;
      given_ = 0;
    }
    ensure(tensor_ < tensors_.size(), "more bytes were appended than the tensors hold");
    const TensorInfo& tensor = tensors_[tensor_];
    const Index whole = tensor.bytes() / (tensor.is_transposed ? tensor.shape[0] : 1);
    const auto piece = bytes.first(std::min(std::ssize(bytes), whole - given_ % whole));
    bytes = bytes.subspan(piece.size());
    given_ += std::ssize(piece);
    if (!tensor.is_transposed) {
      write(piece);
      continue;
    }
    matrix_.insert(matrix_.end(), piece.begin(), piece.end());
    if (std::ssize(matrix_) < whole) continue;
    std::vector<std::byte> transposed(whole);
    transpose_values(matrix_, tensor.shape[2], tensor.shape[1], transposed);
    write(transposed);
    matrix_.clear();
  }
}

void ShardWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const Shard& shard = shards_[current_];
    SafetensorsWriter& file = file_ ? *file_ : file_.emplace(folder_ / shard.name, shard.tensors);
    const Index count = std::min(std::ssize(bytes), shard.bytes - written_);
    file.append(bytes.first(count));
    bytes = bytes.subspan(count);
    written_ += count;
    if (written_ < shard.bytes) return;
    file.commit();
    file_.reset();
    written_ = 0;
    ++current_;
  }
}

void ShardWriter::append(Backend& backend, const Tensor& tensor, bool narrow) {
  std::vector<float> piece(ceil_div(std::min(kPieceBytes, tensor.bytes()), size_of(DType::kF32)));
  std::vector<std::uint16_t> rounded;
  for (Index first = 0; first < tensor.bytes(); first += kPieceBytes) {
    const Index count = std::min(kPieceBytes, tensor.bytes() - first);
    backend.download(piece.data(), static_cast<const std::byte*>(tensor.data) + first, count);
    if (narrow) {
      rounded.resize(count / size_of(DType::kF32));
      std::transform(piece.begin(), piece.begin() + std::ssize(rounded), rounded.begin(),
                     [](float value) { return float_to_bf16(value); });
    }
    append(narrow ? std::as_bytes(std::span(rounded)) : std::as_bytes(std::span(piece)).first(count));
  }
}

void ShardWriter::commit() {
  if (carried_ != nullptr) carried_->read([&](std::span<const std::byte> bytes) { append(bytes); });
  ensure(current_ == shards_.size(), "fewer bytes were appended than the tensors hold");
  if (shards_.size() > 1) write_index();
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    const bool is_weights =
        name == kWeightsFile || fnmatch("model-[0-9]*-of-[0-9]*.safetensors", name.c_str(), 0) == 0;
    const bool is_stale = is_weights ? std::ranges::count(shards_, name, &Shard::name) == 0
                                     : name == kIndexFile && shards_.size() == 1;
    if (is_stale) std::filesystem::remove(entry.path());
  }
}

void ShardWriter::write_index() const {
  Json weight_map;
  Index total = 0;
  for (const Shard& shard : shards_) {
    for (const TensorInfo& tensor : shard.tensors) weight_map[tensor.name] = shard.name;
    total += shard.bytes;
  }
  const Json index = {{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}};
  write_text(folder_ / kIndexFile, index.dump(2) + "\n");
}

}  // namespace halfbyte
