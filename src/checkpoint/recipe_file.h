#pragma once

// halfbyte.json, in which a model folder records the recipe that it was trained under.

#include <filesystem>
#include <optional>

#include "core/json.h"
#include "halfbyte/settings.h"

namespace halfbyte {

inline constexpr const char* kRecipeFile = "halfbyte.json";

/// An adapter's folder has one more section, which adapter_record.h describes.
void write_recipe_file(const std::filesystem::path& folder, const Recipe& recipe, const Json& adapter = {});
std::optional<Recipe> read_recipe_file(const std::filesystem::path& folder);
/// Null if there is none.
Json read_adapter_section(const std::filesystem::path& folder);

/// Refuses a stored document whose "format_version" is not from 1 to `newest`.
void check_format_version(const Json& document, int newest, const std::filesystem::path& path);

}  // namespace halfbyte
