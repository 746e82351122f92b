#include "checkpoint/run_state.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <set>

#include "backend/open.h"
#include "checkpoint/recipe_file.h"
#include "checkpoint/state_codec.h"
#include "core/check.h"
#include "core/checksum.h"

namespace halfbyte {
namespace {

/// A checkpoint of one part is written as version 1, which is all that it needs.
constexpr int kManifestVersion = 2;

using Bytes = std::span<const std::byte>;
/// Gives `count` bytes of a tensor, from `first` on.
using Fetch = std::function<Bytes(std::size_t tensor, Index first, Index count)>;

std::string checksum_of(const StoredTensor& tensor) {
  Checksum checksum;
  tensor.read_pieces([&](Index, Bytes piece) { checksum.add(piece); });
  return checksum.text();
}

std::string checksum_of(const Json& json) {
  const std::string text = json.dump();
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(text)));
  return checksum.text();
}

std::filesystem::path part_path(const std::filesystem::path& folder, Index part) {
  return folder / (part == 0 ? "state.safetensors" : concat("state-", part, ".safetensors"));
}

std::string parameter_of(const std::string& tensor) {
  return tensor.substr(
      0, std::min({tensor.find(".master"), tensor.find(".first_moment"), tensor.find(".second_moment")}));
}

std::vector<TensorInfo> describe_all(const std::vector<Arena::Buffer>& buffers) {
  std::vector<TensorInfo> tensors;
  for (const Arena::Buffer& buffer : buffers) tensors.push_back(describe(buffer));
  return tensors;
}

Json write_part(const std::filesystem::path& folder, int part, const std::vector<TensorInfo>& tensors,
                const Fetch& fetch) {
  Json entries = Json::object();
  SafetensorsWriter writer(part_path(folder, part), tensors);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    Checksum checksum;
    for (Index first = 0; first < tensors[index].bytes(); first += kPieceBytes) {
      const Bytes piece = fetch(index, first, std::min(kPieceBytes, tensors[index].bytes() - first));
      checksum.add(piece);
      writer.append(piece);
    }
    const std::string& name = tensors[index].name;
    entries[name] = {{"encoding", encoding_of(name)}, {"checksum", checksum.text()}};
    if (part > 0) entries[name]["part"] = part;
  }
  writer.commit();
  return entries;
}

Json read_manifest(const std::filesystem::path& path) {
  Json manifest = read_json_object(path);
  check_format_version(manifest, kManifestVersion, path);
  const Json stated = manifest["checksum"];
  manifest.erase("checksum");
  require(
      stated == checksum_of(manifest) && manifest["tensors"].is_object() && manifest["progress"].is_object(),
      path.string(), " is damaged: it does not match its checksum");
  return manifest;
}

}  // namespace

Json write_state_part(const std::filesystem::path& folder, int part, Backend& backend,
                      const std::vector<Arena::Buffer>& buffers) {
  std::vector<std::byte> piece(kPieceBytes);
  return write_part(folder, part, describe_all(buffers), [&](std::size_t tensor, Index first, Index count) {
    backend.download(piece.data(), buffers[tensor].tensor.row<std::byte>() + first, count);
    return Bytes(piece).first(count);
  });
}

void write_manifest(const std::filesystem::path& folder, const Json& tensors, const Json& progress) {
  const bool has_parts =
      std::any_of(tensors.begin(), tensors.end(), [](const Json& entry) { return entry.contains("part"); });
  Json manifest = {
      {"format_version", has_parts ? kManifestVersion : 1}, {"progress", progress}, {"tensors", tensors}};
  manifest["checksum"] = checksum_of(manifest);
  write_text(folder / kStateManifest, manifest.dump(1) + "\n");
}

Json read_progress(const std::filesystem::path& folder) {
  return read_manifest(folder / kStateManifest).at("progress");
}

