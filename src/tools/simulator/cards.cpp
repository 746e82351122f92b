#include "tools/simulator/cards.h"

#include <array>
#include <vector>

#include "settings/choice.h"

namespace halfbyte::simulator {
namespace {

// Hopper has no block-scaled tensor cores: the engine widens both formats, and multiplies at BF16's rate.
constexpr std::array kCards = {Card{"h100", 79, 3.35e12, 989e12, 989e12, 989e12, 450e9},
                               Card{"h200", 139, 4.8e12, 989e12, 989e12, 989e12, 450e9},
                               Card{"b200", 178, 8e12, 2.25e15, 4.5e15, 9e15, 900e9},
                               Card{"b300", 268, 8e12, 2.25e15, 4.5e15, 13.5e15, 900e9},
                               Card{"rubin", 268, 22e12, 4e15, 17.5e15, 35e15, 1800e9}};
constexpr Card kH100 = kCards.front();

}  // namespace

std::span<const Card> Card::all() { return kCards; }

const Card& Card::named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Card& card : kCards) known.push_back(card.name);
  return kCards[choose("--card", name, known)];
}

bool Card::is_measured() const { return name == kH100.name; }

Rates Card::rates() const {
  Rates rates = kH100Rates;
  for (double* rate : {&rates.copy, &rates.kv, &rates.stream, &rates.quantize}) {
    *rate *= bandwidth / kH100.bandwidth;
  }
  for (double* rate :
       {&rates.forward, &rates.backward, &rates.attention_forward, &rates.attention_backward}) {
    *rate *= bf16 / kH100.bf16;
  }
  return rates;
}

double Card::gain(Format format) const {
  return (format == Format::kNvfp4 ? nvfp4 : format == Format::kMxfp8 ? mxfp8 : bf16) / bf16;
}

}  // namespace halfbyte::simulator
