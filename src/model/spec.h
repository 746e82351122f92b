#pragma once

// A model's architecture, as its family reads it from a config. The rest of the engine knows no family.

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "backend/delta_ops.h"
#include "backend/forward_ops.h"

namespace halfbyte {

/// Rotary position embedding (RoPE).
struct RotarySpec {
  std::vector<float> frequencies;
  float gain = 1;
};

struct AttentionSpec {
  AttentionShape shape{};
  int rotary = 0;  ///< Which of the model's `rotaries`.
  bool qkv_bias = false;
  bool output_bias = false;
  bool head_norms = false;  ///< RMSNorm on each query and key head (QK-norm).
  bool is_gated = false;    ///< The query projection also gives a sigmoid gate for each output.
  bool has_sinks = false;
};

/// A SwiGLU MLP, or a mixture of them (MoE).
struct MlpSpec {
  bool is_sparse() const { return experts > 0; }
  bool has_shared_expert() const { return is_sparse() && width > 0; }
  /// A shared expert's gate is one more logit.
  int router_width() const { return experts + (has_shared_expert() ? 1 : 0); }

  int width = 0;  ///< Of the MLP that every token takes: the dense one, or the shared expert. 0 for none.
  int experts = 0;
  int top_k = 0;
  int expert_width = 0;
  bool renormalize = false;  ///< Routing weights are a softmax over the chosen experts, not over all.
  bool has_biases = false;   ///< On the router and the routed experts.
  Gating gating{};
};

/// A pre-norm decoder layer. A model's layers share their buffers and their attention schedule, so they must
/// agree in their heads' number and size and, where they have them, in their window, their `delta`, and
/// `experts` and `top_k`.
struct LayerSpec {
  /// The outputs of the first block's first product, and the inputs of its last.
  int projected_width() const {
    if (delta) return delta.qkv_width() + delta.value_width();
    return attention.shape.qkv_width() + (attention.is_gated ? attention.shape.query_width() : 0);
  }
  int attended_width() const { return delta ? delta.value_width() : attention.shape.query_width(); }

  AttentionSpec attention;
  MlpSpec mlp;
  float norm_epsilon = 0;
  float residual_multiplier = 1;  ///< Of each block's output, as it joins the residual stream.
  bool has_output_norms = false;  ///< On the output of attention, and on that of a dense MLP.
  DeltaShape delta{};             ///< If there is one, Gated DeltaNet takes the place of attention.
};

/// The modules of a gated MLP.
struct MlpNames {
  static MlpNames within(const std::string& module, const char* gate = "gate_proj",
                         const char* up = "up_proj", const char* down = "down_proj") {
    return {module + "." + gate, module + "." + up, module + "." + down};
  }

  std::string gate;
  std::string up;
  std::string down;
};

/// What a checkpoint calls each module; a layer's come after "<layers>.<number>.". The defaults are Llama's
/// and Qwen's.
struct TensorNames {
  std::string embedding = "model.embed_tokens";
  std::string layers = "model.layers";
  std::string final_norm = "model.norm";
  std::string head = "lm_head";

  std::string attention_norm = "input_layernorm";
  std::string query = "self_attn.q_proj";
  std::string key = "self_attn.k_proj";
  std::string value = "self_attn.v_proj";
  std::string query_norm = "self_attn.q_norm";
  std::string key_norm = "self_attn.k_norm";
  std::string output = "self_attn.o_proj";
  std::string sinks = "self_attn.sinks";
  std::string delta_net = "linear_attn";
  std::string attention_output_norm = "post_attention_layernorm";
  std::string mlp_output_norm = "post_feedforward_layernorm";
  std::string mlp_norm = "post_attention_layernorm";
  MlpNames mlp = MlpNames::within("mlp");
  std::string router = "mlp.gate";
  MlpNames expert = MlpNames::within("mlp.experts.{}");  ///< "{}" is the expert's number.
  MlpNames shared_expert = MlpNames::within("mlp.shared_expert");
  std::string shared_expert_gate = "mlp.shared_expert_gate";

  // The tensors, not modules, that hold all of a layer's experts at once, as [experts, outputs, inputs].
  std::string stacked_gate_up = "mlp.experts.gate_up_proj";
  std::string stacked_down = "mlp.experts.down_proj";
  bool saves_stacked = false;      ///< Whether transformers reads this family's experts only so.
  bool stacks_transposed = false;  ///< Those tensors are [experts, inputs, outputs] instead.

  /// Other spellings that a checkpoint may use: a part of a tensor's name, and what it stands for.
  std::vector<std::pair<std::string, std::string>> aliases;
  /// The same for spellings that are not transformers' own in memory, as those are.
  std::vector<std::pair<std::string, std::string>> rare_aliases;
  /// How the names start of tensors that play no part here, and that a saved model takes over as they are.
  std::vector<std::string> carried;
};

struct ModelSpec {
  int depth() const { return static_cast<int>(layers.size()); }
  /// What a batch is staged for.
  const AttentionShape& attention_shape() const {
    const auto window = [](const LayerSpec& layer) { return layer.attention.shape.window; };
    return std::ranges::max_element(layers, {}, window)->attention.shape;
  }
  float norm_offset() const { return has_centred_norms ? 1 : kNoOffset; }

  /// The multiply-adds of each of attention's two products, for a token that has `context` before it.
  double attention_work(double context) const {
    double work = 0;
    for (const LayerSpec& layer : layers) {
      const AttentionShape& shape = layer.attention.shape;
      if (!layer.delta)
        work += shape.query_width() * (shape.window > 0 ? std::min<double>(context, shape.window) : context);
    }
    return work;
  }

  /// The length of one token's entry in `Rollout::routes`; 0 for a dense model.
  int routes_per_token() const {
    int routes = 0;
    for (const LayerSpec& layer : layers) routes += layer.mlp.top_k;
    return routes;
  }

  int vocabulary = 0;
  int hidden = 0;
  int max_positions = 0;
  bool tied_head = false;
  bool has_centred_norms = false;  ///< Norms multiply by 1 + weight, but for DeltaNet's own.
  float embedding_multiplier = 1;
  float final_norm_epsilon = 0;
  float logit_multiplier = 1;
  float initializer_range = 0;
  std::vector<RotarySpec> rotaries;
  std::vector<LayerSpec> layers;
  TensorNames names;
};

}  // namespace halfbyte
