#pragma once

// The one table of a model's parameters. Loading, publishing, the optimizer and saving all walk it.

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "model/config.h"

namespace halfbyte {

enum class Role : std::uint8_t {
  kNorm,
  kBias,    ///< Or any other vector that starts at 0.
  kFilter,  ///< A convolution's taps.
  kEmbedding,
  kHead,
  kRouter,  ///< Or DeltaNet's gates, which are as few and as sensitive.
  kAttention,
  kExpert,  ///< A routed expert, or a dense MLP.
  kSharedExpert,
  kAdapter,  ///< A factor of a low-rank adapter: [rank, inputs] or [rank, outputs].
};

/// The layer of the embedding, the final norm and the head.
inline constexpr int kNoLayer = -1;

/// One of the checkpoint's tensors within a parameter.
struct Part {
  std::string name;            ///< Hugging Face's name, with "{}" where an expert's number goes.
  Index size = 0;              ///< Its rows; for a vector, its elements.
  std::vector<Index> shape{};  ///< Of a vector that a checkpoint gives several dimensions.

  std::string name_for(Index expert) const;
};

/// `experts` matrices of [rows, cols], each made of stacked parts that share their input. A vector is a row.
struct Parameter {
  std::string name;  ///< Ours, which keys saved training state: it must never change.
  Role role = Role::kNorm;
  int layer = kNoLayer;
  Index experts = 1;
  Index rows = 0;
  Index cols = 0;
  std::vector<Part> parts;
  std::string stacked_name{};  ///< For routed experts: the tensor in which a checkpoint may hold them all.
  int active_experts = 1;      ///< How many of them a token takes.
  bool is_trainable = true;    ///< A frozen parameter has no master, gradient or optimizer state.
  bool is_calibrated = false;  ///< Whether it is published under a `Rounding`, where its format is NVFP4.
  bool is_centred = false;     ///< Of a norm that multiplies by 1 + weight.

  bool is_vector() const { return role == Role::kNorm || role == Role::kBias || role == Role::kFilter; }
  /// Whether a recipe can quantize it.
  bool is_linear() const {
    return role == Role::kAttention || role == Role::kExpert || role == Role::kSharedExpert;
  }
  bool is_gate_up() const { return name.ends_with(".gate_up"); }
  /// The chance that a batch reads a given one of its experts, at even routing.
  double share_read(double tokens) const;
  Index size() const { return experts * rows * cols; }
  std::vector<Index> shape_of(const Part& part) const;
};

/// Whether a shell pattern matches any run of a name's whole components: "layers.3" and "down_proj" both name
/// "model.layers.3.mlp.down_proj.weight".
bool is_named_by(const std::string& tensor, const std::string& pattern);

/// An index into the table.
using ParameterId = int;
inline constexpr ParameterId kAbsent = -1;

struct LinearIds {
  ParameterId weight = kAbsent;
  ParameterId bias = kAbsent;
};

struct MlpIds {
  LinearIds gate_up;
  LinearIds down;

  explicit operator bool() const { return down.weight != kAbsent; }
};

/// Gated DeltaNet's, beside its layer's `qkv` and `output`.
struct DeltaIds {
  LinearIds gates;
  ParameterId filter = kAbsent;
  ParameterId log_rate = kAbsent;
  ParameterId step_bias = kAbsent;
  ParameterId norm = kAbsent;
};

struct LayerIds {
  ParameterId attention_norm = kAbsent;
  LinearIds qkv;
  ParameterId query_norm = kAbsent;
  ParameterId key_norm = kAbsent;
  ParameterId sinks = kAbsent;
  DeltaIds delta;
  LinearIds output;
  ParameterId attention_output_norm = kAbsent;
  ParameterId mlp_norm = kAbsent;
  ParameterId mlp_output_norm = kAbsent;
  LinearIds router;  ///< With a shared expert, its gate is one more row.
  MlpIds routed;
  MlpIds direct;  ///< The dense MLP, or the shared expert.
};

/// Where a low-rank adapter (LoRA) goes, and its size.
struct AdapterSpec {
  static constexpr int kEveryPart = -1;

  bool operator==(const AdapterSpec&) const = default;

  ParameterId weight = kAbsent;
  int part = kEveryPart;  ///< Of the weight: one of the checkpoint's modules, or all of them as one.
  int rank = 0;
  double alpha = 0;
};

/// It adds x * A^T * B * alpha / rank to its outputs. Both factors have rows of zeros up to a multiple of
/// `LowRank::kRankMultiple`, and those get no gradient.
struct Adapter : AdapterSpec {
  ParameterId a = kAbsent;
  ParameterId b = kAbsent;
  Index first_output = 0;
};

struct ParameterTable {
  /// With `specs`, the adapters' factors come last and are all that trains.
  explicit ParameterTable(const ModelConfig& config, std::span<const AdapterSpec> specs = {});

  const Parameter& operator[](ParameterId id) const { return all[id]; }
  /// Whether a forward pass multiplies by it: an untied embedding is only looked up.
  bool is_multiplied(ParameterId id) const {
    return id < base_size && !all[id].is_vector() && (id != embedding || id == head.weight);
  }
  ParameterId size() const { return static_cast<ParameterId>(all.size()); }
  /// All but the adapters' factors.
  std::span<const Parameter> base() const { return std::span(all).first(base_size); }
  std::span<const Adapter> adapters_of(ParameterId weight) const;

  std::vector<Parameter> all;
  ParameterId base_size = 0;
  std::vector<Adapter> adapters;  ///< In the order of their weights.
  ParameterId embedding = kAbsent;
  std::vector<LayerIds> layers;
  ParameterId final_norm = kAbsent;
  LinearIds head;  ///< The embedding, when they are tied.
};

}  // namespace halfbyte
