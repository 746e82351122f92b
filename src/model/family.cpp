#include "model/family.h"

#include <algorithm>
#include <set>

#include "model/rotary.h"

namespace halfbyte {
namespace {

constexpr int kMaxTopK = 32;

constinit const Family* first_family = nullptr;

const Family* find_family(const std::string& type) {
  const Family* family = first_family;
  while (family != nullptr && type != family->model_type) family = family->next;
  return family;
}

std::string supported_types() {
  std::set<std::string> types;
  for (const Family* family = first_family; family != nullptr; family = family->next)
    types.insert(family->model_type);
  std::string text;
  for (const std::string& type : types) text += (text.empty() ? "" : ", ") + type;
  return text;
}

void refuse_unsupported(const ConfigFields& fields) {
  const std::string activation = fields.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") fields.reject("hidden_act", "only silu is supported");
  if (fields.flag("mlp_bias", false)) fields.reject("mlp_bias", "MLPs with biases are not supported");
  if (!fields.flag("is_causal", true)) fields.reject("is_causal", "only causal attention is supported");
  if (const char* key = "dual_chunk_attention_config"; fields.has(key)) {
    fields.reject(key, "that is not supported; remove it to run with plain attention");
  }
}

AttentionShape read_heads(const ConfigFields& fields, const DecoderDefaults& defaults, int hidden) {
  AttentionShape shape;
  shape.heads = fields.integer("num_attention_heads", 1, kMaxHeads);
  const bool ungrouped = defaults.kv_heads == 0 || fields.is_null("num_key_value_heads");
  shape.kv_heads =
      fields.integer("num_key_value_heads", 1, kMaxHeads, ungrouped ? shape.heads : defaults.kv_heads);
  require(shape.heads % shape.kv_heads == 0, fields.origin(), ": \"num_key_value_heads\" is ", shape.kv_heads,
          "; it must divide \"num_attention_heads\", ", shape.heads);
  shape.head_dim = fields.integer("head_dim", 2, kMaxHeadDim,
                                  defaults.head_dim != 0 ? defaults.head_dim : hidden / shape.heads);
  require(shape.head_dim >= 2 && shape.head_dim <= kMaxHeadDim && shape.head_dim % 2 == 0, fields.origin(),
          ": \"head_dim\" comes to ", shape.head_dim, "; it must be even, and at most ", kMaxHeadDim);
  return shape;
}

ModelSpec read_whole(const Family& family, const ConfigFields& fields) {
  ModelSpec spec = family.read(fields);
  for (LayerSpec& layer : spec.layers) {
    if (!layer.mlp.is_sparse() && layer.mlp.width == 0)
      layer.mlp.width = fields.integer("intermediate_size", 1, kMaxWidth);
  }
  return spec;
}

}  // namespace

Family::Family(const char* type, const char* architecture_name, Reader* reader) noexcept
    : model_type(type),
      architecture(architecture_name),
      read(reader),
      next(std::exchange(first_family, this)) {}

const Family& Family::named(const std::string& type) {
  const Family* family = find_family(type);
  if (family == nullptr) throw std::logic_error("there is no family " + type);
  return *family;
}

ModelSpec read_spec(const ConfigFields& fields) {
  const Family* family = find_family(fields.text("model_type"));
  if (family == nullptr) fields.reject("model_type", "the supported ones are " + supported_types());
  if (fields.has("architectures")) {
    const Json& names = fields.at("architectures");
    if (!names.empty() && std::find(names.begin(), names.end(), Json(family->architecture)) == names.end()) {
      fields.reject("architectures", concat("only ", family->architecture, " is supported for this type"));
    }
  }
  return read_whole(*family, fields);
}

ModelSpec read_decoder(const ConfigFields& fields, const DecoderDefaults& defaults) {
  refuse_unsupported(fields);
  ModelSpec spec;
  spec.vocabulary = fields.integer("vocab_size", 1, kMaxVocabulary);
  spec.hidden = fields.integer("hidden_size", 1, kMaxWidth);
  const int depth = fields.integer("num_hidden_layers", 1, kMaxLayers);
  spec.max_positions = fields.integer("max_position_embeddings", 2, kMaxPositions, defaults.max_positions);
  spec.tied_head = fields.flag("tie_word_embeddings", false);
  spec.final_norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", defaults.norm_epsilon));
  spec.initializer_range = static_cast<float>(fields.positive("initializer_range", 0.02));
  const AttentionShape shape = read_heads(fields, defaults, spec.hidden);
  spec.rotaries = {read_rotary(fields, shape.head_dim, defaults, spec.max_positions)};
  spec.layers.assign(depth, {.attention = {shape}, .mlp = {}, .norm_epsilon = spec.final_norm_epsilon});
  return spec;
}

void read_attention_bias(const ConfigFields& fields, ModelSpec& spec) {
  for (LayerSpec& layer : spec.layers) {
    layer.attention.qkv_bias = layer.attention.output_bias = fields.flag("attention_bias", false);
  }
}

MlpSpec read_experts(const ConfigFields& fields, const char* width_key) {
  const int experts =
      fields.integer(fields.has("num_local_experts") ? "num_local_experts" : "num_experts", 0, kMaxExperts);
  if (experts == 0) return {};
  return {.experts = experts,
          .top_k = fields.integer("num_experts_per_tok", 1, std::min(experts, kMaxTopK)),
          .expert_width = fields.integer(width_key, 1, kMaxWidth)};
}

std::vector<bool> read_layer_types(const ConfigFields& fields, const ModelSpec& spec, const char* other,
                                   const std::function<bool(int layer)>& by_default) {
  std::vector<bool> is_other;
  if (!fields.has("layer_types")) {
    for (int layer = 0; layer < spec.depth(); ++layer) is_other.push_back(by_default(layer));
    return is_other;
  }
  const Json& types = fields.at("layer_types");
  if (!types.is_array()) fields.reject("layer_types", "expected a list");
  for (const Json& type : types) {
    require(type == kFullAttention || type == other, fields.origin(), ": \"layer_types\" has ", show(type),
            "; this family has only \"", kFullAttention, "\" and \"", other, "\"");
    is_other.push_back(type == other);
  }
  require(std::ssize(is_other) >= spec.depth(), fields.origin(), ": \"layer_types\" has ", is_other.size(),
          " entries, for ", spec.depth(), " layers");
  is_other.resize(spec.depth());
  return is_other;
}

void read_window(const ConfigFields& fields, int default_window, const std::vector<bool>& slide,
                 ModelSpec& spec) {
  if (fields.is_null("sliding_window")) {
    require(std::ranges::count(slide, true) == 0, fields.origin(), ": some layers are of the type \"",
            kSlidingAttention, "\", but \"sliding_window\" is null");
    return;
  }
  if (!slide.empty() && std::ranges::count(slide, true) == 0) return;
  const int window = fields.integer("sliding_window", 1, 1 << 30, default_window);
  for (int layer = 0; layer < spec.depth() && window < spec.max_positions; ++layer) {
    if (slide.empty() || slide[layer]) spec.layers[layer].attention.shape.window = window;
  }
}

ModelSpec read_text_model(const ConfigFields& fields, const std::string& type, const std::string& module) {
  ModelSpec spec = read_whole(Family::named(type), fields.section("text_config"));
  spec.tied_head = fields.flag("tie_word_embeddings", spec.tied_head);
  spec.names.embedding = module + ".embed_tokens";
  spec.names.layers = module + ".layers";
  spec.names.final_norm = module + ".norm";
  return spec;
}

}  // namespace halfbyte
