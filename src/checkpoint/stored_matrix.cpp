#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <vector>

#include "core/check.h"
#include "formats/format.h"

namespace halfbyte {
namespace {

constexpr unsigned kE4m3Nan = 0x7F;
constexpr unsigned kE8m0Nan = 0xFF;

unsigned largest_byte(std::span<const std::byte> bytes, std::uint8_t mask = 0xFF) {
  std::uint8_t largest = 0;
  for (const std::byte byte : bytes) {
    largest = std::max<std::uint8_t>(largest, std::to_integer<std::uint8_t>(byte) & mask);
  }
  return largest;
}

/// How many of `size` values share each of `scales` scales: all, one, or a block. 0 if none of these fits.
Index extent_of_scale(Index size, Index scales, Index block) {
  if (scales == 1) return size;
  if (scales == size) return 1;
  return scales == ceil_div(size, block) ? block : 0;
}

}  // namespace

std::string module_of(const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); }

std::optional<StoredMatrix> StoredMatrix::find(const Lookup& lookup, const Wanted& wanted) {
  const auto tensor = [&](const char* suffix) { return lookup(wanted.module + suffix); };
  const auto& theirs = kCompressedTensorsSuffixes;
  StoredMatrix matrix(wanted);
  if (tensor(theirs.codes) != nullptr || tensor(theirs.outer_scale) != nullptr) {
    matrix.open_nvfp4(lookup, false);
  } else if (const StoredTensor* weight = tensor(".weight"); weight != nullptr && weight->dtype == "U8") {
    matrix.open_nvfp4(lookup, true);
  } else if (weight != nullptr && weight->dtype == "F8_E4M3") {
    matrix.open_eight_bits(lookup);
  } else {
    return std::nullopt;
  }
  // Static activation scales are of no use here, where activations are scaled as they come.
  tensor(kModelOptSuffixes.input_scale);
  tensor(theirs.input_scale);
  return matrix;
}

const StoredTensor& StoredMatrix::need(const Lookup& lookup, const char* suffix) const {
  const StoredTensor* tensor = lookup(wanted_.module + suffix);
  if (tensor == nullptr) {
    refuse(wanted_.origin, ": tensor \"", wanted_.module, suffix,
           "\" is missing; download or save the model again");
  }
  return *tensor;
}

void StoredMatrix::expect(const StoredTensor& tensor, bool has_right_type, Index cols) const {
  require(has_right_type, wanted_.origin, ": tensor \"", tensor.name, "\" is ", tensor.dtype,
          ", which fits neither NVFP4, MXFP8 nor FP8; use the model's BF16 checkpoint");
  const std::vector<Index> shape = {wanted_.rows, cols};
  if (tensor.shape != shape) {
    refuse(wanted_.origin, ": tensor \"", tensor.name, "\" has shape ", show_shape(tensor.shape),
           ", but config.json implies ", show_shape(shape));
  }
}

void StoredMatrix::open_nvfp4(const Lookup& lookup, bool is_modelopt) {
  const TensorSuffixes& suffixes = is_modelopt ? kModelOptSuffixes : kCompressedTensorsSuffixes;
  format_ = Format::kNvfp4;
  block_ = {1, nvfp4::kBlock};
  codes_ = &need(lookup, suffixes.codes);
  scales_ = &need(lookup, suffixes.scales);
  const StoredTensor& outer = need(lookup, suffixes.outer_scale);
  expect(*codes_, codes_->dtype == "U8" && wanted_.cols % nvfp4::kBlock == 0, wanted_.cols / 2);
  expect(*scales_, scales_->dtype == "F8_E4M3", wanted_.cols / nvfp4::kBlock);
  require(outer.elements() == 1, wanted_.origin, ": tensor \"", outer.name, "\" must hold one number");
  float stored = 0;
  outer.read_floats(0, {&stored, 1});
  decode_scale_ = is_modelopt ? stored : 1.0F / stored;
  require(stored >= 0 && stored <= kFloatMax && magnitude(decode_scale_) <= kFloatMax, wanted_.origin,
          ": tensor \"", outer.name, "\" is ", stored, ", which is no scale; the checkpoint is damaged");
}

