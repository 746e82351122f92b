#include <algorithm>
#include <cmath>
#include <regex>
#include <set>

#include "checkpoint/peft.h"
#include "model/config_fields.h"
#include "settings/fields.h"

namespace halfbyte {
namespace {

/// These only say what was targeted, which the tensors tell, or how it was trained or started.
constexpr auto kIdlePeftKeys = names(
    "auto_mapping", "base_model_name_or_path", "eva_config", "ensure_weight_tying", "exclude_modules",
    "inference_mode", "layers_pattern", "layers_to_transform", "loftq_config", "lora_dropout",
    "megatron_config", "megatron_core", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision",
    "runtime_config", "target_modules", "target_parameters", "fan_in_fan_out", "unsloth_fixed");
constexpr auto kReadPeftKeys =
    names("alpha_pattern", "bias", "init_lora_weights", "lora_alpha", "peft_type", "task_type", "use_rslora");

struct Feature {
  std::string_view key;
  const char* subject;
};
constexpr auto kPeftFeatures =
    std::to_array<Feature>({{"use_dora", "DoRA is"},
                            {"lora_bias", "a bias in the adapter is"},
                            {"modules_to_save", "modules that were trained whole are"},
                            {"trainable_token_indices", "trained embeddings are"},
                            {"layer_replication", "replicated layers are"},
                            {"alora_invocation_tokens", "activated LoRA (aLoRA) is"},
                            {"use_qalora", "QA-LoRA is"}});

constexpr const char* kMergeFirst = "merge the adapter into its base with PEFT, and use that model";

bool is_switched_on(const Json& value) {
  if (value.is_boolean()) return value.get<bool>();
  if (value.is_number()) return value != 0;
  return value.is_string() ? !value.get<std::string>().empty() : !value.empty();
}

void check_plain_lora(const Json& json, const ConfigFields& fields) {
  if (fields.text("peft_type") != "LORA") fields.reject("peft_type", "only LORA adapters can be read");
  if (fields.text("task_type", "CAUSAL_LM") != "CAUSAL_LM") fields.reject("task_type", "expected CAUSAL_LM");
  if (fields.text("bias", "none") != "none")
    fields.reject("bias", concat("trained biases are not supported; ", kMergeFirst));
  if (fields.has("init_lora_weights") && !fields.at("init_lora_weights").is_boolean()) {
    const std::set<std::string> leave_the_base = {"gaussian", "eva", "orthogonal"};
    if (!leave_the_base.contains(fields.text("init_lora_weights"))) {
      fields.reject(
          "init_lora_weights",
          concat("that start may change the base's own weights, which is not supported; ", kMergeFirst));
    }
  }
  for (const auto& [key, value] : json.items()) {
    const bool is_known = std::ranges::count(kIdlePeftKeys, key) + std::ranges::count(kReadPeftKeys, key) > 0;
    if (is_known || !is_switched_on(value)) continue;
    const auto* feature = std::ranges::find(kPeftFeatures, key, &Feature::key);
    fields.reject(key.c_str(),
                  concat(feature != kPeftFeatures.end() ? feature->subject : "that variant of LoRA is",
                         " not supported; ", kMergeFirst));
  }
}

}  // namespace

std::string experts_module(const Parameter& weight) {
  const std::string& name = weight.parts.front().name;
  return name.substr(0, name.find(".{}"));
}

std::string stacked_parameter(const Parameter& weight) {
  return experts_module(weight) + (weight.is_gate_up() ? ".gate_up_proj" : ".down_proj");
}

BaseModel read_peft_base(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kPeftConfigFile;
  const ConfigFields fields(read_json_object(path), path.string());
  return {fields.text("base_model_name_or_path", ""), fields.text("revision", "")};
}

PeftConfig::PeftConfig(const std::filesystem::path& folder) : origin_((folder / kPeftConfigFile).string()) {
  constexpr double kUsualAlpha = 8;
  const std::string text = read_text(origin_, kMaxJsonBytes);
  const Json json = parse_json_object(text, origin_);
  const ConfigFields fields(json, origin_);
  check_plain_lora(json, fields);
  alpha_ = fields.positive("lora_alpha", kUsualAlpha);
  is_rank_stabilized_ = fields.flag("use_rslora", false);
  if (fields.has("alpha_pattern")) {
    const ConfigFields patterns = fields.section("alpha_pattern");
    const auto in_order = nlohmann::ordered_json::parse(text);
    for (const auto& entry : in_order["alpha_pattern"].items())
      alpha_patterns_.emplace_back(entry.key(), patterns.positive(entry.key().c_str()));
  }
  require(std::filesystem::exists(folder / kPeftWeightsFile), folder.string(), " has no ", kPeftWeightsFile,
          "; save the adapter with safetensors (pickled files can run code, and are never read)");
}

double PeftConfig::alpha(const std::string& name, Index rank) const {
  const auto matches = [&](const std::pair<std::string, double>& entry) {
    const std::string& pattern = entry.first;
    // Most patterns are plain names, of which there may be one for each module.
    if (pattern.find_first_of("\\^$|?*+()[]{}") == std::string::npos)
      return ("." + name).ends_with("." + pattern);
    try {
      return std::regex_match(name, std::regex("(.*\\.)?(" + pattern + ")"));
    } catch (const std::regex_error& error) {
      refuse(origin_, ": ", show(pattern), " in \"alpha_pattern\" cannot be read: ", error.what());
    }
  };
  const auto found = std::ranges::find_if(alpha_patterns_, matches);
  const double given = found != alpha_patterns_.end() ? found->second : alpha_;
  // rsLoRA (Kalajdzievski) divides by the rank's square root.
  return is_rank_stabilized_ ? given * std::sqrt(static_cast<double>(rank)) : given;
}

std::string PeftConfig::scaling() const { return Json{alpha_, is_rank_stabilized_, alpha_patterns_}.dump(); }

}  // namespace halfbyte
