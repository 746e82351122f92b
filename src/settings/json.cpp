#include "core/json.h"

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/check.h"
#include "settings/checks.h"
#include "settings/choice.h"

namespace halfbyte {
namespace {

constexpr double kAdapterLearningRate = 2e-5;

void expect(bool matches, std::string_view key, const Json& value, const char* kind) {
  if (!matches) refuse(key, " is ", show(value), "; it must be ", kind);
}

void read(std::string_view key, const Json& json, bool& value) {
  expect(json.is_boolean(), key, json, "true or false");
  value = json.get<bool>();
}

void read(std::string_view key, const Json& json, std::string& value) {
  expect(json.is_string(), key, json, "a string");
  value = json.get<std::string>();
}

void read(std::string_view key, const Json& json, std::vector<std::string>& values) {
  expect(json.is_array() || json.is_string(), key, json, "a list of strings");
  values.clear();
  for (const Json& item : json) read(key, item, values.emplace_back());
}

template <typename Enum>
  requires std::is_enum_v<Enum>
void read(std::string_view key, const Json& json, Enum& value) {
  value = choose<Enum>(key, json.is_string() ? json.get<std::string>() : show(json));
}

template <typename Number>
void read(std::string_view key, const Json& json, Number& value, Range range) {
  expect(json.is_number(), key, json, "a number");
  const auto wide = json.get<double>();
  check_range(key, wide, range);
  if (std::is_integral_v<Number> && !json.is_number_integer()) {
    expect(wide == std::floor(wide) && std::abs(wide) < 0x1p53, key, json, "a whole number");
  }
  value = json.get<Number>();
}

void read(std::string_view key, const Json& json, std::vector<std::int32_t>& values) {
  expect(json.is_array() || json.is_number(), key, json, "a list of whole numbers");
  values.clear();
  for (const Json& item : json) read(key, item, values.emplace_back(), kCount);
}

/// {"section": {"key": value}} as {"section.key": value}.
Json flatten(const Json& sections) {
  Json flat = Json::object();
  for (const auto& [section, fields] : sections.items()) {
    expect(fields.is_object(), section, fields, "a section of settings");
    for (const auto& [key, value] : fields.items()) flat[concat(section, ".", key)] = value;
  }
  return flat;
}

}  // namespace

Settings Settings::from_json(std::string_view text) {
  Json given = flatten(parse_json_object(text, "the settings"));
  Settings settings;
  std::vector<std::string_view> keys;
  const auto take = [&](std::string_view key, auto& value, auto... range) {
    keys.push_back(key);
    if (const auto found = given.find(key); found != given.end()) {
      read(key, *found, value, range...);
      given.erase(found);
    }
  };
  take("recipe.preset", settings.recipe.preset);
  take("algorithm.preset", settings.algorithm.preset);
  settings.recipe = Recipe::named(settings.recipe.preset);
  settings.algorithm = Algorithm::named(settings.algorithm.preset);
  for_each_lora_field(settings.lora, take);
  if (settings.lora.is_on()) settings.optimizer.lr = kAdapterLearningRate;
  for_each_field(settings, take);
  if (!given.empty()) {
    const std::string& key = given.begin().key();
    const std::optional<std::string_view> near = nearest(key, keys);
    refuse("unknown setting ", show(key), near ? concat("; did you mean ", *near, "?") : "");
  }
  settings.check();
  return settings;
}

std::string Settings::to_json() const {
  nlohmann::ordered_json sections;
  for_each_field(*this, [&]<typename Value>(std::string_view key, const Value& value, auto... /*range*/) {
    const std::size_t dot = key.find('.');
    auto& slot = sections[std::string(key.substr(0, dot))][std::string(key.substr(dot + 1))];
    if constexpr (std::is_enum_v<Value>) {
      slot = name_of(value);
    } else {
      slot = value;
    }
  });
  return sections.dump();
}

}  // namespace halfbyte
