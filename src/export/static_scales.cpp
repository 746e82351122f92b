#include "export/static_scales.h"

#include <algorithm>
#include <thread>

namespace halfbyte {
namespace {

/// A BF16 tensor's rows, with whatever lies between them.
std::vector<std::uint16_t> fetch(Backend& backend, const Tensor& x) {
  std::vector<std::uint16_t> values(x.rows * x.stride);
  download<std::uint16_t>(backend, values, x.data);
  return values;
}

struct RowRounder {
  static void round_row(const void* closure, Index row, int /*thread*/) {
    const auto& [x, outer] = *static_cast<const RowRounder*>(closure);
    for (Index first = 0; first < x.cols; first += nvfp4::kBlock) {
      std::uint16_t* stored = x.row<std::uint16_t>(row) + first;
      float block[nvfp4::kBlock];
      for (int i = 0; i < nvfp4::kBlock; ++i) block[i] = bf16_to_float(stored[i]);
      const nvfp4::BlockScale scale = nvfp4::plain_scale(nvfp4::block_amax(block), outer);
      for (int i = 0; i < nvfp4::kBlock; ++i) {
        stored[i] = float_to_bf16(nvfp4::decode(nvfp4::encode(block[i], scale), scale.byte, outer.decode));
      }
    }
  }

  Tensor x;
  nvfp4::OuterScale outer;
};

}  // namespace

std::vector<float> calibrate(Backend& backend, const Model& model, const Weights& weights,
                             const EngineSettings& settings, Scorer::Rollouts rollouts) {
  constexpr std::uint16_t kMagnitudeBits = 0x7FFF;
  std::vector<float> amax(model.parameters.size());
  Scorer scorer(backend, model, weights, settings);
  scorer.filter_inputs([&](ParameterId weight, const Tensor& x) {
    if (model.precision.format(weight) != Format::kNvfp4) return x;
    const std::vector<std::uint16_t> values = fetch(backend, x);
    std::uint16_t largest = 0;  // Magnitudes are ordered as their bits are.
    for (Index row = 0; row < x.rows; ++row) {
      for (const std::uint16_t bits : std::span(values).subspan(row * x.stride, x.cols)) {
        largest = std::max<std::uint16_t>(largest, bits & kMagnitudeBits);
      }
    }
    amax[weight] = std::max(amax[weight], bf16_to_float(largest));
    return x;
  });
  scorer.score(rollouts, 1);
  std::ranges::replace(amax, 0.0F, 1.0F);  // Inputs that were all zero must not make the scale vanish.
  return amax;
}

StaticQuantizer::StaticQuantizer(Backend& backend, const Model& model, std::span<const float> input_amax)
    : backend_(backend),
      model_(model),
      input_amax_(input_amax),
      threads_(backend.is_gpu() ? std::max(1, static_cast<int>(std::thread::hardware_concurrency())) : 1) {}

Tensor StaticQuantizer::operator()(ParameterId weight, const Tensor& x) {
  if (model_.precision.format(weight) != Format::kNvfp4) return x;
  std::vector<std::uint16_t> values = fetch(backend_, x);
  const RowRounder rounding{{values.data(), x.dtype, x.rows, x.cols, x.stride},
                            nvfp4::outer_scale(input_amax_[weight], {.enabled = false})};
  threads_.run(x.rows, &RowRounder::round_row, &rounding);
  if (rounded_.bytes() < x.bytes()) {
    rounded_.build(
        backend_, [&](Arena& arena) { arena.take("rounded", x.dtype, x.rows, x.stride); },
        "imitating static scales", "lower engine.micro_batch_tokens");
  }
  upload<std::uint16_t>(backend_, rounded_.data(), values);
  return {rounded_.data(), x.dtype, x.rows, x.cols, x.stride};
}

}  // namespace halfbyte
