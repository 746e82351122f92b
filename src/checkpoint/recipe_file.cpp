#include "checkpoint/recipe_file.h"

#include "core/check.h"
#include "core/file.h"

namespace halfbyte {
namespace {

/// Version 2 adds calibration, the KV cache's format and 8-bit modules, and version 3 adapters. A folder is
/// written as the oldest version that holds it.
constexpr int kRecipeVersion = 3;

Json read_recipe_document(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) return {};
  Json document = read_json_object(path);
  check_format_version(document, kRecipeVersion, path);
  return document;
}

}  // namespace

void write_recipe_file(const std::filesystem::path& folder, const Recipe& recipe, const Json& adapter) {
  Json document = {{"format_version", 2},
                   {"recipe", Json::parse(Settings{.recipe = recipe}.to_json())["recipe"]}};
  if (!adapter.is_null()) {
    document["format_version"] = 3;
    document["adapter"] = adapter;
  } else if (recipe.calibration_tokens == 0 && recipe.kv_format == KvFormat::kBf16 &&
             recipe.eight_bit.empty()) {
    document["format_version"] = 1;
    for (const char* key : {"calibration_tokens", "kv_format", "eight_bit"}) document["recipe"].erase(key);
  }
  write_text(folder / kRecipeFile, document.dump(2) + "\n");
}

Json read_adapter_section(const std::filesystem::path& folder) {
  return read_recipe_document(folder / kRecipeFile)["adapter"];
}

std::optional<Recipe> read_recipe_file(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kRecipeFile;
  Json document = read_recipe_document(path);
  if (document.is_null()) return std::nullopt;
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
