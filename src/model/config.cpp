#include "model/config.h"

#include "backend/limits.h"
#include "model/family.h"

namespace halfbyte {

ModelConfig ModelConfig::parse(const std::string& text, const std::string& origin) {
  const ConfigFields fields(parse_json_object(text, origin), origin);
  // An end token beyond the vocabulary is never drawn, and is common in small test models.
  const bool is_nested = !fields.has("eos_token_id") && fields.has("text_config");
  return {read_spec(fields),
          (is_nested ? fields.section("text_config") : fields).indices("eos_token_id", kMaxVocabulary), text};
}

void ModelConfig::read_generation_config(const std::string& text, const std::string& origin) {
  const ConfigFields fields(parse_json_object(text, origin), origin);
  generation_source = text;
  if (fields.has("eos_token_id")) end_tokens = fields.indices("eos_token_id", kMaxVocabulary);
}

void ModelConfig::check_tokens(std::span<const Token> tokens, const std::string& name) const {
  for (const Token token : tokens) {
    require(token >= 0 && token < vocabulary, name, " has the token id ", token,
            ", but the model's ids run from 0 to ", vocabulary - 1);
  }
}

std::string ModelConfig::obstacle_to_int8() const {
  const AttentionShape& shape = attention_shape();
  if (shape.head_dim % int8::kBlock != 0)
    return concat("the model's head_dim is ", shape.head_dim, ", which INT8's blocks of ", int8::kBlock,
                  " do not divide");
  if (shape.head_dim > gpu::kNarrowHeadDim)
    return concat("the model's head_dim is ", shape.head_dim, ", and INT8 takes up to ", gpu::kNarrowHeadDim);
  const auto is_unusual = [](const LayerSpec& layer) {
    return layer.attention.is_gated || layer.attention.has_sinks;
  };
  if (shape.window > 0 || has_centred_norms || std::ranges::any_of(layers, is_unusual))
    return "INT8 keys and values are not supported with a sliding window, or for Qwen3.5, Gemma 3 or gpt-oss";
  return {};
}

void ModelConfig::check_gpu_shapes() const {
  const auto check = [](const char* name, int value, int most, int multiple = 1) {
    require(value <= most && value % multiple == 0, "the model's ", name, " is ", value,
            ", and the GPU takes ", multiple > 1 ? concat("multiples of ", multiple, " ") : "", "up to ",
            most, "; use --device cpu");
  };
  check("vocab_size", vocabulary, gpu::kMaxVocabulary);
  check("hidden_size", hidden, gpu::kMaxWidth, gpu::kWidthMultiple);
  for (const LayerSpec& layer : layers) {
    check("head_dim", layer.attention.shape.head_dim, gpu::kMaxHeadDim, gpu::kHeadDimMultiple);
    check("linear_key_head_dim", layer.delta.key_dim, gpu::kNarrowHeadDim, gpu::kWidthMultiple);
    check("linear_value_head_dim", layer.delta.value_dim, gpu::kNarrowHeadDim, gpu::kWidthMultiple);
    check("linear_conv_kernel_dim", layer.delta.taps, gpu::kMaxTaps);
    check("width of all heads", layer.attended_width(), gpu::kMaxWidth);
    check("number of experts", layer.mlp.experts, gpu::kMaxExperts);
    check("experts' intermediate size", layer.mlp.expert_width, gpu::kMaxWidth, gpu::kWidthMultiple);
    check("MLP's intermediate size", layer.mlp.width, gpu::kMaxWidth, gpu::kWidthMultiple);
  }
}

}  // namespace halfbyte
