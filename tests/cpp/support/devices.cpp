#include "support/devices.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "backend/open.h"

namespace halfbyte::test {
namespace {

constexpr Index kMarginBytes = 256;
constexpr Index kRowMultiple = 8;

/// Up to the last row's last element, since a view's gaps may lie outside its buffer.
std::vector<std::byte> fetch(Backend& backend, const Tensor& tensor) {
  const Index elements = tensor.rows == 0 ? 0 : (tensor.rows - 1) * tensor.stride + tensor.cols;
  std::vector<std::byte> bytes(elements * size_of(tensor.dtype));
  if (!bytes.empty()) download<std::byte>(backend, bytes, tensor.data);
  return bytes;
}

/// Calls `visit(element, value)` for each element of a host copy of `tensor`, as its own type.
template <typename Host, typename Visit>
void for_elements(const Tensor& tensor, std::vector<std::byte>& bytes, Host& values, const Visit& visit) {
  const auto as = [&]<typename T>(T /*type*/) {
    for (Index row = 0; row < tensor.rows; ++row) {
      T* elements = reinterpret_cast<T*>(bytes.data()) + row * tensor.stride;
      for (Index col = 0; col < tensor.cols; ++col)
        visit(elements[col], values.data[row * tensor.cols + col]);
    }
  };
  if (tensor.dtype == DType::kF32) as(float{});
  if (tensor.dtype == DType::kBf16) as(std::uint16_t{});
  if (tensor.dtype == DType::kI32) as(std::int32_t{});
  if (tensor.dtype == DType::kU8) as(std::uint8_t{});
  if (tensor.dtype == DType::kF64) as(double{});
}

}  // namespace

std::vector<std::string> device_names() {
  std::vector<std::string> names = cpu_kernel_families();
  names.insert(names.end(), {"cuda", "cuda_portable", "cuda_fp4_emulated"});
  return names;
}

std::unique_ptr<Backend> open_device(const std::string& name, int threads, bool poison) {
  if (!name.starts_with("cuda")) return open_cpu_backend({threads, name, poison});
  const char* kernels = name == "cuda" ? "" : name == "cuda_portable" ? "portable" : "fp4-emulated";
  return open_cuda_backend({.kernels = kernels, .poison = poison});
}

Device::~Device() {
  try {
    for (const Tensor& tensor : tensors_) check_margins(tensor);
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  for (const Tensor& tensor : tensors_) backend_->release(tensor.data);
}

/// A kernel may write a row up to its next multiple of 8 elements, as the engine's own buffers allow.
void Device::check_margins(const Tensor& tensor) {
  const Index size = size_of(tensor.dtype);
  const Index skipped = tensor.stride == tensor.cols ? tensor.bytes() : 0;
  std::vector<std::byte> bytes(tensor.bytes() - skipped + kMarginBytes);
  download<std::byte>(*backend_, bytes, static_cast<std::byte*>(tensor.data) + skipped);
  for (Index row = 0; row < tensor.rows && tensor.stride != tensor.cols; ++row) {
    std::memset(&bytes[row * tensor.stride * size], 0xFF, round_up(tensor.cols, kRowMultiple) * size);
  }
  const auto touched = std::ranges::find_if(bytes, [](std::byte byte) { return byte != std::byte{0xFF}; });
  if (touched == bytes.end()) return;
  const Index element = (skipped + (touched - bytes.begin())) / size;
  const Index stride = std::max<Index>(tensor.stride, 1);
  ADD_FAILURE() << "a write outside a " << name_of(tensor.dtype) << " tensor of " << tensor.rows << " x "
                << tensor.cols << ", at (" << element / stride << ", " << element % stride << ")";
}

std::vector<DType> Device::activation_types() const {
  if (is_gpu()) return {DType::kBf16};
  return {DType::kBf16, DType::kF32};
}

Tensor Device::allocate(DType dtype, Index rows, Index cols, Index stride) {
  Tensor tensor{nullptr, dtype, rows, cols, stride};
  const std::vector<std::byte> poison(tensor.bytes() + kMarginBytes, std::byte{0xFF});
  tensor.data = backend_->allocate(std::ssize(poison));
  tensors_.push_back(tensor);
  upload<std::byte>(*backend_, tensor.data, poison);
  return tensor;
}

Tensor Device::activation(DType dtype, Index rows, Index cols) {
  return allocate(dtype, rows, cols, round_up(cols, kRowMultiple) + kRowMultiple);
}

Tensor Device::activation(DType dtype, const Values& values) {
  const Tensor tensor = activation(dtype, values.rows, values.cols);
  write(tensor, values);
  return tensor;
}

Tensor Device::table(DType dtype, Index rows, Index cols) { return allocate(dtype, rows, cols, cols); }

Tensor Device::table(DType dtype, const Values& values) {
  const Tensor tensor = table(dtype, values.rows, values.cols);
  write(tensor, values);
  return tensor;
}

Matrix Device::matrix(Format format, Index experts, Index rows, Index cols) {
  Matrix matrix{format, experts, rows, cols};
  matrix.data = table(DType::kU8, experts, matrix.expert_bytes()).data;
  if (format == Format::kNvfp4) matrix.outer = table(DType::kF32, experts, matrix.scale_rows()).row<float>();
  return matrix;
}

Matrix Device::packed(Format format, Index experts, const Values& weights, const FourOverSix& four_over_six) {
  const Matrix result = matrix(format, experts, weights.rows / experts, weights.cols);
  run(Pack{table(DType::kF32, weights), four_over_six, result});
  return result;
}

QuantizedRows Device::quantized_rows(const Quantizer& quantizer, Index rows, Index cols) {
  return {quantizer, activation(DType::kBf16, rows, cols), table(DType::kF32, rows, 1)};
}

KvStore Device::kv_store(DType dtype, Index slots, const AttentionShape& shape) {
  const Index padded = round_up(slots, kPageTokens);
  return {table(dtype, padded, shape.kv_width()).data,
          table(dtype, padded, shape.kv_width()).data,
          dtype,
          padded,
          shape.kv_heads,
          shape.head_dim};
}

void Device::write(const Tensor& tensor, const Values& values) {
  ensure(tensor.rows == values.rows && tensor.cols == values.cols,
         "values of another shape than the tensor's");
  std::vector<std::byte> bytes = fetch(*backend_, tensor);
  for_elements(tensor, bytes, values, []<typename T>(T& element, double value) {
    element =
        std::is_same_v<T, std::uint16_t> ? float_to_bf16(static_cast<float>(value)) : static_cast<T>(value);
  });
  if (!bytes.empty()) upload<std::byte>(*backend_, tensor.data, bytes);
}

Values Device::read(const Tensor& tensor) {
  std::vector<std::byte> bytes = fetch(*backend_, tensor);
  Values values(tensor.rows, tensor.cols);
  for_elements(tensor, bytes, values, []<typename T>(T element, double& value) {
    value = std::is_same_v<T, std::uint16_t> ? bf16_to_float(static_cast<std::uint16_t>(element)) : element;
  });
  return values;
}

Values Device::read(const QuantizedRows& rows) {
  const Index cols = rows.values.cols;
  Values identity(cols, cols);
  for (Index i = 0; i < cols; ++i) identity(i, i) = 1;
  const Tensor y = activation(DType::kF32, rows.values.rows, cols);
  run(Linear{.quantized = rows, .weight = packed(rows.quantizer.format, 1, identity), .y = y});
  return read(y);
}

void DeviceTest::SetUp() {
  try {
    device_ = std::make_unique<Device>(open_device(GetParam()));
  } catch (const InputError& error) {
    if (GetParam() == "amx_emulated") GTEST_SKIP() << error.what();
    const char* required = std::getenv("HALFBYTE_REQUIRE_GPU");  // NOLINT(concurrency-mt-unsafe)
    if (!GetParam().starts_with("cuda") || (required != nullptr && std::string_view(required) == "1")) throw;
    GTEST_SKIP() << "no usable GPU; HALFBYTE_REQUIRE_GPU=1 says why";
  }
}

const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"F32", "BF16", "I32", "U8", "F64"};
  return kNames[static_cast<int>(dtype)];
}

const char* name_of(Format format) {
  constexpr const char* kNames[] = {"fp32", "bf16", "mxfp8", "nvfp4"};
  return kNames[static_cast<int>(format)];
}

}  // namespace halfbyte::test
