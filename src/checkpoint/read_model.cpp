#include <algorithm>
#include <set>

#include "checkpoint/carried_tensors.h"
#include "checkpoint/model_folder.h"
#include "checkpoint/quantization_config.h"
#include "checkpoint/rounding_file.h"
#include "core/check.h"
#include "core/json.h"

namespace halfbyte {
namespace {

namespace fs = std::filesystem;

constexpr Index kStagingElements = Index{1} << 22;
/// Anything above this rounds to infinity in BF16.
constexpr float kLargestWeight = 0x1.fep127F;

bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

/// Tensors that other tools save and that play no part here, where the KV cache is never quantized.
bool is_leftover(const std::string& name) {
  const auto ends_it = [&](const char* suffix) { return name.ends_with(suffix); };
  const bool is_kv_scale =
      std::ranges::any_of(std::array{".q_scale", ".k_scale", ".v_scale", ".kv_scale"}, ends_it);
  return ends_it("rotary_emb.inv_freq") || (is_kv_scale && name.find(".self_attn.") != std::string::npos);
}

Index elements_of(const Parameter& parameter, std::size_t part) {
  return parameter.parts[part].size * (parameter.is_vector() ? 1 : parameter.cols);
}

bool have_equal_values(const StoredTensor& a, const StoredTensor& b) {
  if (a.shape != b.shape) return false;
  std::vector<float> left;
  std::vector<float> right;
  for (Index first = 0; first < a.elements() && left == right; first += kStagingElements) {
    left.resize(std::min(kStagingElements, a.elements() - first));
    right.resize(left.size());
    a.read_floats(first, left);
    b.read_floats(first, right);
  }
  return left == right;
}

}  // namespace

std::set<std::string> shard_names(const fs::path& folder) {
  const fs::path index_path = folder / kIndexFile;
  if (is_present(folder / kWeightsFile)) return {kWeightsFile};
  require(is_present(index_path), folder.string(),
          ": found neither model.safetensors nor its index; save the model with safetensors (pickled "
          "checkpoints can run code, and are never read)");
  const Json index = read_json_object(index_path);
  require(index.contains("weight_map") && index["weight_map"].is_object(), index_path.string(),
          ": \"weight_map\" is missing");
  std::set<std::string> names;
  for (const Json& name : index["weight_map"]) {
    if (!name.is_string() ||
        name.get<std::string>().find_first_of(std::string("/\0", 2)) != std::string::npos) {
      refuse(index_path.string(), ": ", show(name), " is not the name of a file in this folder");
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

std::string without_aliases(std::string name, const TensorNames& names) {
  for (const auto* aliases : {&names.aliases, &names.rare_aliases}) {
    for (const auto& [alias, usual] : *aliases) {
      if (const std::size_t at = name.find(alias); at != std::string::npos)
        name.replace(at, alias.size(), usual);
    }
  }
  return name;
}

ModelConfig read_model_config(const fs::path& folder) {
  const fs::path path = folder / "config.json";
  require(is_present(path), folder.string(), ": no config.json here; name a Hugging Face model folder");
  ModelConfig config = ModelConfig::parse(read_text(path, kMaxJsonBytes), path.string());
  if (const fs::path generation = folder / "generation_config.json"; is_present(generation)) {
    config.read_generation_config(read_text(generation, kMaxJsonBytes), generation.string());
  }
  config.rounding = rounding_of_model(folder);
  config.carried = CarriedTensors::in_folder(folder, config.names);
  return config;
}

FolderWeights::FolderWeights(const fs::path& folder, const Model& model) : origin_(folder.string()) {
  if (const auto config = QuantizationConfig::read(folder)) fp8_block_ = config->fp8_block;
  for (const std::string& name : shard_names(folder)) open_shard(folder / name, model.config.names);
  if (model.config.tied_head) resolve_tied_head(model.config.names);
  std::set<const StoredTensor*> used;
  for (const Parameter& parameter : model.parameters.base()) {
    if (model.config.names.stacks_transposed && claim_transposed(parameter, used)) continue;
    for (Index expert = 0; expert < parameter.experts; ++expert) {
      for (std::size_t part = 0; part < parameter.parts.size(); ++part) {
        used.merge(claim(parameter, part, expert));
      }
    }
  }
  for (const auto& [name, entry] : entries_) {
    if (!used.contains(entry.tensor) && !is_leftover(name) &&
        !CarriedTensors::is_one(name, model.config.names)) {
      refuse(entry.file->path().string(), ": tensor ", show(name),
             " is no part of the model that config.json describes; remove it, or mend the config");
    }
  }
}

void FolderWeights::open_shard(const fs::path& path, const TensorNames& names) {
  const SafetensorsFile& file = *files_.emplace_back(std::make_unique<SafetensorsFile>(path));
  for (const auto& [name, tensor] : file.tensors()) {
    const auto [place, is_new] = entries_.emplace(without_aliases(name, names), Entry{&file, &tensor});
    if (!is_new)
      refuse(path.string(), ": tensor ", show(name), " is also in ", place->second.file->path().string());
  }
}

/// A tied pair may be saved under either name, or under both.
void FolderWeights::resolve_tied_head(const TensorNames& names) {
  const auto head = entries_.extract(names.head + ".weight");
  if (head.empty()) return;
  const auto [embedding, is_new] = entries_.emplace(names.embedding + ".weight", head.mapped());
  require(is_new || have_equal_values(*embedding->second.tensor, *head.mapped().tensor), origin_,
          ": tensor \"", head.key(),
          "\" differs from the embedding, but config.json ties them; set \"tie_word_embeddings\" to false");
}

FolderWeights::Location FolderWeights::locate(const Parameter& parameter, std::size_t part,
                                              Index expert) const {
  const std::string name = parameter.parts[part].name_for(expert);
  std::vector<Index> shape = parameter.shape_of(parameter.parts[part]);
  Index first_row = 0;
  auto found = entries_.find(name);
  if (found == entries_.end() && !parameter.stacked_name.empty()) {
    found = entries_.find(parameter.stacked_name);
    shape = {parameter.experts, parameter.rows, parameter.cols};
    first_row = expert * parameter.rows + (part == 0 ? 0 : parameter.parts[0].size);
  }
  require(found != entries_.end(), origin_, ": tensor \"", name,
          "\" is missing; download or save the model again");
  const Entry& entry = found->second;
  if (entry.tensor->shape != shape) {
    refuse(entry.file->path().string(), ": tensor \"", found->first, "\" has shape ",
           show_shape(entry.tensor->shape), ", but config.json implies ", show_shape(shape));
  }
  return {entry, first_row * parameter.cols};
}

std::set<const StoredTensor*> FolderWeights::claim(const Parameter& parameter, std::size_t part,
                                                   Index expert) {
  if (fp8_block_ && !parameter.is_vector()) {
    std::set<const StoredTensor*> seen;
    const auto lookup = [&](const std::string& name) -> const StoredTensor* {
      const auto found = entries_.find(name);
      return found == entries_.end() ? nullptr : *seen.insert(found->second.tensor).first;
    };
    const std::string name = parameter.parts[part].name_for(expert);
    if (std::optional<StoredMatrix> matrix = StoredMatrix::find(
            lookup, {origin_, module_of(name), parameter.parts[part].size, parameter.cols, *fp8_block_})) {
      quantized_.emplace(name, std::move(*matrix));
      return seen;
    }
  }
  return {locate(parameter, part, expert).entry.tensor};
}

bool FolderWeights::claim_transposed(const Parameter& parameter, std::set<const StoredTensor*>& used) {
  if (parameter.stacked_name.empty()) return false;
  const auto lookup = [&](const std::string& name) -> const StoredTensor* {
    const auto found = entries_.find(name);
    return found == entries_.end() ? nullptr : *used.insert(found->second.tensor).first;
  };
  const std::optional<TransposedExperts> experts = TransposedExperts::find(lookup, origin_, parameter);
  if (experts) transposed_.emplace(parameter.name, *experts);
  return experts.has_value();
}

const StoredMatrix* FolderWeights::quantized(const Part& part, Index expert) const {
  const auto found = quantized_.find(part.name_for(expert));
  return found == quantized_.end() ? nullptr : &found->second;
}

void FolderWeights::read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) {
  auto* destination = out.row<float>();
  for (Index expert = first; expert < first + out.rows / parameter.rows; ++expert) {
    for (std::size_t part = 0; part < parameter.parts.size(); ++part) {
      read_part(backend, parameter, part, expert, destination);
      destination += elements_of(parameter, part);
    }
  }
}

void FolderWeights::read_part(Backend& backend, const Parameter& parameter, std::size_t part, Index expert,
                              float* out) {
  if (const auto found = transposed_.find(parameter.name); found != transposed_.end()) {
    found->second.read(expert, staging_);
    return upload<float>(backend, out, staging_);
  }
  const StoredMatrix* matrix = quantized(parameter.parts[part], expert);
  const Location plain = matrix == nullptr ? locate(parameter, part, expert) : Location{};
  if (matrix != nullptr) matrix->check_values();
  const Index size = elements_of(parameter, part);
  const Index at_once = std::max<Index>(kStagingElements / parameter.cols, 1) * parameter.cols;
  for (Index done = 0; done < size; done += at_once) {
    staging_.resize(std::min(at_once, size - done));
    if (matrix != nullptr) {
      matrix->decode(done / parameter.cols, staging_);
    } else {
      plain.entry.tensor->read_floats(plain.first_element + done, staging_);
    }
    unsigned faults = 0;
    for (const float value : staging_) faults |= magnitude(value) <= kLargestWeight ? 0U : 1U;
    if (faults != 0) {
      refuse(origin_, ": tensor \"",
             matrix != nullptr ? parameter.parts[part].name_for(expert) : plain.entry.tensor->name,
             "\" holds NaN or Inf; the checkpoint is damaged");
    }
    upload<float>(backend, out + done, staging_);
  }
}

}  // namespace halfbyte
