#pragma once

// Runs a test on every device. A file needs only:
//
//   using LinearTest = DeviceTest;
//   TEST_P(LinearTest, Works) { device().run(...); }
//   HB_ON_EVERY_DEVICE(LinearTest);
//
// `--gtest_filter='*/cuda'` then picks one device.

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "core/check.h"
#include "support/values.h"

namespace halfbyte::test {

/// Each kernel family that this CPU can run, then "cuda", "cuda_portable" and "cuda_fp4_emulated".
std::vector<std::string> device_names();

std::unique_ptr<Backend> open_device(const std::string& name, int threads = 0, bool poison = true);

/// A back end, and tensors in its memory. They start full of 0xFF, and a write beside one fails the test.
class Device {
 public:
  explicit Device(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  Backend& backend() const { return *backend_; }
  bool is_gpu() const { return backend_->is_gpu(); }
  /// BF16, and F32 where the device has it.
  std::vector<DType> activation_types() const;

  template <typename Op>
  void run(const Op& op) {
    backend_->run(op);
  }

  /// Rows are 16-byte aligned, with a gap between them.
  Tensor activation(DType dtype, Index rows, Index cols);
  Tensor activation(DType dtype, const Values& values);
  /// Dense.
  Tensor table(DType dtype, Index rows, Index cols);
  Tensor table(DType dtype, const Values& values);
  Tensor indices(const Indices& column) { return table(DType::kI32, column_of(column)); }

  template <typename T>
  T* array(const std::vector<T>& items) {
    void* data = table(DType::kU8, std::ssize(items), sizeof(T)).data;
    upload<T>(*backend_, data, items);
    return static_cast<T*>(data);
  }

  Matrix matrix(Format format, Index experts, Index rows, Index cols);
  /// Publishes `weights`: [experts * rows, cols].
  Matrix packed(Format format, Index experts, const Values& weights, const FourOverSix& four_over_six = {});
  QuantizedRows quantized_rows(const Quantizer& quantizer, Index rows, Index cols);
  KvStore kv_store(DType dtype, Index slots, const AttentionShape& shape);

  void write(const Tensor& tensor, const Values& values);
  Values read(const Tensor& tensor);
  /// Decodes activations through a product with the identity, which adds an FP32 rounding or two.
  Values read(const QuantizedRows& rows);

 private:
  Tensor allocate(DType dtype, Index rows, Index cols, Index stride);
  void check_margins(const Tensor& tensor);

  std::unique_ptr<Backend> backend_;
  std::vector<Tensor> tensors_;
};

/// Skips when its device is a GPU that cannot be opened, unless HALFBYTE_REQUIRE_GPU is 1.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override { device_.reset(); }

  Device& device() const { return *device_; }
  Backend& backend() const { return device_->backend(); }

 private:
  std::unique_ptr<Device> device_;
};

const char* name_of(DType dtype);
const char* name_of(Format format);

}  // namespace halfbyte::test

#define HB_ON_EVERY_DEVICE(Suite)                                                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::ValuesIn(::halfbyte::test::device_names()), \
                           [](const auto& device) { return device.param; })
