#include "model/config.h"

#include <gtest/gtest.h>

#include "checkpoint/model_folder.h"
#include "engine/plan.h"
#include "support/refusal.h"
#include "support/shared_files.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

ModelConfig parse(const std::string& changes) {
  return ModelConfig::parse(tiny_config(changes), "config.json");
}

TEST(ConfigTest, PublishedConfigsGiveTheirModelsSizes) {
  const std::filesystem::path configs = shared_path("data/configs");
  HB_REQUIRE_SHARED(configs);
  for (const auto& [name, billions] : {std::pair{"Qwen3-30B-A3B", 30.5},
                                       {"Qwen3-30B-A3B-FP8", 30.5},
                                       {"Qwen3-0.6B", 0.6},
                                       {"Qwen3.5-27B", 26.9},
                                       {"Qwen3.5-35B-A3B", 34.7},
                                       {"Qwen3.6-35B-A3B-NVFP4", 34.7},
                                       {"gemma-3-4b-it-FP8-dynamic", 3.9},
                                       {"gpt-oss-20b", 20.9},
                                       {"Qwen1.5-MoE-A2.7B.finetune", 14.3}}) {
    Index size = 0;
    const ParameterTable table(read_model_config(configs / name));
    for (const Parameter& parameter : table.all) size += parameter.size();
    EXPECT_NEAR(static_cast<double>(size) / 1e9, billions, 0.05) << name;
  }
}

TEST(ConfigTest, TheGenerationConfigsEndTokensWinIfItHasAny) {
  ModelConfig config = parse(R"(, "eos_token_id": 5)");
  config.read_generation_config(R"({"top_k": 20})", "generation_config.json");
  EXPECT_EQ(config.end_tokens, Tokens{5});
  config.read_generation_config(R"({"eos_token_id": [6, 7]})", "generation_config.json");
  EXPECT_EQ(config.end_tokens, (Tokens{6, 7}));
}

TEST(ConfigTest, AWholeNumberMayBeWrittenAsAFloat) {
  EXPECT_EQ(parse(R"(, "eos_token_id": 5.0)").end_tokens, Tokens{5});
  EXPECT_EQ(parse(R"(, "eos_token_id": [6.0, 7])").end_tokens, (Tokens{6, 7}));
  EXPECT_TRUE(refuses("eos_token_id", [] { parse(R"(, "eos_token_id": 5.5)"); }));
}

TEST(ConfigTest, AWindowThatHidesNothingIsNone) {
  const auto window = [](const char* changes) { return parse(changes).attention_shape().window; };
  EXPECT_EQ(window(R"(, "use_sliding_window": false, "sliding_window": 8)"), 0);
  EXPECT_EQ(window(R"(, "use_sliding_window": true, "sliding_window": 256)"), 0);
  EXPECT_EQ(window(R"(, "use_sliding_window": true, "sliding_window": 255)"), 255);
}

TEST(ConfigTest, APlanForAGpuRefusesAShapeThatItsKernelsCannotRun) {
  const auto plan = [](const char* changes, bool is_gpu) {
    constexpr Index kRoom = Index{1} << 40;
    plan_memory({parse(changes), Recipe::named("bf16")}, {}, Purpose::kInference, {is_gpu, kRoom, kRoom}, 8);
  };
  EXPECT_NO_THROW(plan("", true));
  for (const auto& [name, changes] :
       {std::pair{"head_dim is 272", R"(, "head_dim": 272)"},
        {"head_dim is 24", R"(, "head_dim": 24)"},
        {"hidden_size is 36", R"(, "hidden_size": 36, "head_dim": 16)"},
        {"number of experts is 600", R"(, "num_experts": 600)"},
        {"experts' intermediate size is 12", R"(, "moe_intermediate_size": 12)"},
        {"vocab_size is 3000000", R"(, "vocab_size": 3000000)"}}) {
    EXPECT_TRUE(refuses(name, [&] { plan(changes, true); }));
    EXPECT_NO_THROW(plan(changes, false));
  }
}

TEST(ConfigTest, RefusesSizesBeyondItsLimits) {
  for (const char* key : {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "head_dim",
                          "num_experts", "moe_intermediate_size", "max_position_embeddings"}) {
    for (const char* value : {"-1", "2.5", "1e12", "\"8\""}) {
      EXPECT_TRUE(refuses(key, [&] { parse(concat(", \"", key, "\": ", value)); })) << value;
    }
  }
  EXPECT_TRUE(refuses("deeper than 64", [] { parse(R"(, "notes": )" + std::string(1'000'000, '[')); }));
}

}  // namespace
}  // namespace halfbyte::test
