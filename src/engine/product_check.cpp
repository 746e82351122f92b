#include "engine/product_check.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "backend/arena.h"
#include "core/check.h"
#include "formats/nvfp4.h"

namespace halfbyte {
namespace {

// Each size ends within a tile, and the inputs take more than one stage of any kernel.
constexpr Index kProbeBlocks = 21;
constexpr Index kProbeInputs = kProbeBlocks * nvfp4::kBlock;
constexpr Index kProbeOutputs = 136;
constexpr Index kProbeExperts = 3;
constexpr Index kProbeRows = 2 * 127;
constexpr std::uint32_t kScaleOfOne = 0x38;
constexpr std::uint32_t kLargestScale = 0x7E;
constexpr std::uint32_t kCodeOfSix = 7;

using ScaleRule = std::function<std::uint32_t(Index row, Index block)>;

/// Random codes under given scales, and an outer scale of 1.
struct Coded {
  Coded(Index rows, std::uint64_t seed, const ScaleRule& rule) {
    for (Index index = 0; index < rows * kProbeBlocks; ++index) {
      const RandomKey key = RandomKey(seed).child(index);
      scales.push_back(rule(index / kProbeBlocks, index % kProbeBlocks));
      // With a 6 in each block, quantizing the values gives these very codes and scales again.
      const std::uint64_t six = key.child(0).bits() % nvfp4::kBlock * 4;
      codes.push_back(key.bits() | std::uint64_t{kCodeOfSix} << six);
      for (int i = 0; i < nvfp4::kBlock; ++i)
        values.push_back(nvfp4::decode(codes.back() >> (4 * i) & 15U, scales.back(), 1));
    }
  }

  const float* row(Index index) const { return &values[index * kProbeInputs]; }

  std::vector<std::uint64_t> codes;
  std::vector<std::uint8_t> scales;
  std::vector<float> values;
};

/// Random scales in `count` binades around 1.
ScaleRule across_binades(int count, std::uint64_t seed) {
  return [=](Index row, Index block) {
    return kScaleOfOne - count / 2 * 8 + RandomKey(seed).child(row).child(block).bits() % (count * 8ULL);
  };
}

/// The first rows of some experts' shares of a probe's rows.
struct Selection {
  Selection(Index first, Index last) : offsets{0, 0, 0, 0}, source(first + last) {
    offsets[1] = offsets[2] = static_cast<std::int32_t>(first);  // The second expert is empty.
    offsets[3] = static_cast<std::int32_t>(first + last);
    std::iota(source.begin(), source.begin() + first, 0);
    std::iota(source.begin() + first, source.end(), kFirstShare);
  }

  static constexpr Index kFirstShare = 141;
  static Selection all() { return {kFirstShare, kProbeRows - kFirstShare}; }
  static Index expert_of(Index row) { return row < kFirstShare ? 0 : 2; }

  std::vector<std::int32_t> offsets;
  std::vector<std::int32_t> source;
};

/// A grouped product's operands, on the host and on the device.
class Probe {
 public:
  /// Each row's first block holds the largest value, which makes its outer scale 1, and meets zeros.
  Probe(Backend& backend, const ScaleRule& of_rows, const ScaleRule& of_weights)
      : backend_(backend),
        x_(kProbeRows, 1,
           [&](Index row, Index block) { return block == 0 ? kLargestScale : of_rows(row, block); }),
        weights_(kProbeExperts * kProbeOutputs, 2,
                 [&](Index row, Index block) { return block == 0 ? 0 : of_weights(row, block); }),
        plain_(put_narrow(x_.values, kProbeRows)),
        quantized_{{.format = Format::kNvfp4, .four_over_six = {.enabled = false}},
                   take(DType::kBf16, kProbeRows, kProbeInputs),
                   take(DType::kF32, kProbeRows, 1)} {
    const Index rows = kProbeExperts * kProbeOutputs;
    lay_out([&](Arena& arena) {
      matrix_ = arena.take_matrix("", Format::kNvfp4, kProbeExperts, kProbeOutputs, kProbeInputs);
    });
    backend.run(ImportCodes{{put(weights_.codes, DType::kU8, rows), put(weights_.scales, DType::kU8, rows),
                             put(std::vector<float>(rows, 1), DType::kF32, rows)},
                            matrix_});
    backend.run(QuantizeRows{plain_, quantized_});
  }

  /// With `is_widened` the rows enter as BF16, which no FP4 tensor core takes.
  std::vector<float> forward(const Selection& rows, bool is_widened = false) {
    const Tensor y = take(DType::kF32, std::ssize(rows.source), kProbeOutputs);
    backend_.run(Linear{.x = is_widened ? plain_ : Tensor{},
                        .quantized = is_widened ? QuantizedRows{} : quantized_,
                        .source = put_column(rows.source),
                        .offsets = put_column(rows.offsets),
                        .weight = matrix_,
                        .y = y});
    return fetch<float>(y);
  }

  std::vector<float> exact_forward() const {
    std::vector<float> y;
    for (Index row = 0; row < kProbeRows; ++row) {
      for (Index output = 0; output < kProbeOutputs; ++output) {
        y.push_back(static_cast<float>(std::inner_product(x_.row(row), x_.row(row) + kProbeInputs,
                                                          weights_.row(weight_row(row, output)), 0.0)));
      }
    }
    return y;
  }

