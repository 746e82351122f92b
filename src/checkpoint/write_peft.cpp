#include <algorithm>
#include <set>

#include "checkpoint/peft.h"
#include "core/json.h"

namespace halfbyte {
namespace {

/// Other engines take one rank for all modules, so smaller ones get rows of zeros.
class PeftWriter {
 public:
  explicit PeftWriter(const Model& model)
      : model_(model),
        table_(model.parameters),
        rank_(std::ranges::max(table_.adapters, {}, &Adapter::rank).rank),
        is_wide_(model.precision.activation_type() == DType::kF32) {}

  Json config() const;
  void write_factors(const std::filesystem::path& path, Backend& backend, const MasterStream& masters) const;

 private:
  /// One pair of tensors: of some experts, and a run of the adapter's outputs.
  struct Module {
    std::string name;
    Index first_expert = 0;
    Index experts = 1;
    Index first_output = 0;
    Index outputs = 0;
  };

  /// vLLM wants a module for each expert, which PEFT stacks as it loads. It cannot do so where the family's
  /// checkpoints are stacked already, nor for gate and up without down.
  bool is_stacked(const Adapter& adapter) const {
    const Parameter& weight = table_[adapter.weight];
    if (weight.stacked_name.empty() || table_[adapter.b].cols != weight.rows) return false;
    return model_.config.names.saves_stacked || (weight.is_gate_up() && !is_down_adapted(adapter));
  }
  /// For an adapter of gate and up. Down is the next parameter.
  bool is_down_adapted(const Adapter& adapter) const {
    return !table_.adapters_of(adapter.weight + 1).empty();
  }
  /// As transformers 5 spells it in memory, which is what PEFT matches targets and patterns with.
  std::string in_memory(std::string name) const {
    for (const auto& [alias, usual] : model_.config.names.aliases) {
      if (const std::size_t at = name.find(usual); at != std::string::npos)
        name.replace(at, usual.size(), alias);
    }
    return name;
  }
  static bool covers(const Adapter& adapter, int part) {
    return adapter.part == part || adapter.part == AdapterSpec::kEveryPart;
  }
  double alpha_of(const Adapter& adapter) const {
    return adapter.rank == rank_ ? adapter.alpha : adapter.alpha * rank_ / adapter.rank;
  }
  std::vector<Module> modules_of(const Adapter& adapter) const;
  std::set<std::string> target_names(bool stacked) const;
  void append(SafetensorsWriter& writer, std::span<const float> values) const;

