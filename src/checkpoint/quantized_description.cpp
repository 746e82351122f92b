#include <set>

#include "checkpoint/carried_tensors.h"
#include "checkpoint/quantization_config.h"
#include "checkpoint/quantized_folder.h"
#include "core/json.h"

namespace halfbyte {
namespace {

/// The release of ModelOpt whose files these follow. Loaders take it as the format's version.
constexpr const char* kModelOptVersion = "0.49.0";

/// Every linear that stays in BF16, by its whole name: engines differ in the patterns that they understand.
std::set<std::string> plain_modules(const Model& model) {
  std::set<std::string> names = {model.config.names.head};
  if (model.config.carried) {
    for (const TensorInfo& tensor : model.config.carried->tensors()) {
      if (tensor.shape.size() > 1) names.insert(module_of(tensor.name));
    }
  }
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    const Parameter& parameter = model.parameters[id];
    if (parameter.is_vector() || is_exported_as_codes(model, id)) continue;
    for (Index expert = 0; expert < parameter.experts; ++expert) {
      for (const Part& part : parameter.parts) names.insert(module_of(part.name_for(expert)));
    }
  }
  return names;
}

/// The names that engines give to the plain linears that they fuse, which SGLang looks for in ModelOpt's
/// list.
std::set<std::string> fused_plain_modules(const Model& model) {
  std::set<std::string> names;
  const auto add = [&](const LinearIds& ids, const auto& rename) {
    if (ids.weight == kAbsent || is_exported_as_codes(model, ids.weight)) return;
    names.insert(rename(module_of(module_of(model.parameters[ids.weight].parts.front().name))));
  };
  for (const LayerIds& layer : model.parameters.layers) {
    const bool is_delta = layer.delta.filter != kAbsent;
    add(layer.qkv,
        [&](const std::string& block) { return block + (is_delta ? ".in_proj_qkvz" : ".qkv_proj"); });
    add(layer.delta.gates, [](const std::string& block) { return block + ".in_proj_ba"; });
    add(layer.direct.gate_up, [](const std::string& mlp) { return mlp + ".gate_up_proj"; });
    add(layer.routed.gate_up, module_of);
  }
  return names;
}

/// The carried modules by pattern too, since engines fuse and rename their linears in ways of their own.
std::set<std::string> carried_patterns(const Model& model, const char* before, const char* after) {
  std::set<std::string> patterns;
  for (const std::string& start : model.config.names.carried) {
    if (model.config.carried) patterns.insert(before + module_of(start) + after);
  }
  return patterns;
}

/// transformers matches the list against its own names for the modules. For a multimodal model those differ
/// from the checkpoint's, and again if it loads the language model alone.
std::set<std::string> ignored_by_compressed_tensors(const Model& model) {
  std::set<std::string> names = carried_patterns(model, "re:", "[.].*");
  auto prefixes = model.config.names.aliases;
  prefixes.emplace_back(TensorNames().layers, model.config.names.layers);
  for (const std::string& name : plain_modules(model)) {
    names.insert(name);
    for (const auto& [theirs, ours] : prefixes) {
      if (name.starts_with(ours)) names.insert(theirs + name.substr(ours.size()));
    }
  }
  return names;
}

Json scheme(Format format, const Json& dynamic) {
  const bool is_nvfp4 = format == Format::kNvfp4;
  return {{"num_bits", bits_per_code(format)},
          {"type", "float"},
          {"strategy", is_nvfp4 ? "tensor_group" : "group"},
          {"group_size", block_size(format)},
          {"scale_dtype", is_nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8"},
          {"symmetric", true},
          {"dynamic", dynamic}};
}

void describe_compressed_tensors(const std::filesystem::path& folder, const Model& model, bool activations) {
  const Format format = model.precision.recipe().format;
  const char* name = format == Format::kNvfp4 ? "nvfp4-pack-quantized" : "mxfp8-quantized";
  const Json inputs = scheme(format, format == Format::kNvfp4 ? Json("local") : Json(true));
  const Json group = {{"targets", Json::array({"Linear"})},
                      {"format", name},
                      {"weights", scheme(format, false)},
                      {"input_activations", activations ? inputs : Json()}};
  const Json config = {{"quant_method", "compressed-tensors"},
                       {"format", name},
                       {"quantization_status", "compressed"},
                       {"config_groups", {{"group_0", group}}},
                       {"ignore", ignored_by_compressed_tensors(model)}};
  write_model_description(folder, model, config.dump());
}

/// No KV cache scheme is declared, so engines keep theirs in BF16, as it was in training.
void describe_modelopt(const std::filesystem::path& folder, const Model& model, bool activations) {
  const Format format = model.precision.recipe().format;
  const char* algorithm = format == Format::kMxfp8 ? "MXFP8" : activations ? "NVFP4" : "W4A16_NVFP4";
  const Json producer = {{"name", "modelopt"}, {"version", kModelOptVersion}};
  std::set<std::string> ignored = plain_modules(model);
  ignored.merge(fused_plain_modules(model));
  ignored.merge(carried_patterns(model, "", "*"));
  const Json config = {{"quant_method", "modelopt"},
                       {"quant_algo", algorithm},
                       {"group_size", block_size(format)},
                       {"producer", producer},
                       {"ignore", ignored}};
  write_model_description(folder, model, config.dump());
  const Json quantization = {{"quant_algo", algorithm},
                             {"kv_cache_quant_algo", nullptr},
                             {"group_size", block_size(format)},
                             {"exclude_modules", ignored}};
  write_text(folder / kModelOptConfigFile,
             Json{{"producer", producer}, {"quantization", quantization}}.dump(2) + "\n");
}

}  // namespace

void write_quantized_description(const std::filesystem::path& folder, const Model& model,
                                 const QuantizedFolder& options) {
  const auto describe =
      options.layout == QuantizedLayout::kModelOpt ? describe_modelopt : describe_compressed_tensors;
  describe(folder, model, options.declares_activations(model.precision.recipe()));
}

}  // namespace halfbyte