  /// Whether both gradients are exact, under a d_y of -1, 0 and 1.
  bool has_exact_backward() {
    std::vector<float> d_y;
    std::vector<float> d_x(x_.values.size());
    std::vector<float> d_weight(weights_.values.size());
    const Selection rows = Selection::all();
    LinearBackward op{.quantized = quantized_,
                      .source = put_column(rows.source),
                      .offsets = put_column(rows.offsets),
                      .weight = matrix_,
                      .d_x = take(DType::kBf16, kProbeRows, kProbeInputs),
                      .d_weight = put(d_weight, DType::kF32, kProbeExperts * kProbeOutputs)};
    for (Index index = 0; index < kProbeRows * kProbeOutputs; ++index) {
      const Index row = index / kProbeOutputs;
      const Index other = weight_row(row, index % kProbeOutputs);
      const float sign = d_y.emplace_back(static_cast<float>(RandomKey(3).child(index).bits() % 3) - 1);
      for (Index col = 0; col < kProbeInputs; ++col) {
        d_x[row * kProbeInputs + col] += sign * weights_.row(other)[col];
        d_weight[other * kProbeInputs + col] += sign * x_.row(row)[col];
      }
    }
    op.d_y = put_narrow(d_y, kProbeRows);
    backend_.run(op);
    return fetch<float>(op.d_weight) == d_weight &&
           std::ranges::equal(fetch<std::uint16_t>(op.d_x), d_x, [](std::uint16_t bits, float exact) {
             return bf16_to_float(bits) == round_to_bf16(exact);
           });
  }

 private:
  static Index weight_row(Index row, Index output) {
    return Selection::expert_of(row) * kProbeOutputs + output;
  }

  void lay_out(const Arena::Layout& layout) {
    arenas_.emplace_back().build(backend_, layout, "the self-check", "close other programs");
  }

  Tensor take(DType dtype, Index rows, Index cols) {
    Tensor tensor;
    lay_out([&](Arena& arena) { tensor = arena.take("", dtype, rows, cols); });
    return tensor;
  }

  template <typename T>
  Tensor put(const std::vector<T>& host, DType dtype, Index rows) {
    const Tensor tensor = take(dtype, rows, std::ssize(host) * Index{sizeof(T)} / size_of(dtype) / rows);
    upload<T>(backend_, tensor.data, host);
    return tensor;
  }

  Tensor put_column(const std::vector<std::int32_t>& host) {
    return put(host, DType::kI32, std::ssize(host));
  }

  Tensor put_narrow(const std::vector<float>& host, Index rows) {
    std::vector<std::uint16_t> bits;
    for (const float value : host) bits.push_back(float_to_bf16(value));
    return put(bits, DType::kBf16, rows);
  }

  template <typename T>
  std::vector<T> fetch(const Tensor& tensor) {
    std::vector<T> host(tensor.size());
    download<T>(backend_, host, tensor.data);
    return host;
  }

  Backend& backend_;
  std::deque<Arena> arenas_;
  Coded x_;
  Coded weights_;
  Tensor plain_;
  QuantizedRows quantized_;
  Matrix matrix_;
};

/// Each sum has one block. The blocks are in every place, with every scale from zero to the largest.
void check_single_blocks(Backend& backend) {
  const auto of_rows = [](Index row, Index block) {
    return block == 1 + row % (kProbeBlocks - 1) ? row / 2 : 0;
  };
  Probe probe(backend, of_rows,
              [](Index row, Index block) { return (row + 5 * block) % (kLargestScale + 1); });
  require(probe.forward(Selection::all()) == probe.exact_forward(),
          "the product of two NVFP4 blocks is wrong");
}

/// Over two binades of scales, no order of summing rounds.
void check_exact_sums(Backend& backend) {
  Probe probe(backend, across_binades(2, 4), across_binades(2, 5));
  const std::vector<float> exact = probe.exact_forward();
  require(probe.forward(Selection::all()) == exact, "a sum of NVFP4 products is wrong");
  require(probe.forward(Selection::all(), true) == exact,
          "a product of NVFP4 weights and BF16 rows is wrong");
  require(probe.has_exact_backward(), "the gradients of an NVFP4 product are wrong");
}

/// Over twelve, most sums round, and so show their order. These batches take each size of tile.
void check_order(Backend& backend) {
  Probe probe(backend, across_binades(12, 6), across_binades(12, 7));
  const std::vector<float> whole = probe.forward(Selection::all());
  for (const Selection& rows : {Selection(1, 0), Selection(19, 7), Selection(50, 31), Selection(70, 100)}) {
    std::vector<float> expected;
    for (const Index row : rows.source)
      std::copy_n(&whole[row * kProbeOutputs], kProbeOutputs, std::back_inserter(expected));
    require(probe.forward(rows) == expected, "an NVFP4 product's order of summing depends on the batch");
  }
}

}  // namespace

void check_nvfp4_products(Backend& backend) {
  check_single_blocks(backend);
  check_exact_sums(backend);
  check_order(backend);
}

}  // namespace halfbyte
