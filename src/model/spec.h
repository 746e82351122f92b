#pragma once

// A model's architecture, as its family reads it from a config. The rest of the engine knows no family.

#include <string>
#include <utility>
#include <vector>

#include "backend/batch.h"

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
};

/// A pre-norm decoder layer. A model's layers share their buffers and their attention schedule, so they must
/// agree in their heads' number and size and, where they have experts, in `experts` and `top_k`.
struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;
  float norm_epsilon = 0;
  float residual_multiplier = 1;  ///< Of each block's output, as it joins the residual stream.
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
  std::string mlp_norm = "post_attention_layernorm";
  MlpNames mlp = MlpNames::within("mlp");
  std::string router = "mlp.gate";
  MlpNames expert = MlpNames::within("mlp.experts.{}");  ///< "{}" is the expert's number.
  MlpNames shared_expert = MlpNames::within("mlp.shared_expert");
  std::string shared_expert_gate = "mlp.shared_expert_gate";

  // The tensors, not modules, that hold all of a layer's experts at once, as [experts, outputs, inputs].
  std::string stacked_gate_up = "mlp.experts.gate_up_proj";
  std::string stacked_down = "mlp.experts.down_proj";
  bool saves_stacked = false;  ///< Whether transformers reads this family's experts only so.

  /// Other spellings that a checkpoint may use: a part of a tensor's name, and what it stands for.
  std::vector<std::pair<std::string, std::string>> aliases;
};

struct ModelSpec {
  int depth() const { return static_cast<int>(layers.size()); }
  /// What a batch is staged for.
  const AttentionShape& attention_shape() const { return layers.front().attention.shape; }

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
  float embedding_multiplier = 1;
  float final_norm_epsilon = 0;
  float logit_multiplier = 1;
  float initializer_range = 0;
  std::vector<RotarySpec> rotaries;
  std::vector<LayerSpec> layers;
  TensorNames names;
};

}  // namespace halfbyte
