#pragma once

// The buffers of a forward and a backward pass, sized for the most rows that a batch may have.

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/arena.h"
#include "model/model.h"

namespace halfbyte {

/// The input of one or more linears. `quantized` has room if any of them wants it so.
struct LinearInput {
  Tensor plain;
  QuantizedRows quantized;
};

struct MlpActivations {
  Tensor gate_up;
  LinearInput hidden;
  Tensor output;
};

struct DeltaActivations {
  Tensor gates;
  Tensor convolved;
  Tensor errors;

  // The sampler's: the layer's columns of `Activations::states`...
  Tensor history;
  Tensor states;
  // ...and its own copies of `qkv` and `gates`, which last until drafts have been accepted.
  Tensor drafted_qkv;
  Tensor drafted_gates;
};

/// What a forward pass leaves behind.
enum class Keep : std::uint8_t {
  kNothing,      ///< The layers share one set of buffers.
  kLayerInputs,  ///< Backward runs each layer's forward again...
  kAttention,    ///< ...or all of it but attention, whose output spares the most time for its bytes.
  kOutputs,      ///< All but the inputs of the MLPs' products, which backward rebuilds from the rest.
  kEverything,
};

struct LayerActivations {
  Keep keep = Keep::kNothing;
  Tensor input;  ///< The residual stream as it enters the layer.
  LinearInput attention_input;
  Tensor qkv;
  Tensor queries;
  KvStore kv;
  Tensor log_sum;
  DeltaActivations delta;
  Tensor ungated;  ///< The heads' outputs, where a gate comes between them and `attended`.
  LinearInput attended;
  Tensor projected;

  Tensor middle;  ///< The residual stream after attention.
  LinearInput mlp_input;
  Tensor router_logits;
  Tensor forced;
  Tensor chosen;
  Tensor route_weights;
  Tensor shared_weight;
  Dispatch dispatch;
  MlpActivations routed;
  MlpActivations direct;
};

struct Activations {
  struct Sizes {
    Index rows = 0;
    Keep keep = Keep::kNothing;
    Index cache_slots = 0;  ///< Each layer's KV cache, for paged batches; 0 for packed ones.
    bool replay_routes = false;
    std::optional<int> only_layer{};  ///< With Keep::kEverything: no other layer has buffers.
    CacheLayout cache{};              ///< For paged batches, as is the next.
    Index draft_rows = 0;             ///< The most in a batch with drafts.
    /// With Keep::kLayerInputs, how many times a layer keeps more: kAttention for each in turn, and then
    /// kOutputs. The last layer needs neither, since backward finds the shared buffers as it left them.
    int upgrades = 0;

    Keep keep_of(int layer, int depth) const {
      if (keep != Keep::kLayerInputs || layer == depth - 1 || layer >= upgrades) return keep;
      return layer + depth - 1 < upgrades ? Keep::kOutputs : Keep::kAttention;
    }
  };

  Activations() = default;
  Activations(Arena& arena, const Model& model, const Sizes& wanted);

  Sizes sizes;
  std::vector<Tensor> rotaries;
  std::vector<LayerActivations> layers;
  Tensor output;         ///< The residual stream after the last layer.
  Tensor normed;         ///< The head's input.
  Tensor low_rank;       ///< Between the two products of one linear's adapters. Backward computes it again.
  Tensor normed_branch;  ///< A block's output after its own norm, until it joins the residual stream.
  Tensor states;         ///< F32: a row for each of the cache's states, with every DeltaNet layer's part.
};

struct MlpGradients {
  Tensor output;
  Tensor hidden;
  Tensor gate_up;
};

/// The gradients of one layer's activations, under the same names. Every layer reuses them.
struct LayerGradients {
  LayerGradients() = default;
  LayerGradients(Arena& arena, const Model& model, Index rows);

  Tensor branch;  ///< Of a block's output, where a multiplier or a norm comes after it.
  Tensor low_rank;
  Tensor attended;
  Tensor qkv;
  Tensor gated_qkv;  ///< For a first product that has gates among its outputs.
  Tensor delta_gates;
  Tensor delta_work;
  Tensor router_logits;
  Tensor route_weights;
  Tensor shared_weight;
  Tensor routed_input;  ///< For each sorted row.
  MlpGradients routed;
  MlpGradients direct;
  Tensor requantized_input;  ///< For a quantized backward: any one linear's input, and its output's gradient.
  Tensor requantized_output;
};

}  // namespace halfbyte
