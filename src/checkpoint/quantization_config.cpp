#include "checkpoint/quantization_config.h"

#include <algorithm>
#include <cctype>
#include <set>

#include "checkpoint/model_folder.h"
#include "checkpoint/recipe_file.h"
#include "formats/format.h"
#include "model/family.h"

namespace halfbyte {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMend =
    "only NVFP4, MXFP8, FP8 and gpt-oss's MXFP4 can be read, so use the model's BF16 checkpoint";
constexpr int kLargestBlock = 1 << 20;

void read_block(const ConfigFields& fields, const char* key, QuantizationConfig& config) {
  const std::vector<int> sizes = fields.indices(key, kLargestBlock);
  if (sizes.empty()) return;
  if (sizes.size() != 2 || std::ranges::min(sizes) == 0) fields.reject(key, "expected two positive sizes");
  config.fp8_block = {sizes[0], sizes[1]};
}

QuantizationConfig read_modelopt(const ConfigFields& fields) {
  std::string algorithm = fields.text("quant_algo");
  for (char& letter : algorithm) letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  const std::set<std::string> known = {"NVFP4", "W4A16_NVFP4", "MXFP8", "MIXED_PRECISION"};
  if (!known.contains(algorithm) && !algorithm.starts_with("FP8")) fields.reject("quant_algo", kMend);
  const auto has_four_bit_inputs = [](const Json& layer) {
    return layer.contains("quant_algo") && layer["quant_algo"] == "NVFP4";
  };
  const bool is_mixed_weight_only = algorithm == "MIXED_PRECISION" && fields.has("quantized_layers") &&
                                    std::none_of(fields.at("quantized_layers").begin(),
                                                 fields.at("quantized_layers").end(), has_four_bit_inputs);
  return {.is_mxfp8 = algorithm == "MXFP8",
          .is_weight_only = algorithm == "W4A16_NVFP4" || is_mixed_weight_only};
}

QuantizationConfig read_compressed_tensors(const ConfigFields& fields) {
  if (fields.has("transform_config") && !fields.at("transform_config").empty()) {
    fields.reject("transform_config", "rotated weights are not supported; use the model's BF16 checkpoint");
  }
  QuantizationConfig config{.is_weight_only = true};
  const ConfigFields groups = fields.section("config_groups");
  for (const auto& entry : fields.at("config_groups").items()) {
    const ConfigFields group = groups.section(entry.key().c_str());
    const ConfigFields weights = group.section("weights");
    const int bits = weights.integer("num_bits", 1, 64);
    const int size = weights.integer("group_size", -1, kLargestBlock, 0);
    if (weights.text("type") != "float") weights.reject("type", kMend);
    if (bits != 8 && (bits != 4 || size != nvfp4::kBlock)) weights.reject("num_bits", kMend);
    if (size > 0 && bits == 8) config.fp8_block = {1, size};
    read_block(weights, "block_structure", config);
    config.is_mxfp8 = config.is_mxfp8 || (bits == 8 && size == mxfp8::kBlock);
    config.is_weight_only = config.is_weight_only && !group.has("input_activations");
  }
  return config;
}

/// The index is enough where there is one, so the shards need not have been downloaded.
std::set<std::string> tensor_names(const fs::path& folder) {
  std::set<std::string> names;
  if (fs::exists(folder / kWeightsFile)) {
    const SafetensorsFile file(folder / kWeightsFile);
    for (const auto& entry : file.tensors()) names.insert(entry.first);
  } else if (fs::exists(folder / kIndexFile)) {
    Json index = read_json_object(folder / kIndexFile);
    for (const auto& entry : index["weight_map"].items()) names.insert(entry.key());
  }
  return names;
}

/// Sets the fields that choose what is quantized, so that it is the parameters marked in `chosen`.
void select(Recipe& recipe, const ParameterTable& table, const std::vector<bool>& chosen) {
  std::set<Role> roles;
  std::set<int> layers;
  for (ParameterId id = 0; id < table.size(); ++id) {
    if (!chosen[id]) continue;
    roles.insert(table[id].role);
    layers.insert(table[id].layer);
  }
  recipe.quantize_experts = roles.contains(Role::kExpert);
  recipe.quantize_shared_experts = roles.contains(Role::kSharedExpert);
  recipe.quantize_attention = roles.contains(Role::kAttention);
  recipe.keep_first_layers = *layers.begin();
  recipe.keep_last_layers = static_cast<int>(table.layers.size()) - 1 - *layers.rbegin();
  for (ParameterId id = 0; id < table.size(); ++id) {
    const Parameter& parameter = table[id];
    const bool is_between = parameter.layer >= *layers.begin() && parameter.layer <= *layers.rbegin();
    if (chosen[id] || !is_between || !roles.contains(parameter.role)) continue;
    for (const Part& part : parameter.parts) {
      std::string& pattern = recipe.keep.emplace_back(module_of(part.name));
      if (const std::size_t hole = pattern.find("{}"); hole != std::string::npos)
        pattern.replace(hole, 2, 1, '*');
    }
  }
}

}  // namespace

