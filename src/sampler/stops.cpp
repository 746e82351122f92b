#include "sampler/stops.h"

#include <algorithm>
#include <ranges>
#include <string_view>

namespace halfbyte {
namespace {

bool completes(std::string_view stop, const TokenTexts& texts, std::span<const Token> response) {
  const auto text_of = [&](Token token) {
    const std::string_view text = token < std::ssize(texts.bytes) ? std::string_view(texts.bytes[token]) : "";
    const bool is_hidden =
        std::ranges::binary_search(texts.special, token) && stop.find(text) == std::string_view::npos;
    return is_hidden ? std::string_view() : text;
  };
  std::string tail(text_of(response.back()));
  if (tail.empty()) return false;
  const std::size_t wanted = tail.size() + stop.size() - 1;
  for (const Token token : response.first(response.size() - 1) | std::views::reverse) {
    if (tail.size() >= wanted) break;
    tail.insert(0, text_of(token));
  }
  return tail.find(stop) != std::string::npos;
}

}  // namespace

void check_stops(const ModelConfig& config, const SamplingSettings& sampling) {
  config.check_tokens(sampling.stop_token_ids, "sampling.stop_token_ids");
}

bool reaches_stop(const SamplingSettings& sampling, const TokenTexts& texts,
                  std::span<const Token> response) {
  return std::ranges::count(sampling.stop_token_ids, response.back()) > 0 ||
         std::ranges::any_of(sampling.stop,
                             [&](const std::string& stop) { return completes(stop, texts, response); });
}

}  // namespace halfbyte
