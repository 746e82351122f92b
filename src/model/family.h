#pragma once

// Model families. Each is one file in families/, which defines a `Family`; docs/families.md walks through
// one.

#include <functional>
#include <string>
#include <vector>

#include "model/config_fields.h"
#include "model/spec.h"

namespace halfbyte {

// Limits, each well above any published model's.
inline constexpr int kMaxVocabulary = 1 << 22;
inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxPositions = 1 << 24;

/// Defining one makes it known.
struct Family {
  /// A layer whose MLP it leaves empty gets a dense one of "intermediate_size".
  using Reader = ModelSpec(const ConfigFields& fields);

  Family(const char* type, const char* architecture_name, Reader* reader) noexcept;
  /// For a family that extends another.
  static const Family& named(const std::string& type);

  const char* model_type;
  const char* architecture;
  Reader* read;
  const Family* next;
};

/// Has the config's family read it.
ModelSpec read_spec(const ConfigFields& fields);

// What follows is for families to build on.

/// What transformers assumes where a config of the family omits a field.
struct DecoderDefaults {
  int kv_heads = 0;  ///< 0: as many as query heads.
  int head_dim = 0;  ///< 0: hidden / heads.
  int max_positions = 2048;
  double norm_epsilon = 1e-6;
  double rope_theta = 10000;
  std::optional<double> rotary_share{};  ///< "partial_rotary_factor", for a family that has one.
};

/// A Llama-like decoder with no biases, whose MLPs are left empty.
ModelSpec read_decoder(const ConfigFields& fields, const DecoderDefaults& defaults);

/// "attention_bias", for all four projections.
void read_attention_bias(const ConfigFields& fields, ModelSpec& spec);

/// Routed experts, whose width is in the field `width_key`.
MlpSpec read_experts(const ConfigFields& fields, const char* width_key);

inline constexpr const char* kFullAttention = "full_attention";
inline constexpr const char* kSlidingAttention = "sliding_attention";

/// Whether each of "layer_types" is `other` than full attention. Without that field, `by_default` says.
std::vector<bool> read_layer_types(const ConfigFields& fields, const ModelSpec& spec, const char* other,
                                   const std::function<bool(int layer)>& by_default);

/// Gives "sliding_window" to the layers that `slide`, or to all if that is empty. 0 is no window.
void read_window(const ConfigFields& fields, int default_window, const std::vector<bool>& slide,
                 ModelSpec& spec);

/// The language model of a multimodal config, which is of the family `type` and lies in `module`.
ModelSpec read_text_model(const ConfigFields& fields, const std::string& type, const std::string& module);

}  // namespace halfbyte
