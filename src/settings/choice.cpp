#include "settings/choice.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>
#include <vector>

#include "core/check.h"

namespace halfbyte {
namespace {

constexpr std::size_t kLongestWord = 80;

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string_view> nearest(std::string_view word, std::span<const std::string_view> candidates) {
  std::string lower(word.substr(0, kLongestWord));
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const auto distance = [&](std::string_view candidate) { return edit_distance(lower, candidate); };
  const std::string_view best = std::ranges::min(candidates, {}, distance);
  return 2 * distance(best) <= best.size() ? std::optional(best) : std::nullopt;
}

std::size_t choose(std::string_view key, std::string_view word, std::span<const std::string_view> choices) {
  const auto found = std::ranges::find(choices, word);
  if (found != choices.end()) return found - choices.begin();
  std::string list;
  for (const std::string_view choice : choices) list += concat(list.empty() ? "" : ", ", choice);
  const std::optional<std::string_view> near = nearest(word, choices);
  refuse(key, ": unknown value \"", word.substr(0, kLongestWord), "\"",
         near ? concat("; did you mean \"", *near, "\"?") : ".", " The choices are ", list);
}

}  // namespace halfbyte
