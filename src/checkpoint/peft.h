#pragma once

// LoRA adapters in the files of Hugging Face's PEFT, which vLLM and SGLang read too.
//
// A module has `lora_A` [rank, inputs] and `lora_B` [outputs, rank]. Routed experts are either a module each,
// or stacked as transformers 5 holds them: then A is [experts * rank, inputs], and B is
// [outputs, rank * experts].

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/adapter_record.h"
#include "checkpoint/model_folder.h"

namespace halfbyte {

inline constexpr const char* kPeftConfigFile = "adapter_config.json";
inline constexpr const char* kPeftWeightsFile = "adapter_model.safetensors";
/// What comes before a module's name.
inline constexpr std::string_view kPeftPrefix = "base_model.model.";

/// The module that holds all of a routed parameter's experts in transformers 5.
std::string experts_module(const Parameter& weight);
/// Its parameter there.
std::string stacked_parameter(const Parameter& weight);

BaseModel read_peft_base(const std::filesystem::path& folder);

/// adapter_config.json. Reading it refuses whatever would make the adapter more than plain LoRA.
class PeftConfig {
 public:
  explicit PeftConfig(const std::filesystem::path& folder);

  /// Of a module or a stacked parameter, such that its output is multiplied by alpha / rank.
  double alpha(const std::string& name, Index rank) const;
  /// All that `alpha` depends on.
  std::string scaling() const;

 private:
  std::string origin_;
  double alpha_ = 0;
  bool is_rank_stabilized_ = false;
  std::vector<std::pair<std::string, double>> alpha_patterns_;  ///< The first that matches counts.
};

/// An adapter's files, matched with a base. Opening it checks every name and shape.
class PeftAdapter {
 public:
  PeftAdapter(const std::filesystem::path& folder, const ModelConfig& base);

  /// One for each module, in the table's order.
  std::vector<AdapterSpec> specs() const;
  std::string fingerprint() const;

 protected:
  /// Of one module, or of stacked experts.
  struct Factors {
    const StoredTensor* a = nullptr;
    const StoredTensor* b = nullptr;
    std::string name{};  ///< As the file has it.
  };

  struct Target {
    AdapterSpec spec;
    std::vector<Factors> factors;  ///< For each expert, or one for all.
  };

  const SafetensorsFile& file() const { return file_; }
  const std::vector<Target>& targets() const { return targets_; }

 private:
  using Modules = std::map<std::string, Factors>;

  Modules pair_tensors(const TensorNames& names) const;
  void claim_stacked(Modules& modules, const Parameter& weight, ParameterId id, const TensorNames& names);
  void claim_part(Modules& modules, const Parameter& weight, ParameterId id, int part);
  [[noreturn]] void refuse_module(const Factors& factors, const std::string& module,
                                  const ParameterTable& table) const;

  PeftConfig config_;
  SafetensorsFile file_;
  std::vector<Target> targets_;
};

/// Its factors, in the layout of a model whose adapters are its `specs` or the ones that it was written from.
class PeftWeights : public WeightSource, PeftAdapter {
 public:
  PeftWeights(const std::filesystem::path& folder, const Model& model)
      : PeftAdapter(folder, model.config), table_(model.parameters) {}

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override;

 private:
  const ParameterTable& table_;
};

/// Writes PEFT's two files and halfbyte.json. The factors are in BF16, so that loading them publishes the
/// same bits, or in F32 under the `fp32` recipe.
void write_peft_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                       const MasterStream& masters);

}  // namespace halfbyte
