#pragma once

#include <memory>
#include <string>

#include "halfbyte/rollout.h"
#include "model/spec.h"

namespace halfbyte {

struct BaseModel;
class CarriedTensors;
class RoundingSource;

/// A Hugging Face config: the architecture, and the stopping rule.
struct ModelConfig : ModelSpec {
  /// Reads config.json as transformers 4 and 5 write it. `origin` names the source in errors.
  static ModelConfig parse(const std::string& text, const std::string& origin);

  /// Takes the end tokens from generation_config.json, if it names any, as transformers does.
  void read_generation_config(const std::string& text, const std::string& origin);

  /// Refuses a token outside the vocabulary. `name` says what the tokens are.
  void check_tokens(std::span<const Token> tokens, const std::string& name) const;
  /// Refuses a shape that the GPU's kernels cannot run, by its name.
  void check_gpu_shapes() const;
  /// What keeps its keys and values from INT8, as "the model ..."; empty if nothing does.
  std::string obstacle_to_int8() const;

  Tokens end_tokens{};
  std::string source{};             ///< The files as they were read, to be saved beside trained weights.
  std::string generation_source{};  ///< Empty if there was none.
  std::shared_ptr<const RoundingSource> rounding{};  ///< Of a model that has been calibrated.
  std::shared_ptr<const BaseModel> base{};           ///< Under adapters: what they name as their base.
  std::shared_ptr<const CarriedTensors> carried{};   ///< Those of `names.carried` that its folder has.
};

}  // namespace halfbyte
