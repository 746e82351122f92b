#include <algorithm>
#include <cmath>

#include "checkpoint/carried_tensors.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/peft.h"
#include "core/checksum.h"
#include "core/json.h"
#include "model/adapters.h"

namespace halfbyte {
namespace {

/// transformers can also open the text model of a multimodal checkpoint by itself, under shorter names.
std::string usual_module(std::string module, const TensorNames& names) {
  constexpr std::string_view kTextLayers = "model.layers";
  if (module.starts_with(concat(kTextLayers, "."))) module.replace(0, kTextLayers.size(), names.layers);
  return module_of(without_aliases(module + ".weight", names));
}

bool is_zero(const StoredTensor& tensor) {
  std::vector<float> values(tensor.elements());
  tensor.read_floats(0, values);
  return std::ranges::all_of(values, [](float value) { return value == 0; });
}

}  // namespace

PeftAdapter::PeftAdapter(const std::filesystem::path& folder, const ModelConfig& base)
    : config_(folder), file_(folder / kPeftWeightsFile) {
  const ParameterTable table(base);
  Modules modules = pair_tensors(base.names);
  require(!modules.empty(), file_.path().string(),
          " adapts nothing in the text model; save the adapter again");
  for (ParameterId id = 0; id < table.size(); ++id) {
    const Parameter& weight = table[id];
    if (!weight.is_linear()) continue;
    const std::size_t before = targets_.size();
    if (!weight.stacked_name.empty()) claim_stacked(modules, weight, id, base.names);
    if (targets_.size() > before) continue;
    for (int part = 0; part < std::ssize(weight.parts); ++part) claim_part(modules, weight, id, part);
  }
  if (!modules.empty()) refuse_module(modules.begin()->second, modules.begin()->first, table);
  for (const Target& target : targets_) {
    require(target.spec.rank <= kMostRank, file_.path().string(), ": ", target.factors.front().name,
            " has rank ", target.spec.rank, ", and the most is ", kMostRank);
  }
}

PeftAdapter::Modules PeftAdapter::pair_tensors(const TensorNames& names) const {
  constexpr std::string_view kA = ".lora_A.weight";
  constexpr std::string_view kB = ".lora_B.weight";
  Modules modules;
  for (const auto& [name, tensor] : file_.tensors()) {
    require(name.ends_with(kA) || name.ends_with(kB), file_.path().string(), ": tensor ", show(name),
            " is no lora_A or lora_B of a linear; adapters of the embedding, DoRA's magnitudes, biases and "
            "whole modules are not supported");
    std::string module = name.substr(0, name.size() - kA.size());
    if (module.starts_with(kPeftPrefix)) module.erase(0, kPeftPrefix.size());
    // Targets such as "q_proj" reach into a vision tower too, where training on text leaves B at zero.
    if (CarriedTensors::is_one(module + ".", names)) {
      require(name.ends_with(kA) || is_zero(tensor), file_.path().string(), " has trained ", show(module),
              ", which is no part of the text model and would be lost; merge the adapter into its base with "
              "PEFT, and use that model");
      continue;
    }
    Factors& factors = modules[usual_module(module, names)];
    const StoredTensor*& slot = name.ends_with(kA) ? factors.a : factors.b;
    require(slot == nullptr, file_.path().string(), ": tensor ", show(name), " is there under two names");
    slot = &tensor;
    factors.name = module;
  }
  for (const auto& [module, factors] : modules) {
    const auto is_matrix = [](const StoredTensor* x) {
      return x && x->shape.size() == 2 && x->elements() > 0;
    };
    require(is_matrix(factors.a) && is_matrix(factors.b) && factors.a->shape[0] == factors.b->shape[1],
            file_.path().string(), ": ", show(factors.name),
            " lacks a lora_A and a lora_B of one rank; save the adapter again");
  }
  return modules;
}

/// PEFT wraps the experts' module once for each parameter, so only the shapes tell which is which.
void PeftAdapter::claim_stacked(Modules& modules, const Parameter& weight, ParameterId id,
                                const TensorNames& names) {
  const std::string wrapper = experts_module(weight);
  for (const std::string& module : {wrapper + ".base_layer", wrapper, module_of(weight.stacked_name)}) {
    const auto found = modules.find(module);
    if (found == modules.end()) continue;
    const Factors& factors = found->second;
    if (factors.a->shape[1] != weight.cols || factors.b->shape[0] != weight.rows ||
        factors.a->shape[0] % weight.experts != 0)
      continue;
    const Index rank = factors.a->shape[0] / weight.experts;
    std::string parameter = factors.name;
    if (parameter.ends_with(".base_layer")) parameter = module_of(parameter);
    const bool is_own_module = names.saves_stacked && module == module_of(weight.stacked_name);
    parameter += is_own_module ? ".weight" : stacked_parameter(weight).substr(wrapper.size());
    targets_.push_back(
        {{id, AdapterSpec::kEveryPart, static_cast<int>(rank), config_.alpha(parameter, rank)}, {factors}});
    modules.erase(found);
    return;
  }
}

void PeftAdapter::claim_part(Modules& modules, const Parameter& weight, ParameterId id, int part) {
  Target target;
  std::string missing;
  for (Index expert = 0; expert < weight.experts; ++expert) {
    const std::string module = module_of(weight.parts[part].name_for(expert));
    const auto found = modules.extract(module);
    if (found.empty()) {
      missing = module;
      continue;
    }
    const Factors& factors = found.mapped();
    const std::vector<Index> adapted = {factors.b->shape[0], factors.a->shape[1]};
    require(adapted == weight.shape_of(weight.parts[part]), file_.path().string(), ": ", factors.name,
            " adapts a matrix of ", show_shape(adapted), ", and this model's is ",
            show_shape(weight.shape_of(weight.parts[part])), "; it was trained on another base");
    const Index rank = factors.a->shape[0];
    const AdapterSpec spec{id, part, static_cast<int>(rank), config_.alpha(factors.name, rank)};
    require(target.factors.empty() || spec == target.spec, file_.path().string(), ": ", factors.name,
            " has another rank or alpha than the layer's other experts, which is not supported");
    target.spec = spec;
    target.factors.push_back(factors);
  }
  if (target.factors.empty()) return;
  require(missing.empty(), file_.path().string(), " adapts ", target.factors.front().name, " but not ",
          missing, "; a layer's experts run as one product, so all or none must have an adapter");
  targets_.push_back(std::move(target));
}

void PeftAdapter::refuse_module(const Factors& factors, const std::string& module,
                                const ParameterTable& table) const {
  const std::string place = concat(file_.path().string(), " adapts ", show(factors.name));
  for (const Parameter& weight : table.all) {
    if (!weight.stacked_name.empty() && module.starts_with(experts_module(weight))) {
      refuse(place, " with factors of ", show_shape(factors.a->shape), " and ", show_shape(factors.b->shape),
             ", which do not fit this model's experts; it was trained on another base, or holds them "
             "transposed");
    }
    for (const Part& part : weight.parts) {
      require(weight.role != Role::kRouter || !module.starts_with(module_of(part.name)), place,
              ", a router or a gate, which cannot have an adapter here; merge the adapter into its base with "
              "PEFT, and use that model");
    }
  }
  refuse(place,
         ", which is no linear of this model's attention or MLPs; the head and the embedding cannot have "
         "adapters, and any other name is another base's");
}

std::vector<AdapterSpec> PeftAdapter::specs() const {
  std::vector<AdapterSpec> specs;
  for (const Target& target : targets_) specs.push_back(target.spec);
  return specs;
}

std::string PeftAdapter::fingerprint() const {
  const std::string scaling = config_.scaling();
  Checksum checksum;
  checksum.add(std::as_bytes(std::span(scaling)));
  return fingerprint_of(file_) + checksum.text();
}

void PeftWeights::read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) {
  const Adapter& adapter = adapter_with(table_, parameter);
  const bool is_a = table_[adapter.a].name == parameter.name;
  const Parameter& weight = table_[adapter.weight];
  std::vector<float> values(out.size());
  std::vector<float> stored;
  Index first_output = 0;
  for (const Target& target : targets()) {
    const auto [id, part, rank, alpha] = target.spec;
    if (id != adapter.weight || (part != adapter.part && adapter.part != AdapterSpec::kEveryPart)) continue;
    const Index outputs = target.factors.front().b->shape[0];
    require(rank >= adapter.rank && first_output + outputs <= table_[adapter.b].cols, file().path().string(),
            " does not hold the adapter that halfbyte.json describes");
    const Index stacked = weight.experts / std::ssize(target.factors);
    for (Index expert = first; expert < first + out.rows / parameter.rows; ++expert) {
      float* own = values.data() + (expert - first) * parameter.rows * parameter.cols;
      const Factors& factors = target.factors[expert / stacked];
      if (is_a) {
        factors.a->read_floats(expert % stacked * rank * weight.cols,
                               std::span(own, adapter.rank * weight.cols));
        continue;
      }
      if (stacked == 1 || expert == first) {
        stored.resize(factors.b->elements());
        factors.b->read_floats(0, stored);
      }
      for (Index row = 0; row < adapter.rank; ++row) {
        for (Index output = 0; output < outputs; ++output)
          own[row * parameter.cols + first_output + output] =
              stored[(output * rank + row) * stacked + expert % stacked];
      }
    }
    first_output += outputs;
  }
  require(std::ranges::all_of(values, [](float value) { return std::isfinite(round_to_bf16(value)); }),
          file().path().string(), ": the adapter of ",
          module_of(weight.parts[std::max(adapter.part, 0)].name_for(0)),
          " holds NaN or Inf; the file is damaged");
  upload<float>(backend, out.data, values);
}

}  // namespace halfbyte
