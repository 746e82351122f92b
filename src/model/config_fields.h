#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>

#include "core/check.h"
#include "core/json.h"

namespace halfbyte {

/// Typed access to a config's fields, with errors that name them. A null field counts as absent.
class ConfigFields {
 public:
  ConfigFields(Json object, std::string origin) : object_(std::move(object)), origin_(std::move(origin)) {}

  const std::string& origin() const { return origin_; }
  const Json& object() const { return object_; }
  bool has(const char* key) const { return object_.contains(key) && !object_[key].is_null(); }
  bool is_null(const char* key) const { return object_.contains(key) && object_[key].is_null(); }
  const Json& at(const char* key) const {
    require(has(key), origin_, ": \"", key, "\" is missing");
    return object_[key];
  }

  [[noreturn]] void reject(const char* key, const std::string& expectation) const {
    refuse(origin_, ": \"", key, "\" is ", show(at(key)), "; ", expectation);
  }

  int integer(const char* key, int least, int most, std::optional<int> fallback = {}) const {
    if (!has(key) && fallback) return *fallback;
    const Json& value = at(key);
    if (!is_whole(value, least, most)) {
      reject(key, concat("expected a whole number from ", least, " to ", most));
    }
    return value.get<int>();
  }

  double positive(const char* key, std::optional<double> fallback = {}) const {
    constexpr double kMost = 1e30;
    if (!has(key) && fallback) return *fallback;
    const Json& value = at(key);
    if (!value.is_number() || value.get<double>() < 1 / kMost || value.get<double>() > kMost) {
      reject(key, "expected a positive number");
    }
    return value.get<double>();
  }

  bool flag(const char* key, bool fallback) const {
    if (!has(key)) return fallback;
    if (!at(key).is_boolean()) reject(key, "expected true or false");
    return at(key).get<bool>();
  }

  std::string text(const char* key, const std::optional<std::string>& fallback = {}) const {
    if (!has(key) && fallback) return *fallback;
    if (!at(key).is_string()) reject(key, "expected a string");
    return at(key).get<std::string>();
  }

  /// One integer or a list of them, each in [0, limit); empty if absent.
  std::vector<int> indices(const char* key, int limit) const {
    std::vector<int> values;
    if (!has(key)) return values;
    for (const Json& value : at(key).is_array() ? at(key) : Json::array({at(key)})) {
      if (!is_whole(value, 0, limit - 1)) {
        reject(key, concat("expected whole numbers from 0 to ", limit - 1));
      }
      values.push_back(value.get<int>());
    }
    return values;
  }

  ConfigFields section(const char* key) const {
    if (!at(key).is_object()) reject(key, "expected an object");
    return {at(key), concat(origin_, ", in \"", key, "\"")};
  }

  /// With the fields of `defaults` where it does not mention them.
  ConfigFields with_defaults(Json defaults) const {
    defaults.update(object_);
    return {std::move(defaults), origin_};
  }

  ConfigFields without(std::initializer_list<const char*> keys) const {
    ConfigFields rest = *this;
    for (const char* key : keys) rest.object_.erase(key);
    return rest;
  }

 private:
  /// Some tools write every number as a float, such as 256.0.
  static bool is_whole(const Json& value, int least, int most) {
    const double number = value.is_number() ? value.get<double>() : least - 1.0;
    return number >= least && number <= most && number == static_cast<int>(number);
  }

  Json object_;
  std::string origin_;
};

}  // namespace halfbyte
