#pragma once

#include <span>
#include <string>
#include <vector>

#include "halfbyte/settings.h"
#include "model/config.h"

namespace halfbyte {

/// What a tokenizer's tokens add to a text, which is all that the engine knows of text.
struct TokenTexts {
  std::vector<std::string> bytes{};  ///< By token. One may hold only part of a character.
  Tokens special{};                  ///< In order. Decoding drops them.
};

/// Refuses stop tokens that the model lacks.
void check_stops(const ModelConfig& config, const SamplingSettings& sampling);

/// Whether a response's last token is a stop token, or completes a stop string. A special token is part of
/// the text only for a stop string that spells it out.
bool reaches_stop(const SamplingSettings& sampling, const TokenTexts& texts, std::span<const Token> response);

}  // namespace halfbyte
