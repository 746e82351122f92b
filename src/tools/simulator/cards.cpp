#include "tools/simulator/cards.h"

#include <array>
#include <cctype>
#include <vector>

#include "settings/choice.h"

namespace halfbyte::simulator {
namespace {

// Where the engine widens a format, it multiplies at BF16's rate: both formats before Blackwell, and MXFP8 on
// sm_120 and sm_121. BF16's is the rate with FP32 sums. DGX Spark's is not published, and is taken to be a
// quarter of its FP4 rate, as the RTX PRO 6000's is.
constexpr std::array kCards = {Card{"h100", 79, 3.35e12, 989e12, 989e12, 989e12, 450e9},
                               Card{"h200", 139, 4.8e12, 989e12, 989e12, 989e12, 450e9},
                               Card{"b200", 178, 8e12, 2.25e15, 4.5e15, 9e15, 900e9},
                               Card{"b300", 268, 8e12, 2.25e15, 4.5e15, 13.5e15, 900e9},
                               Card{"rubin", 268, 22e12, 4e15, 17.5e15, 35e15, 1800e9},
                               Card{"a100", 79, 2.039e12, 312e12, 312e12, 312e12, 300e9},
                               Card{"a100-40gb", 39, 1.555e12, 312e12, 312e12, 312e12, 300e9},
                               Card{"rtx-4090", 23, 1.008e12, 165.2e12, 165.2e12, 165.2e12, 32e9},
                               Card{"rtx-5090", 31, 1.792e12, 209.5e12, 209.5e12, 1676e12, 64e9},
                               Card{"rtx-pro-6000", 94, 1.792e12, 503.8e12, 503.8e12, 2015e12, 64e9},
                               Card{"dgx-spark", 115, 273e9, 125e12, 125e12, 500e12, 25e9, true}};
constexpr Card kH100 = kCards.front();

/// What tells a card from the others, in a name as we, its box or `nvidia-smi` spell it.
std::string essence_of(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (std::isalnum(letter) != 0) letters += static_cast<char>(std::tolower(letter));
  }
  for (const std::string_view word :
       {"nvidia", "geforce", "rtx", "dgx", "blackwell", "workstationedition", "sxm4", "80gb", "hbm3"}) {
    if (const std::size_t at = letters.find(word); at != std::string::npos) letters.erase(at, word.size());
  }
  return letters == "gb10" ? "spark" : letters;
}

}  // namespace

std::span<const Card> Card::all() { return kCards; }

const Card& Card::named(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Card& card : kCards) {
    if (essence_of(card.name) == essence_of(name)) return card;
    known.push_back(card.name);
  }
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

Capacity Card::capacity(double host_gib) const {
  const auto bytes = [](double gib) { return static_cast<Index>(gib * 0x1p30); };
  return {true, bytes(memory_gib), is_integrated ? 0 : bytes(host_gib), is_integrated};
}

}  // namespace halfbyte::simulator
