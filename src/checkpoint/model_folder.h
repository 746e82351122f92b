#pragma once

// Hugging Face model folders.

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"
#include "checkpoint/transposed_experts.h"
#include "model/weights.h"

namespace halfbyte {

inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";
inline constexpr Index kShardBytes = 5'000'000'000;

/// Reads config.json, and generation_config.json if it is there.
ModelConfig read_model_config(const std::filesystem::path& folder);

/// The files that hold a folder's weights.
std::set<std::string> shard_names(const std::filesystem::path& folder);
/// A tensor's name, as the family usually spells it.
std::string without_aliases(std::string name, const TensorNames& names);

/// A folder's weights, plain or quantized. Opening it checks every name and shape, before any is read.
class FolderWeights : public WeightSource {
 public:
  FolderWeights(const std::filesystem::path& folder, const Model& model);

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override;
  bool read_codes(Backend& backend, const Parameter& parameter, const Matrix& out) override;

 private:
  struct Entry {
    const SafetensorsFile* file;
    const StoredTensor* tensor;
  };

  /// Where one expert's share of a part lies.
  struct Location {
    Entry entry;
    Index first_element;
  };

  void open_shard(const std::filesystem::path& path, const TensorNames& names);
  void resolve_tied_head(const TensorNames& names);
  Location locate(const Parameter& parameter, std::size_t part, Index expert) const;
  /// Returns the tensors that make up one expert's share of a part.
  std::set<const StoredTensor*> claim(const Parameter& parameter, std::size_t part, Index expert);
  /// Adds their tensors to `used` and returns true, if the parameter is stored as `TransposedExperts`.
  bool claim_transposed(const Parameter& parameter, std::set<const StoredTensor*>& used);
  /// Null for a part that is stored plain.
  const StoredMatrix* quantized(const Part& part, Index expert) const;
  void read_part(Backend& backend, const Parameter& parameter, std::size_t part, Index expert, float* out);

  std::string origin_;
  std::vector<std::unique_ptr<SafetensorsFile>> files_;
  std::map<std::string, Entry> entries_;
  std::optional<Fp8Block> fp8_block_;              ///< Set if the config says that the folder is quantized.
  std::map<std::string, StoredMatrix> quantized_;  ///< By the name that a plain weight would have.
  std::map<std::string, TransposedExperts> transposed_;  ///< By their parameter's name.
  std::vector<float> staging_;
};

/// Appends the tensors in which a checkpoint holds an unquantized parameter, in the order of its values.
void list_plain_tensors(const TensorNames& names, const Parameter& parameter, const char* dtype,
                        std::vector<TensorInfo>& tensors);

/// Writes the configs and the recipe file, or for adapters the last alone. `quantization_config` is JSON, or
/// empty for plain weights.
void write_model_description(const std::filesystem::path& folder, const Model& model,
                             const std::string& quantization_config = "");

/// Shows its second argument a parameter's masters in order, as dense F32 pieces.
using MasterStream = std::function<void(ParameterId, const std::function<void(const Tensor&)>&)>;

/// Writes the description, and weights as transformers would, from masters: in BF16, so that
/// loading them publishes the same bits, or in F32 under the `fp32` recipe. They replace any there.
void write_model_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                        const MasterStream& masters, Index shard_bytes = kShardBytes);
/// The same from any source, one matrix at a time.
void write_model_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                        WeightSource& source, Index shard_bytes = kShardBytes);

}  // namespace halfbyte
