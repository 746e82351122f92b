#include "model/precision.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "formats/format.h"

namespace halfbyte {
namespace {

bool is_target(const Recipe& recipe, Role role) {
  return (role == Role::kExpert && recipe.quantize_experts) ||
         (role == Role::kSharedExpert && recipe.quantize_shared_experts) ||
         (role == Role::kAttention && recipe.quantize_attention);
}

int last_layers_kept(const Recipe& recipe, int layers) {
  constexpr double kSlack = 1e-9;  // 0.15 * 30 must count as a half, on whichever side rounding leaves it.
  if (recipe.keep_last_layers >= 0) return recipe.keep_last_layers;
  return static_cast<int>(std::floor(recipe.keep_last_fraction * layers + 0.5 + kSlack));
}

/// A pattern may match any run of whole components: "layers.3" and "down_proj" both name
/// "model.layers.3.mlp.down_proj.weight".
bool matches(const std::string& pattern, const std::string& tensor) {
  const std::string loose = "*." + pattern + (pattern.ends_with('.') ? "*" : ".*");
  return fnmatch(loose.c_str(), ("." + tensor + ".").c_str(), 0) == 0;
}

std::vector<bool> kept_by_name(const Recipe& recipe, const ParameterTable& parameters) {
  std::vector<bool> kept(parameters.size());
  for (ParameterId id = 0; id < parameters.size() && !recipe.keep.empty(); ++id) {
    const Parameter& parameter = parameters[id];
    std::string named;
    std::string left_out;
    for (Index expert = 0; expert < parameter.experts; ++expert) {
      for (const Part& part : parameter.parts) {
        const std::string name = part.name_for(expert);
        const bool hit = std::ranges::any_of(recipe.keep, [&](const auto& p) { return matches(p, name); });
        (hit ? named : left_out) = name;
      }
    }
    require(named.empty() || left_out.empty() || !is_target(recipe, parameter.role), "recipe.keep names ",
            named, " but not ", left_out, ", which runs in the same product; keep both or neither");
    kept[id] = !named.empty();
  }
  return kept;
}

void refuse_idle_patterns(const Recipe& recipe, const ParameterTable& parameters) {
  for (const std::string& pattern : recipe.keep) {
    bool used = false;
    for (const Parameter& parameter : parameters.all) {
      for (Index expert = 0; expert < parameter.experts && !used; ++expert) {
        for (const Part& part : parameter.parts) used = used || matches(pattern, part.name_for(expert));
      }
    }
    require(used, "recipe.keep: \"", pattern, "\" matches no tensor; names look like ",
            parameters[parameters.final_norm - 1].parts[0].name_for(0));
  }
}

}  // namespace

PrecisionPlan::PrecisionPlan(const Recipe& recipe, const ParameterTable& parameters) : recipe_(recipe) {
  refuse_idle_patterns(recipe, parameters);
  const int layers = static_cast<int>(parameters.layers.size());
  const int end = layers - last_layers_kept(recipe, layers);
  const std::vector<bool> kept = kept_by_name(recipe, parameters);
  const Format plain = recipe.format == Format::kFp32 ? Format::kFp32 : Format::kBf16;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Parameter& parameter = parameters[id];
    const bool chosen = is_target(recipe, parameter.role) && !kept[id] &&
                        parameter.layer >= recipe.keep_first_layers && parameter.layer < end;
    const Format format = chosen ? recipe.format : plain;
    require(parameter.cols % block_size(format) == 0, parameter.parts[0].name_for(0), " has ", parameter.cols,
            " inputs, which blocks of ", block_size(format),
            " do not divide; name it in recipe.keep, or use the bf16 recipe");
    formats_.push_back(format);
  }
}

bool PrecisionPlan::quantizes_input(ParameterId id) const {
  return id != kAbsent && is_quantized(format(id)) && recipe_.activation_scope != ActivationScope::kNone;
}

Quantizer PrecisionPlan::activation_quantizer() const {
  const bool shared =
      recipe_.format == Format::kNvfp4 && recipe_.activation_scope == ActivationScope::kTensor;
  return {recipe_.format, shared ? Scope::kTensor : Scope::kRow, recipe_.four_over_six};
}

bool PrecisionPlan::has_square_blocks(ParameterId id) const {
  return format(id) == Format::kNvfp4 && recipe_.weight_blocks == WeightBlocks::k16x16;
}

BackwardMode PrecisionPlan::backward(ParameterId id) const {
  return is_quantized(format(id)) ? recipe_.backward : BackwardMode::kDequantized;
}

bool PrecisionPlan::has_backward_copy(ParameterId id) const {
  return backward(id) == BackwardMode::kHighPrecision ||
         (backward(id) == BackwardMode::kQuantized && !has_square_blocks(id));
}

}  // namespace halfbyte
