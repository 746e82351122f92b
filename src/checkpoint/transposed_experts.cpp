#include "checkpoint/transposed_experts.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "formats/format.h"

namespace halfbyte {
namespace {

constexpr Index kMxfp4Block = 32;
constexpr Index kMxfp4BlockBytes = kMxfp4Block / 2;
constexpr int kExponentBias = 127;
// The powers of two that E4M3 holds.
constexpr int kLeastE4m3Power = -9;
constexpr int kLargestE4m3Power = 8;

}  // namespace

std::optional<TransposedExperts> TransposedExperts::find(const StoredMatrix::Lookup& lookup,
                                                         const std::string& origin,
                                                         const Parameter& parameter) {
  const std::string& name = parameter.stacked_name;
  const auto expect = [&](const StoredTensor& tensor, const std::vector<Index>& shape) {
    require(tensor.shape == shape, origin, ": tensor \"", tensor.name, "\" has shape ",
            show_shape(tensor.shape), ", but config.json implies ", show_shape(shape));
  };
  TransposedExperts found;
  found.origin_ = origin;
  found.rows_ = parameter.rows;
  found.cols_ = parameter.cols;
  found.values_ = lookup(name);
  if (found.values_ != nullptr) {
    expect(*found.values_, {parameter.experts, parameter.cols, parameter.rows});
    return found;
  }
  found.values_ = lookup(name + "_blocks");
  if (found.values_ == nullptr) return std::nullopt;
  found.scales_ = lookup(name + "_scales");
  require(found.scales_ != nullptr, origin, ": tensor \"", name,
          "_scales\" is missing; download or save the model again");
  require(found.values_->dtype == "U8" &&
              (found.scales_->dtype == "U8" || found.scales_->dtype == "F8_E8M0") &&
              parameter.cols % kMxfp4Block == 0,
          origin, ": tensor \"", found.values_->name, "\" is not MXFP4, which has bytes in blocks of ",
          kMxfp4Block, " values");
  expect(*found.values_, {parameter.experts, parameter.rows, parameter.cols / kMxfp4Block, kMxfp4BlockBytes});
  expect(*found.scales_, {parameter.experts, parameter.rows, parameter.cols / kMxfp4Block});
  return found;
}

Index TransposedExperts::blocks() const { return rows_ * cols_ / kMxfp4Block; }

std::vector<std::uint8_t> TransposedExperts::read_codes(Index expert) const {
  return values_->read<std::uint8_t>(expert * blocks() * kMxfp4BlockBytes, blocks() * kMxfp4BlockBytes);
}

std::vector<std::uint8_t> TransposedExperts::read_exponents(Index expert) const {
  constexpr std::uint8_t kLargestFinite = 252;  // Times the largest code, 6.
  std::vector<std::uint8_t> exponents = scales_->read<std::uint8_t>(expert * blocks(), blocks());
  require(std::ranges::max(exponents) <= kLargestFinite, origin_, ": tensor \"", scales_->name,
          "\" holds NaN or Inf; the checkpoint is damaged");
  return exponents;
}

void TransposedExperts::read(Index expert, std::vector<float>& values) const {
  values.resize(rows_ * cols_);
  if (scales_ == nullptr) {
    std::vector<float> stored(values.size());
    values_->read_floats(expert * rows_ * cols_, stored);
    require(std::ranges::all_of(stored, [](float value) { return std::isfinite(round_to_bf16(value)); }),
            origin_, ": tensor \"", values_->name, "\" holds NaN or Inf; the checkpoint is damaged");
    transpose_values(std::as_bytes(std::span(stored)), cols_, rows_,
                     std::as_writable_bytes(std::span(values)));
    return;
  }
  const std::vector<std::uint8_t> codes = read_codes(expert);
  for (Index at = 0; const std::uint8_t exponent : read_exponents(expert)) {
    const float scale = std::ldexp(1.0F, exponent - kExponentBias);
    for (const Index end = at + kMxfp4Block; at < end; ++at)
      values[at] = decode_e2m1(std::uint32_t{codes[at / 2]} >> (at % 2 * 4) & 15U) * scale;
  }
}

bool TransposedExperts::is_exact_in_nvfp4() const {
  for (Index expert = 0; scales_ != nullptr && expert < values_->shape.front(); ++expert) {
    const std::vector<std::uint8_t> exponents = read_exponents(expert);
    const int least = std::ranges::max(exponents) - (kLargestE4m3Power - kLeastE4m3Power);
    if (std::ranges::min(exponents) >= least) continue;
    // A block of zeros may have any scale.
    const std::vector<std::uint8_t> codes = read_codes(expert);
    for (std::size_t at = 0; at < codes.size(); ++at) {
      if (exponents[at / kMxfp4BlockBytes] < least && (codes[at] & 0x77U) != 0) return false;
    }
  }
  return scales_ != nullptr;
}

std::vector<std::uint8_t> TransposedExperts::read_nvfp4_scales(Index expert, float& decode_scale) const {
  const std::vector<std::uint8_t> exponents = read_exponents(expert);
  const int shift = std::ranges::max(exponents) - kLargestE4m3Power;
  decode_scale = std::ldexp(1.0F, shift - kExponentBias);
  std::vector<std::uint8_t> scales;
  for (const int exponent : exponents) {
    const float scale = std::ldexp(1.0F, std::max(exponent - shift, kLeastE4m3Power));
    scales.insert(scales.end(), kMxfp4Block / nvfp4::kBlock, static_cast<std::uint8_t>(encode_e4m3(scale)));
  }
  return scales;
}

}  // namespace halfbyte
