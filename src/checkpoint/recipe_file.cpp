#include "checkpoint/recipe_file.h"

#include "core/check.h"
#include "core/file.h"

namespace halfbyte {
namespace {

constexpr const char* kName = "halfbyte.json";
/// Version 2 adds calibration, the KV cache's format and 8-bit modules. A recipe with none is written as
/// version 1.
constexpr int kRecipeVersion = 2;

}  // namespace

void write_recipe_file(const std::filesystem::path& folder, const Recipe& recipe) {
  const bool is_first =
      recipe.calibration_tokens == 0 && recipe.kv_format == KvFormat::kBf16 && recipe.eight_bit.empty();
  Json document = {{"format_version", is_first ? 1 : kRecipeVersion},
                   {"recipe", Json::parse(Settings{.recipe = recipe}.to_json())["recipe"]}};
  if (is_first) {
    for (const char* key : {"calibration_tokens", "kv_format", "eight_bit"}) document["recipe"].erase(key);
  }
  write_text(folder / kName, document.dump(2) + "\n");
}

std::optional<Recipe> read_recipe_file(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kName;
  if (!std::filesystem::exists(path)) return std::nullopt;
  Json document = read_json_object(path);
  check_format_version(document, kRecipeVersion, path);
  try {
    return Settings::from_json(Json{{"recipe", document["recipe"]}}.dump()).recipe;
  } catch (const InputError& error) {
    refuse(path.string(), ": ", error.what());
  }
}

void check_format_version(const Json& document, int newest, const std::filesystem::path& path) {
  const Json version = document.value("format_version", Json());
  require(version.is_number_integer() && version >= 1, path.string(), " has no valid format_version");
  require(version <= newest, path.string(), " has format version ", show(version),
          ", and this release reads up to ", newest, "; upgrade Halfbyte");
}

}  // namespace halfbyte
