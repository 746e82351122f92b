#include "checkpoint/state_codec.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "core/check.h"

namespace halfbyte {
namespace {

struct Encoding {
  std::string_view name;
  std::string_view first;  ///< The suffixes of its tensors.
  std::string_view second;
};

constexpr std::array kEncodings = {Encoding{"f24", ".high", ".low"}, Encoding{"mxfp8", ".codes", ".scales"},
                                   Encoding{"factored", ".rows", ".columns"}};

std::string state_of(const std::string& tensor) {
  return encoding_of(tensor) == "f32" ? tensor : tensor.substr(0, tensor.rfind('.'));
}

const StoredTensor& expect(const SafetensorsFile& file, const TensorInfo& wanted) {
  const StoredTensor& tensor = file.at(wanted.name);
  require(tensor.dtype == wanted.dtype && tensor.shape == wanted.shape, file.path().string(), ": ",
          wanted.name, " is ", tensor.dtype, " ", show_shape(tensor.shape), ", but this model needs ",
          wanted.dtype, " ", show_shape(wanted.shape));
  return tensor;
}

template <typename T>
void append(std::vector<std::byte>& bytes, T value) {
  const auto own = std::as_bytes(std::span(&value, 1));
  bytes.insert(bytes.end(), own.begin(), own.end());
}

/// Appends one row's share of the tensor `name`, which is not a factor.
void encode_row(const std::string& name, std::span<const float> values, std::vector<std::byte>& bytes) {
  if (encoding_of(name) == "mxfp8") {
    for (; !values.empty(); values = values.subspan(mxfp8::kBlock)) {
      const auto block = values.first(mxfp8::kBlock);
      const std::uint32_t scale = mxfp8::scale_byte(
          magnitude(std::ranges::max(block, {}, [](float value) { return magnitude(value); })));
      if (name.ends_with(".scales")) {
        append(bytes, static_cast<std::uint8_t>(scale));
      } else {
        for (const float value : block) append(bytes, static_cast<std::uint8_t>(mxfp8::encode(value, scale)));
      }
    }
  } else if (name.ends_with(".high")) {
    for (const float value : values)
      append(bytes, static_cast<std::uint16_t>(drop_bits<8>(value, 0x80) >> 8));
  } else if (name.ends_with(".low")) {
    for (const float value : values) append(bytes, static_cast<std::uint8_t>(drop_bits<8>(value, 0x80)));
  } else {
    for (const float value : values) append(bytes, value);
  }
}

void convert_rows(Backend& backend, SavedValues saved, const Arena::Buffer& buffer, Index cols) {
  std::vector<float> values(cols);
  std::vector<std::byte> bytes;
  auto* next = buffer.tensor.row<std::byte>();
  for (Index row = 0; row < buffer.tensor.rows; ++row) {
    saved.read_row(row, values);
    encode_row(buffer.name, values, bytes);
    if (std::ssize(bytes) < kPieceBytes && row + 1 < buffer.tensor.rows) continue;
    upload<std::byte>(backend, next, bytes);
    next += bytes.size();
    bytes.clear();
  }
}

void convert_to_factor(Backend& backend, SavedValues saved, const Arena::Buffer& buffer, Index rows,
                       Index cols) {
  const bool is_by_row = buffer.name.ends_with(".rows");
  const Index rows_each = rows / buffer.tensor.rows;
  std::vector<float> values(cols);
  std::vector<float> means(buffer.tensor.size());
  for (Index row = 0; row < rows; ++row) {
    saved.read_row(row, values);
    for (Index col = 0; col < cols; ++col) {
      means[is_by_row ? row : row / rows_each * cols + col] +=
          values[col] / static_cast<float>(is_by_row ? cols : rows_each);
    }
  }
  upload<float>(backend, buffer.tensor.data, means);
}

}  // namespace

std::string_view encoding_of(std::string_view tensor) {
  for (const Encoding& encoding : kEncodings) {
    if (tensor.ends_with(encoding.first) || tensor.ends_with(encoding.second)) return encoding.name;
  }
  return "f32";
}

TensorInfo describe(const Arena::Buffer& buffer) {
  const Tensor& tensor = buffer.tensor;
  const char* dtype = tensor.dtype == DType::kBf16 ? "BF16" : tensor.dtype == DType::kU8 ? "U8" : "F32";
  return {buffer.name, dtype, {tensor.rows, tensor.cols}};
}

SavedValues::SavedValues(const SafetensorsFile& file, const std::string& state, Index rows, Index cols)
    : cols_(cols) {
  const auto has = [&](const char* suffix) { return file.tensors().contains(state + suffix); };
  if (has(".high")) {
    first_ = &expect(file, {state + ".high", "BF16", {rows, cols}});
    second_ = &expect(file, {state + ".low", "U8", {rows, cols}});
  } else if (has(".codes") && cols % mxfp8::kBlock == 0) {
    first_ = &expect(file, {state + ".codes", "U8", {rows, cols}});
    second_ = &expect(file, {state + ".scales", "U8", {rows, cols / mxfp8::kBlock}});
  } else if (has(".rows")) {
    const Index experts = std::gcd(rows, file.at(state + ".columns").elements() / cols);
    first_ = &expect(file, {state + ".rows", "F32", {experts, rows / experts}});
    second_ = &expect(file, {state + ".columns", "F32", {experts, cols}});
  } else {
    first_ = &expect(file, {state, "F32", {rows, cols}});
  }
}

void SavedValues::read_row(Index row, std::span<float> out) {
  const std::string_view encoding = encoding_of(first_->name);
  const Index first = row * cols_;
  if (encoding == "f32") {
    first_->read_floats(first, out);
  } else if (encoding == "f24") {
    const auto high = first_->read<std::uint16_t>(first, cols_);
    const auto low = second_->read<std::uint8_t>(first, cols_);
    for (Index col = 0; col < cols_; ++col) {
      out[col] = from_bits(std::uint32_t{high[col]} << 16 | std::uint32_t{low[col]} << 8);
    }
  } else if (encoding == "mxfp8") {
    const auto codes = first_->read<std::uint8_t>(first, cols_);
    const auto scales = second_->read<std::uint8_t>(first / mxfp8::kBlock, cols_ / mxfp8::kBlock);
    for (Index col = 0; col < cols_; ++col) out[col] = mxfp8::decode(codes[col], scales[col / mxfp8::kBlock]);
  } else {
    const Index rows_each = first_->shape[1];
    if (const Index expert = row / rows_each; std::exchange(mean_of_, expert) != expert) {
      std::vector<float> factors(rows_each);
      first_->read_floats(expert * rows_each, factors);
      mean_ = std::reduce(factors.begin(), factors.end()) / static_cast<float>(rows_each);
    }
    second_->read_floats(mean_of_ * cols_, out);
    const float factor = mean_ > 0 ? first_->read<float>(row, 1).front() / mean_ : 0.0F;
    for (float& value : out) value *= factor;
  }
}

std::function<void(Backend&)> plan_restore(const SafetensorsFile& file, const Arena::Buffer& buffer,
                                           const std::vector<Arena::Buffer>& all) {
  if (file.tensors().contains(buffer.name)) {
    return [&tensor = expect(file, describe(buffer)), &buffer](Backend& backend) {
      tensor.read_pieces([&](Index first, std::span<const std::byte> piece) {
        upload(backend, buffer.tensor.row<std::byte>() + first, piece);
      });
    };
  }
  const std::string state = state_of(buffer.name);
  const std::string master = state.substr(0, state.rfind('.')) + ".master";
  const Tensor& whole = std::ranges::find_if(all, [&](const Arena::Buffer& other) {
                          return other.name.starts_with(master);
                        })->tensor;
  return [saved = SavedValues(file, state, whole.rows, whole.cols), &buffer, &whole](Backend& backend) {
    if (encoding_of(buffer.name) == "factored")
      return convert_to_factor(backend, saved, buffer, whole.rows, whole.cols);
    convert_rows(backend, saved, buffer, whole.cols);
  };
}

}  // namespace halfbyte
