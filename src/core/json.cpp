#include "core/json.h"

#include "core/check.h"
#include "core/file.h"

namespace halfbyte {
namespace {

/// Copying and printing a JSON value recurse, so depth is bounded before anything is built.
int nesting_depth(std::string_view text) {
  int depth = 0;
  int deepest = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char character = text[i];
    if (character == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (character == '\\') ++i;
    } else if (character == '{' || character == '[') {
      deepest = std::max(deepest, ++depth);
    } else if (character == '}' || character == ']') {
      --depth;
    }
  }
  return deepest;
}

}  // namespace

Json parse_json_object(std::string_view text, const std::string& origin) {
  require(text.size() <= kMaxJsonBytes, origin, ": JSON of ", text.size(), " bytes is over the limit of ",
          kMaxJsonBytes);
  require(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"), origin,
          ": the file is UTF-16; save it as UTF-8");
  require(nesting_depth(text) <= kMaxJsonDepth, origin, ": JSON nests deeper than ", kMaxJsonDepth,
          " levels");
  Json value;
  try {
    value = Json::parse(text);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    refuse(origin, ": not valid JSON:", what.substr(what.find(']') + 1, 200));
  }
  require(value.is_object(), origin, ": expected a JSON object, found ", value.type_name());
  return value;
}

Json read_json_object(const std::filesystem::path& path) {
  return parse_json_object(read_text(path, kMaxJsonBytes), path.string());
}

std::string show(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace halfbyte