void StoredMatrix::open_eight_bits(const Lookup& lookup) {
  codes_ = &need(lookup, ".weight");
  expect(*codes_, true, wanted_.cols);
  scales_ = lookup(wanted_.module + kInverseScalesSuffix);
  if (scales_ == nullptr) scales_ = &need(lookup, kModelOptSuffixes.scales);
  if (scales_->dtype == "U8" || scales_->dtype == "F8_E8M0") {
    format_ = Format::kMxfp8;
    block_ = {1, mxfp8::kBlock};
    expect(*scales_, wanted_.cols % mxfp8::kBlock == 0, wanted_.cols / mxfp8::kBlock);
    return;
  }
  // ModelOpt gives its grid of scales the shape [rows, 1, columns, 1].
  const Index down = scales_->shape.empty() ? 1 : std::max<Index>(scales_->shape.front(), 1);
  block_ = {extent_of_scale(wanted_.rows, down, wanted_.fp8_block[0]),
            extent_of_scale(wanted_.cols, scales_->elements() / down, wanted_.fp8_block[1])};
  require(block_[0] > 0 && block_[1] > 0, wanted_.origin, ": tensor \"", scales_->name, "\" has shape ",
          show_shape(scales_->shape), ", which is not one scale for each block of ", wanted_.fp8_block[0],
          " x ", wanted_.fp8_block[1], "; mend \"weight_block_size\" in config.json");
}

void StoredMatrix::check_values() const {
  const auto check = [&](const StoredTensor& tensor, bool is_sound) {
    require(is_sound, wanted_.origin, ": tensor \"", tensor.name,
            "\" holds NaN or a negative scale; the checkpoint is damaged");
  };
  if (format_ != Format::kNvfp4) check(*codes_, largest_byte(read_codes(), kE4m3Nan) < kE4m3Nan);
  if (format_)
    check(*scales_, largest_byte(read_scales()) < (format_ == Format::kNvfp4 ? kE4m3Nan : kE8m0Nan));
}

void StoredMatrix::decode(Index first_row, std::span<float> out) const {
  const bool is_nvfp4 = format_ == Format::kNvfp4;
  const Index cols = wanted_.cols;
  const Index rows = std::ssize(out) / cols;
  const Index row_bytes = is_nvfp4 ? cols / 2 : cols;
  const auto codes = codes_->read<std::uint8_t>(first_row * row_bytes, rows * row_bytes);

  // The scales of these rows: bytes in NVFP4 and MXFP8, and otherwise floats.
  const Index across = ceil_div(cols, block_[1]);
  const Index first_scale = first_row / block_[0] * across;
  const Index count = ceil_div(first_row + rows, block_[0]) * across - first_scale;
  const auto scale_bytes = scales_->read<std::uint8_t>(first_scale, format_ ? count : 0);
  std::vector<float> scales(format_ ? 0 : count);
  if (!format_) scales_->read_floats(first_scale, scales);

  for (Index row = 0; row < rows; ++row) {
    Index block = (first_row + row) / block_[0] * across - first_scale;
    for (Index left = row * cols; left < (row + 1) * cols; left += block_[1], ++block) {
      const Index right = std::min(left + block_[1], (row + 1) * cols);
      if (is_nvfp4) {
        for (Index at = left; at < right; ++at) {
          out[at] = nvfp4::decode(std::uint32_t{codes[at / 2]} >> (at % 2 * 4) & 15U, scale_bytes[block],
                                  decode_scale_);
        }
        continue;
      }
      const float scale = format_ ? mxfp8::scale_value(scale_bytes[block]) : scales[block];
      for (Index at = left; at < right; ++at) out[at] = decode_e4m3(codes[at]) * scale;
    }
  }
}

}  // namespace halfbyte
