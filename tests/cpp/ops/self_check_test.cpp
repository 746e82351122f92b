#include "engine/self_check.h"

#include <algorithm>
#include <map>

#include "backend/open.h"
#include "support/devices.h"
#include "support/refusal.h"

namespace halfbyte::test {
namespace {

enum class Fault : std::uint8_t {
  kSwappedNibbles,  ///< The weights' codes, and not the rows', are in another order.
  kShiftedScales,   ///< A block has its neighbour's scale.
  kFlushedScales,   ///< Subnormal scales count as zero.
  kReversedSums,    ///< Small batches sum from the last block to the first.
  kWrongDecoder,    ///< Backward alone reads the weights' codes in another order.
  kLostGradient,    ///< Attention's backward does nothing.
  kLostMoment,      ///< The optimizer forgets to correct its second moment.
};

/// A device with a fault planted in one kind of op.
class Faulty final : public Backend {
 public:
  Faulty(Device& device, Fault fault) : device_(device), own_(device.backend()), fault_(fault) {}

  bool is_gpu() const override { return own_.is_gpu(); }
  std::string description() const override { return own_.description(); }
  Index free_bytes() const override { return own_.free_bytes(); }
  void* allocate(Index bytes) override { return own_.allocate(bytes); }
  void release(void* memory) noexcept override { own_.release(memory); }
  void upload(void* to, const void* from, Index bytes) override { own_.upload(to, from, bytes); }
  void download(void* to, const void* from, Index bytes) override { own_.download(to, from, bytes); }
  void copy(void* to, const void* from, Index bytes) override { own_.copy(to, from, bytes); }
  void zero(void* memory, Index bytes) override { own_.zero(memory, bytes); }
  void synchronize() override { own_.synchronize(); }
  StagedBatch stage(const Batch& batch, const AttentionShape& shape) override {
    return own_.stage(batch, shape);
  }

#define HB_DEFINE(Op) \
  void run(const Op& op) override { own_.run(planted(op)); }
  HB_FOR_EACH_OP(HB_DEFINE)
#undef HB_DEFINE

 private:
  template <typename Op>
  Op planted(const Op& op) {
    return op;
  }

  QuantizeRows planted(const QuantizeRows& op) { return quantizing_ = op; }

  Linear planted(Linear op) {
    if (!op.quantized || op.weight.format != Format::kNvfp4) return op;
    if (fault_ == Fault::kSwappedNibbles) op.weight = altered(op.weight, swap_nibbles);
    if (fault_ == Fault::kShiftedScales) {
      op.weight = altered(op.weight, [](Values&, Values& scales) {
        std::ranges::rotate(scales.data, scales.data.begin() + 1);
      });
    }
    if (fault_ == Fault::kFlushedScales) {
      op.weight = altered(op.weight, [](Values&, Values& scales) {
        std::ranges::replace_if(scales.data, [](double byte) { return byte < 8; }, 0);
      });
    }
    if (fault_ == Fault::kReversedSums && op.y.rows <= 16) {
      op.weight = altered(op.weight, [](Values& codes, Values& scales) {
        codes = codes.reversed(8);
        scales = scales.reversed(1);
      });
      const Values x = device_.read(quantizing_.x).reversed(16);
      op.quantized = device_.quantized_rows(op.quantized.quantizer, x.rows, x.cols);
      own_.run(QuantizeRows{device_.activation(DType::kBf16, x), op.quantized});
    }
    return op;
  }

  LinearBackward planted(LinearBackward op) {
    if (fault_ == Fault::kWrongDecoder) op.weight = altered(op.weight, swap_nibbles);
    return op;
  }

  AttentionBackward planted(AttentionBackward op) {
    if (fault_ == Fault::kLostGradient) own_.zero(op.d_y.data, op.d_y.bytes());
    return op;
  }

  Update planted(
      Update op) {  // NOLINT(*-member-function-const): the template would then be the better match.
    if (fault_ == Fault::kLostMoment) op.rule.second_correction = 1;
    return op;
  }

  static void swap_nibbles(Values& codes, Values& /*scales*/) {
    for (double& byte : codes.data) byte = static_cast<int>(byte) % 16 * 16 + (static_cast<int>(byte) >> 4);
  }

  Matrix altered(const Matrix& weight, const std::function<void(Values& codes, Values& scales)>& alter) {
    const Index rows = weight.experts * weight.rows;
    const Encoded encoded{device_.table(DType::kU8, rows, weight.cols / 2),
                          device_.table(DType::kU8, rows, weight.cols / 16),
                          device_.table(DType::kF32, rows, 1)};
    own_.run(ExportCodes{weight, encoded});
    Values codes = device_.read(encoded.codes);
    Values scales = device_.read(encoded.scales);
    alter(codes, scales);
    device_.write(encoded.codes, codes);
    device_.write(encoded.scales, scales);
    const Matrix result = device_.matrix(weight.format, weight.experts, weight.rows, weight.cols);
    own_.run(ImportCodes{encoded, result});
    return result;
  }

  Device& device_;
  Backend& own_;
  Fault fault_;
  QuantizeRows quantizing_;
};

class SelfCheckTest : public DeviceTest {};

TEST_P(SelfCheckTest, Passes) {
  if (GetParam() == "portable" && cpu_kernel_families().size() > 1) GTEST_SKIP() << "it takes many seconds";
  self_check(backend());
}

TEST_P(SelfCheckTest, CatchesPlantedFaults) {
  if (!device().is_gpu() && GetParam() != cpu_kernel_families().front())
    GTEST_SKIP() << "one CPU family is enough";
  const std::map<Fault, const char*> verdicts = {{Fault::kSwappedNibbles, "the product of two NVFP4 blocks"},
                                                 {Fault::kShiftedScales, "the product of two NVFP4 blocks"},
                                                 {Fault::kFlushedScales, "the product of two NVFP4 blocks"},
                                                 {Fault::kReversedSums, "order of summing"},
                                                 {Fault::kWrongDecoder, "the gradients of an NVFP4 product"},
                                                 {Fault::kLostGradient, "the gradient of"},
                                                 {Fault::kLostMoment, "the update of"}};
  for (const auto& [fault, words] : verdicts) {
    Faulty faulty(device(), fault);
    EXPECT_TRUE(refuses(words, [&] { self_check(faulty); })) << "fault " << static_cast<int>(fault);
  }
}

HB_ON_EVERY_DEVICE(SelfCheckTest);

}  // namespace
}  // namespace halfbyte::test
