#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "settings/fields.h"

namespace halfbyte {

/// The candidate that the fewest edits turn `word` into, in either case, unless over half of it would change.
std::optional<std::string_view> nearest(std::string_view word, std::span<const std::string_view> candidates);

/// The index of `word` among `choices`. Refuses any other word, naming `key` and the choices.
std::size_t choose(std::string_view key, std::string_view word, std::span<const std::string_view> choices);

template <typename Enum>
Enum choose(std::string_view key, std::string_view word) {
  return static_cast<Enum>(choose(key, word, names_of(Enum{})));
}

}  // namespace halfbyte