std::optional<QuantizationConfig> QuantizationConfig::read(const fs::path& folder) {
  if (const fs::path path = folder / kModelOptConfigFile; fs::exists(path)) {
    const ConfigFields file(read_json_object(path), path.string());
    return read_modelopt(file.has("quantization") ? file.section("quantization") : file);
  }
  const fs::path path = folder / "config.json";
  const ConfigFields file(read_json_object(path), path.string());
  if (!file.has("quantization_config")) return std::nullopt;
  const ConfigFields fields = file.section("quantization_config");
  const std::string method = fields.text("quant_method");
  if (method.starts_with("modelopt")) return read_modelopt(fields);
  if (method == "compressed-tensors") return read_compressed_tensors(fields);
  if (method == "mxfp4" && read_spec(file).names.stacks_transposed)
    return QuantizationConfig{.is_mxfp4 = true, .is_weight_only = true};
  if (method != "fp8" && method != "mxfp8") fields.reject("quant_method", kMend);
  QuantizationConfig config{.is_mxfp8 = method == "mxfp8"};
  read_block(fields, "weight_block_size", config);
  return config;
}

std::optional<Recipe> stored_recipe(const fs::path& folder) {
  const std::optional<QuantizationConfig> config = QuantizationConfig::read(folder);
  if (!config) return std::nullopt;
  const ModelConfig model = read_model_config(folder);
  std::set<std::string> names;
  for (const std::string& name : tensor_names(folder)) names.insert(without_aliases(name, model.names));
  const auto has_codes = [&](const Part& part) {
    const auto has = [&](const char* suffix) { return names.contains(module_of(part.name_for(0)) + suffix); };
    return config->is_mxfp8
               ? has(kModelOptSuffixes.scales) || has(kInverseScalesSuffix)
               : has(kModelOptSuffixes.outer_scale) || has(kCompressedTensorsSuffixes.outer_scale);
  };
  const ParameterTable table(model);
  std::vector<bool> chosen;
  for (const Parameter& parameter : table.all) {
    // A plan may have the config alone, and MXFP4 is for the experts.
    const bool is_mxfp4 = config->is_mxfp4 && !parameter.stacked_name.empty() &&
                          (names.empty() || names.contains(parameter.stacked_name + "_blocks"));
    chosen.push_back(is_mxfp4 || (parameter.is_linear() && std::ranges::all_of(parameter.parts, has_codes)));
  }
  if (std::ranges::count(chosen, true) == 0) return std::nullopt;
  Recipe recipe = Recipe::named(config->is_mxfp8 ? "mxfp8" : "nvfp4");
  select(recipe, table, chosen);
  if (config->is_weight_only) recipe.activation_scope = ActivationScope::kNone;
  // The bound of ModelOpt and compressed-tensors. Under another, the first update would round all anew.
  // MXFP4's powers of two keep their values under the usual one.
  if (!config->is_mxfp4) recipe.four_over_six.bound = static_cast<int>(kE4m3Max);
  return recipe;
}

std::optional<Recipe> default_recipe(const fs::path& folder) {
  const std::optional<Recipe> recorded = read_recipe_file(folder);
  return recorded ? recorded : stored_recipe(folder);
}

}  // namespace halfbyte