  const Model& model_;
  const ParameterTable& table_;
  int rank_;
  bool is_wide_;
};

std::vector<PeftWriter::Module> PeftWriter::modules_of(const Adapter& adapter) const {
  const Parameter& weight = table_[adapter.weight];
  if (is_stacked(adapter)) {
    // PEFT wraps gate_up_proj first, and then that wrapper for down_proj.
    const bool is_inner = weight.is_gate_up() && is_down_adapted(adapter);
    return {{in_memory(experts_module(weight)) + (is_inner ? ".base_layer" : ""), 0, weight.experts, 0,
             weight.rows}};
  }
  std::vector<Module> modules;
  for (Index expert = 0; expert < weight.experts; ++expert) {
    Index first_output = 0;
    for (int index = 0; index < std::ssize(weight.parts); ++index) {
      if (!covers(adapter, index)) continue;
      const Part& part = weight.parts[index];
      modules.push_back({module_of(part.name_for(expert)), expert, 1, first_output, part.size});
      first_output += part.size;
    }
  }
  return modules;
}

/// A last name alone, such as "q_proj", where every module of that name is a target. Else their whole names.
std::set<std::string> PeftWriter::target_names(bool stacked) const {
  std::map<std::string, std::set<std::string>> targets;
  std::set<std::string> has_others;
  for (ParameterId id = 0; id < table_.base_size; ++id) {
    const Parameter& weight = table_[id];
    for (int part = 0; weight.is_linear() && part < std::ssize(weight.parts); ++part) {
      const std::span<const Adapter> adapters = table_.adapters_of(id);
      const auto found =
          std::ranges::find_if(adapters, [&](const Adapter& each) { return covers(each, part); });
      std::string name = stacked ? stacked_parameter(weight) : module_of(weight.parts[part].name);
      if (stacked && weight.stacked_name.empty()) continue;
      if (const std::size_t hole = name.find(".{}"); hole != std::string::npos) name.erase(hole, 3);
      const std::string last = name.substr(name.rfind('.') + 1);
      if (found != adapters.end() && is_stacked(*found) == stacked) {
        targets[last].insert(in_memory(name));
      } else {
        has_others.insert(last);
      }
    }
  }
  std::set<std::string> names;
  for (auto& [last, whole] : targets)
    has_others.contains(last) ? names.merge(whole) : void(names.insert(last));
  return names;
}

Json PeftWriter::config() const {
  const auto number = [](double value) {
    return value == static_cast<double>(static_cast<Index>(value)) ? Json(static_cast<Index>(value))
                                                                   : Json(value);
  };
  const double alpha = alpha_of(table_.adapters.front());
  Json other_alphas = Json::object();
  for (const Adapter& adapter : table_.adapters) {
    if (alpha_of(adapter) == alpha) continue;
    const Parameter& weight = table_[adapter.weight];
    if (!weight.stacked_name.empty()) {
      // When PEFT stacks gate and up, it doubles their rank.
      const auto stacking = static_cast<double>(is_stacked(adapter) ? 1 : weight.parts.size());
      other_alphas[in_memory(stacked_parameter(weight))] = number(stacking * alpha_of(adapter));
    }
    if (is_stacked(adapter)) continue;
    for (const Module& module : modules_of(adapter)) other_alphas[module.name] = number(alpha_of(adapter));
  }
  const BaseModel base = AdapterRecord::of(model_).base;
  Json config = {{"peft_type", "LORA"},
                 {"task_type", "CAUSAL_LM"},
                 {"base_model_name_or_path", base.name},
                 {"revision", base.revision.empty() ? Json() : Json(base.revision)},
                 {"inference_mode", true},
                 {"r", rank_},
                 {"lora_alpha", number(alpha)},
                 {"alpha_pattern", other_alphas},
                 {"lora_dropout", 0.0},
                 {"bias", "none"},
                 {"target_modules", target_names(false)}};
  if (const std::set<std::string> stacked = target_names(true); !stacked.empty())
    config["target_parameters"] = stacked;
  // A vision tower's linears may have the same short names.
  if (model_.config.carried) config["exclude_modules"] = R"(.*\b(vision_tower|visual)\..*)";
  return config;
}

void PeftWriter::append(SafetensorsWriter& writer, std::span<const float> values) const {
  if (is_wide_) return writer.append(std::as_bytes(values));
  std::vector<std::uint16_t> narrow(values.size());
  std::ranges::transform(values, narrow.begin(), [](float value) { return float_to_bf16(value); });
  writer.append(std::as_bytes(std::span(narrow)));
}

void PeftWriter::write_factors(const std::filesystem::path& path, Backend& backend,
                               const MasterStream& masters) const {
  const char* dtype = is_wide_ ? "F32" : "BF16";
  std::vector<TensorInfo> tensors;
  for (const Adapter& adapter : table_.adapters) {
    for (const Module& module : modules_of(adapter)) {
      const std::string name = concat(kPeftPrefix, module.name);
      tensors.push_back({name + ".lora_A.weight", dtype, {module.experts * rank_, table_[adapter.a].cols}});
      tensors.push_back({name + ".lora_B.weight", dtype, {module.outputs, rank_ * module.experts}});
    }
  }
  const auto gather = [&](ParameterId id) {
    std::vector<float> values;
    masters(id, [&](const Tensor& piece) {
      values.resize(values.size() + piece.size());
      download(backend, std::span(values).last(piece.size()), piece.data);
    });
    return values;
  };
  SafetensorsWriter writer(path, tensors);
  for (const Adapter& adapter : table_.adapters) {
    const std::vector<float> all_a = gather(adapter.a);
    const std::vector<float> all_b = gather(adapter.b);
    const Index inputs = table_[adapter.a].cols;
    for (const Module& module : modules_of(adapter)) {
      std::vector<float> a(module.experts * rank_ * inputs);
      std::vector<float> b(module.outputs * rank_ * module.experts);
      for (Index expert = 0; expert < module.experts; ++expert) {
        for (Index row = 0; row < adapter.rank; ++row) {
          const Index own_row = (module.first_expert + expert) * table_[adapter.a].rows + row;
          std::copy_n(&all_a[own_row * inputs], inputs, &a[(expert * rank_ + row) * inputs]);
          const float* from = &all_b[own_row * table_[adapter.b].cols + module.first_output];
          for (Index output = 0; output < module.outputs; ++output)
            b[(output * rank_ + row) * module.experts + expert] = from[output];
        }
      }
      append(writer, a);
      append(writer, b);
    }
  }
  writer.commit();
}

}  // namespace

void write_peft_folder(const std::filesystem::path& folder, Backend& backend, const Model& model,
                       const MasterStream& masters) {
  make_folder(folder);
  const PeftWriter writer(model);
  writer.write_factors(folder / kPeftWeightsFile, backend, masters);
  write_text(folder / kPeftConfigFile, writer.config().dump(2) + "\n");
  AdapterRecord record = AdapterRecord::of(model);
  record.factors = PeftAdapter(folder, model.config).fingerprint();
  record.write(folder, model.precision.recipe());
}

}  // namespace halfbyte