void StateWriter::start(const std::filesystem::path& folder, Backend& backend,
                        const std::vector<Arena::Buffer>& buffers, const Json& progress) {
  is_done(true);
  std::filesystem::remove(folder / kStateManifest);
  Index total = 0;
  for (const Arena::Buffer& buffer : buffers) total += buffer.tensor.bytes();
  if (2 * total > open_cpu_backend({.threads = 1})->free_bytes()) {
    return write_manifest(folder, write_state_part(folder, 0, backend, buffers), progress);
  }
  const std::vector<TensorInfo> tensors = describe_all(buffers);
  std::vector<std::vector<std::byte>> copies;
  for (const Arena::Buffer& buffer : buffers) {
    download<std::byte>(backend, copies.emplace_back(buffer.tensor.bytes()), buffer.tensor.data);
  }
  writing_ = std::async(std::launch::async, [folder, tensors, progress, held = std::move(copies)]() mutable {
    const auto freed_on_return = std::move(held);
    const Json entries = write_part(folder, 0, tensors, [&](std::size_t tensor, Index first, Index count) {
      return Bytes(freed_on_return[tensor]).subspan(first, count);
    });
    write_manifest(folder, entries, progress);
  });
}

bool StateWriter::is_done(bool wait) {
  if (!writing_.valid()) return true;
  if (!wait && writing_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  writing_.get();
  return true;
}

bool SavedState::is_in(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / kStateManifest) && std::filesystem::exists(part_path(folder, 0));
}

void SavedState::discard(const std::filesystem::path& folder) {
  std::filesystem::remove(folder / kStateManifest);
  std::filesystem::remove(part_path(folder, 0));
}

SavedState::SavedState(const std::filesystem::path& folder, const std::vector<Arena::Buffer>& wanted)
    : manifest_(read_manifest(folder / kStateManifest)) {
  std::set<std::string> parameters;
  for (const Arena::Buffer& buffer : wanted) parameters.insert(parameter_of(buffer.name));
  parts_.try_emplace(0, part_path(folder, 0));
  for (const auto& [name, entry] : manifest_["tensors"].items()) {
    if (!wanted.empty() && !parameters.contains(parameter_of(name))) continue;
    const Index part =
        entry.contains("part") && entry["part"].is_number_unsigned() ? entry["part"].get<Index>() : 0;
    const SafetensorsFile& file = parts_.try_emplace(part, part_path(folder, part)).first->second;
    require(entry.is_object() && entry["encoding"] == encoding_of(name), file.path().string(), ": ", name,
            " has an encoding that this release cannot read; upgrade Halfbyte");
    require(entry["checksum"] == checksum_of(file.at(name)), file.path().string(), " is damaged: ", name,
            " does not match its checksum");
    part_of_[parameter_of(name)] = part;
  }
}

/// The first part stands in for a parameter that none has, and so names what is missing.
const SafetensorsFile& SavedState::file_of(const std::string& parameter) const {
  const auto part = part_of_.find(parameter);
  return parts_.at(part == part_of_.end() ? 0 : part->second);
}

void SavedState::restore(Backend& backend, const std::vector<Arena::Buffer>& buffers) const {
  std::vector<std::function<void(Backend&)>> fills;
  for (const Arena::Buffer& buffer : buffers) {
    fills.push_back(plan_restore(file_of(parameter_of(buffer.name)), buffer, buffers));
  }
  for (const auto& fill : fills) fill(backend);
}

void SavedState::read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) {
  const SafetensorsFile& file = file_of(parameter.name);
  SavedValues master(file, parameter.name + ".master", parameter.experts * parameter.rows, parameter.cols);
  const Index at_once = std::clamp<Index>(kPieceBytes / out.top(1).bytes(), 1, out.rows);
  std::vector<float> values(at_once * out.cols);
  for (Index row = 0; row < out.rows; row += at_once) {
    const Tensor piece = out.slice(row, std::min(at_once, out.rows - row));
    for (Index index = 0; index < piece.rows; ++index) {
      master.read_row(first * parameter.rows + row + index,
                      std::span(values).subspan(index * out.cols, out.cols));
    }
    backend.upload(piece.data, values.data(), piece.bytes());
  }
}

}  // namespace halfbyte
