#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace halfbyte {

using Token = std::int32_t;
using Tokens = std::vector<Token>;

/// Counts the updates that the weights have had.
using Version = std::int32_t;

enum class Finish : std::uint8_t { kEndToken, kLength };

/// What is known of one token after the prompt.
struct TokenRecord {
  float log_prob = 0;
  Version version = 0;          ///< The weights that drew it.
  Version context_version = 0;  ///< The oldest weights that computed any of its context.
  bool in_loss = true;          ///< False for a token that the environment wrote.
  float entropy = 0;            ///< Of the distribution that it was drawn from.
};

struct Rollout {
  Tokens tokens;                     ///< The prompt, then the response, with its end token.
  std::vector<TokenRecord> records;  ///< One for each token of the response.
  /// Optional: the experts of every token but the last, as [token, sparse layer, slot].
  std::vector<std::int16_t> routes;
  Finish finish = Finish::kLength;

  std::span<const Token> prompt() const { return std::span(tokens).first(tokens.size() - records.size()); }
  std::span<const Token> response() const { return std::span(tokens).last(records.size()); }
};

}  // namespace halfbyte
