#include "model/precision.h"

#include <algorithm>
#include <cmath>
#include <functional>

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

/// By ParameterId. A linear that could be `affected` is named whole or not at all.
std::vector<bool> named_by(const char* key, const std::vector<std::string>& patterns,
                           const ParameterTable& parameters, const auto& affected) {
  std::vector<bool> is_named(parameters.size());
  std::vector<bool> is_used(patterns.size());
  for (ParameterId id = 0; id < parameters.base_size && !patterns.empty(); ++id) {
    const Parameter& parameter = parameters[id];
    std::string named;
    std::string left_out;
    for (Index expert = 0; expert < parameter.experts; ++expert) {
      for (const Part& part : parameter.parts) {
        const std::string name = part.name_for(expert);
        bool hit = false;
        for (std::size_t index = 0; index < patterns.size(); ++index) {
          if (is_named_by(name, patterns[index])) is_used[index] = hit = true;
        }
        (hit ? named : left_out) = name;
      }
    }
    require(named.empty() || left_out.empty() || !affected(parameter), key, " names ", named, " but not ",
            left_out, ", which runs in the same product; keep both or neither");
    is_named[id] = !named.empty();
  }
  for (std::size_t index = 0; index < patterns.size(); ++index) {
    require(is_used[index], key, ": \"", patterns[index], "\" matches no tensor; names look like ",
            parameters[parameters.final_norm - 1].parts[0].name_for(0));
  }
  return is_named;
}

}  // namespace

PrecisionPlan::PrecisionPlan(const Recipe& recipe, const ParameterTable& parameters) : recipe_(recipe) {
  const int layers = static_cast<int>(parameters.layers.size());
  const int end = layers - last_layers_kept(recipe, layers);
  const std::vector<bool> kept =
      named_by("recipe.keep", recipe.keep, parameters,
               [&](const Parameter& parameter) { return is_target(recipe, parameter.role); });
  const std::vector<bool> eight_bit =
      named_by("recipe.eight_bit", recipe.eight_bit, parameters, std::mem_fn(&Parameter::is_linear));
  const Format plain = recipe.format == Format::kFp32 ? Format::kFp32 : Format::kBf16;
  for (ParameterId id = 0; id < parameters.size(); ++id) {
    const Parameter& parameter = parameters[id];
    const bool chosen = is_target(recipe, parameter.role) && !kept[id] &&
                        parameter.layer >= recipe.keep_first_layers && parameter.layer < end;
    const bool has_eight_bits =
        eight_bit[id] && !kept[id] && parameter.is_linear() && is_quantized(recipe.format);
    const Format format = has_eight_bits ? Format::kMxfp8 : chosen ? recipe.format : plain;
    require(parameter.cols % block_size(format) == 0, parameter.parts[0].name_for(0), " has ", parameter.cols,
            " inputs, which blocks of ", block_size(format),
            " do not divide; name it in recipe.keep, or use the bf16 recipe");
    formats_.push_back(format);
    quantizes_input_.push_back(is_quantized(format) && recipe.activation_scope != ActivationScope::kNone);
  }
  // An input is quantized in one format, and the routed experts choose it.
  for (const LayerIds& layer : parameters.layers) {
    if (layer.direct && quantizes_input(layer.routed.gate_up.weight) &&
        format(layer.routed.gate_up.weight) != format(layer.direct.gate_up.weight)) {
      quantizes_input_[layer.direct.gate_up.weight] = false;
    }
  }
}

Quantizer PrecisionPlan::activation_quantizer(Format format) const {
  const bool shared = format == Format::kNvfp4 && recipe_.activation_scope == ActivationScope::kTensor;
  return {format, shared ? Scope::kTensor : Scope::kRow, recipe_.four_over_six};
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
