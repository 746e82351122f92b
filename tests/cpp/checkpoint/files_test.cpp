// Safetensors files, model folders and run state.

#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "checkpoint/model_folder.h"
#include "checkpoint/recipe_file.h"
#include "checkpoint/run_state.h"
#include "engine/engine.h"
#include "support/refusal.h"
#include "support/scratch_folder.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

class FilesTest : public ::testing::Test {
 protected:
  static Engine random_engine(std::uint64_t seed) {
    return {Origin::random(ModelConfig::parse(tiny_config(), "config.json"), seed), tiny_settings(),
            Purpose::kTraining};
  }

  static std::vector<float> log_probs(Engine& engine) {
    return engine.score(std::array{Tokens{1}}, std::array{Tokens{2, 3, 4, 5}}, 1).front();
  }

  std::vector<float> saved_log_probs() const {
    Engine engine(Origin::in_folder(folder.path()), tiny_settings(), Purpose::kInference);
    return log_probs(engine);
  }

  void save_state(Engine& engine) const {
    write_model_description(folder.path(), engine.model());
    StateWriter writer;
    writer.start(folder.path(), engine.backend(), engine.optimizer().state(), {{"step", 3}});
    writer.is_done(true);
  }

  void replace(const std::string& file, const std::string& from, const std::string& to) const {
    std::string text = folder.read(file);
    folder.write(file, text.replace(text.find(from), from.size(), to));
  }

  SafetensorsFile open_with(const std::string& header, const std::string& body) const {
    const std::uint64_t length = header.size();
    folder.write("x", std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + body);
    return SafetensorsFile(folder.path() / "x");
  }

  void open_state() const { const SavedState state(folder.path()); }

  ScratchFolder folder;
};

TEST_F(FilesTest, WidensHalfPrecisionExactly) {
  const SafetensorsFile file = open_with(R"({"a": {"dtype": "F16", "shape": [4], "data_offsets": [0, 8]}})",
                                         {"\x01\x00\xFF\x7B\x00\xC1\x00\xFC", 8});
  std::vector<float> values(4);
  file.at("a").read_floats(0, values);
  EXPECT_EQ(values, (std::vector<float>{0x1p-24F, 65504, -2.5, -std::numeric_limits<float>::infinity()}));
}

TEST_F(FilesTest, RefusesAHeaderThatDoesNotFitItsFile) {
  for (const auto& [entry, words] :
       {std::pair{R"("shape": [4], "data_offsets": [6, 10])", "past the end"},
        {R"("shape": [4], "data_offsets": [8, 4])", "do not fit"},
        {R"("shape": [4], "data_offsets": [3, 7])", R"("a" and "b" overlap)"},
        {R"("shape": [-4], "data_offsets": [8, 4])", "-4"},
        {R"("shape": [4294967296, 4294967296], "data_offsets": [4, 4])", "impossible shape"}}) {
    const std::string header = concat(R"({"a": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]},)",
                                      R"("b": {"dtype": "U8", )", entry, "}}");
    EXPECT_TRUE(refuses(words, [&] { open_with(header, "12345678"); }));
  }
}

TEST_F(FilesTest, ASaveReplacesAnEarlierOneInAnyLayout) {
  for (std::uint64_t seed = 0;
       const Index shard_bytes : {kShardBytes, Index{20'000}, Index{30'000}, kShardBytes}) {
    Engine engine = random_engine(seed++);
    write_model_folder(folder.path(), engine.backend(), engine.model(),
                       std::bind_front(&Optimizer::stream_masters, &engine.optimizer()), shard_bytes);
    EXPECT_EQ(std::filesystem::exists(folder.path() / kIndexFile), shard_bytes < kShardBytes);
    EXPECT_EQ(saved_log_probs(), log_probs(engine));
  }
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 3);
}

TEST_F(FilesTest, AFolderRecordsItsRecipeUnderAVersion) {
  EXPECT_FALSE(read_recipe_file(folder.path()));
  write_recipe_file(folder.path(), {.keep_first_layers = 3});
  EXPECT_EQ(read_recipe_file(folder.path()).value_or(Recipe{}).keep_first_layers, 3);
  replace("halfbyte.json", R"("format_version": 1)", R"("format_version": 99)");
  EXPECT_TRUE(refuses("upgrade Halfbyte", [&] { read_recipe_file(folder.path()); }));
}

TEST_F(FilesTest, RunStateLoadsAsAModel) {
  Engine engine = random_engine(0);
  save_state(engine);
  EXPECT_EQ(SavedState(folder.path()).progress().at("step"), 3);
  EXPECT_EQ(saved_log_probs(), log_probs(engine));
}

TEST_F(FilesTest, DamagedRunStateIsRefused) {
  Engine engine = random_engine(0);
  save_state(engine);
  const std::string tensors = folder.read("state.safetensors");
  for (const std::size_t place : {tensors.size() / 2, tensors.size() - 1}) {
    std::string flipped = tensors;
    flipped[place] ^= 1;
    folder.write("state.safetensors", flipped);
    EXPECT_TRUE(refuses("state.safetensors is damaged", [&] { open_state(); }));
  }
  folder.write("state.safetensors", tensors.substr(0, tensors.size() - 1));
  EXPECT_TRUE(refuses("past the end", [&] { open_state(); }));
  replace("manifest.json", R"("step": 3)", R"("step": 4)");
  EXPECT_TRUE(refuses("manifest.json is damaged", [&] { open_state(); }));
}

TEST_F(FilesTest, RunStateOfALaterVersionAsksForAnUpgrade) {
  Engine engine = random_engine(0);
  save_state(engine);
  replace("manifest.json", R"("format_version": 1)", R"("format_version": 3)");
  EXPECT_TRUE(refuses("upgrade Halfbyte", [&] { open_state(); }));
}

TEST_F(FilesTest, RunStateOfAnotherModelChangesNothing) {
  Engine other(Origin::random(ModelConfig::parse(tiny_config(R"(, "num_experts": 4)"), "config.json"), 1),
               tiny_settings(), Purpose::kTraining);
  save_state(other);
  Engine engine = random_engine(0);
  const std::vector<float> before = log_probs(engine);
  EXPECT_TRUE(refuses("but this model needs", [&] {
    SavedState(folder.path()).restore(engine.backend(), engine.optimizer().state());
  }));
  engine.optimizer().publish_all();
  EXPECT_EQ(log_probs(engine), before);
}

}  // namespace
}  // namespace halfbyte::test
