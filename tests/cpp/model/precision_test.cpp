#include "model/model.h"

#include <gtest/gtest.h>

#include <set>

#include "formats/format.h"
#include "support/refusal.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

using Names = std::set<std::string>;

Names quantized(const Recipe& recipe, const std::string& changes = "") {
  const Model model(ModelConfig::parse(tiny_config(changes), "config.json"), recipe);
  Names names;
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    if (is_quantized(model.precision.format(id))) names.insert(model.parameters[id].name);
  }
  return names;
}

Names experts_of_layers(int first, int end) {
  Names names;
  for (int layer = first; layer < end; ++layer) {
    names.insert({concat("layers.", layer, ".experts.gate_up"), concat("layers.", layer, ".experts.down")});
  }
  return names;
}

std::string layers(int count) { return concat(R"(, "num_hidden_layers": )", count); }

TEST(PrecisionTest, KeepsTheLastFifteenPercentRoundedToNearestWithHalvesUp) {
  for (const auto& [count, kept] : {std::pair{48, 7}, {94, 14}, {3, 0}, {4, 1}, {10, 2}, {30, 5}, {50, 8}}) {
    EXPECT_EQ(quantized({}, layers(count)), experts_of_layers(0, count - kept)) << count << " layers";
  }
}

TEST(PrecisionTest, CountsOfLayersOverrideTheFraction) {
  EXPECT_EQ(quantized({.keep_first_layers = 2, .keep_last_layers = 0}, layers(10)), experts_of_layers(2, 10));
  EXPECT_EQ(quantized({.keep_last_layers = 99}), Names{});
}

TEST(PrecisionTest, ThePresetsQuantizeWhatTheySay) {
  EXPECT_EQ(quantized(Recipe::named("mxfp8"), layers(10)), experts_of_layers(0, 8));
  EXPECT_EQ(quantized(Recipe::named("bf16")), Names{});
  EXPECT_EQ(quantized(Recipe::named("fp32")), Names{});
  const Names baseline = quantized(Recipe::named("nvfp4-baseline"), layers(10));
  EXPECT_EQ(baseline.size(), 40);
  EXPECT_TRUE(baseline.contains("layers.9.shared.down"));
}

TEST(PrecisionTest, ADenseMlpCountsAsAnExpertAndAttentionIsOptional) {
  EXPECT_EQ(quantized({.quantize_attention = true}, layers(1) + R"(, "mlp_only_layers": [0])"),
            (Names{"layers.0.mlp.gate_up", "layers.0.mlp.down", "layers.0.qkv", "layers.0.output"}));
}

TEST(PrecisionTest, PatternsMatchWholeComponents) {
  Names expected = experts_of_layers(2, 12);
  expected.merge(experts_of_layers(0, 1));
  for (const char* pattern : {"layers.1", "model.layers.1.", "*.1.mlp.experts.*"}) {
    EXPECT_EQ(quantized({.keep_last_layers = 0, .keep = {pattern}}, layers(12)), expected) << pattern;
  }
  EXPECT_EQ(quantized({.keep = {"down_proj"}}),
            (Names{"layers.0.experts.gate_up", "layers.1.experts.gate_up"}));
}

TEST(PrecisionTest, RefusesWhatItCannotDo) {
  EXPECT_TRUE(refuses("\"layers.7\" matches no tensor", [] { quantized({.keep = {"layers.7"}}); }));
  EXPECT_TRUE(refuses("keep both or neither", [] { quantized({.keep = {"up_proj"}}); }));
  EXPECT_TRUE(refuses("keep both or neither", [] { quantized({.keep = {"experts.1"}}); }));
  EXPECT_TRUE(refuses("down_proj.weight has 48 inputs",
                      [] { quantized(Recipe::named("mxfp8"), R"(, "moe_intermediate_size": 48)"); }));
}

}  // namespace
}  // namespace halfbyte::test
