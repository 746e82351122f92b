#include "backend/cpu/kernels/quantize.h"

#include "backend/cpu/kernels/ops.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

struct ScaleLanes {
  std::uint32_t byte[kPanel];
  float value[kPanel];
  float factor[kPanel];

  HB_INLINE void set(Index lane, const nvfp4::BlockScale& scale) {
    byte[lane] = scale.byte;
    value[lane] = scale.value;
    factor[lane] = scale.factor;
  }

  HB_INLINE nvfp4::BlockScale operator[](Index lane) const { return {byte[lane], value[lane], factor[lane]}; }
};

/// The rounding of `round_to_e2m1` and `encode_e2m1`. Magnitudes compare as their bits do, and integer limits
/// are single instructions.
struct E2m1Lanes {
  HB_INLINE explicit E2m1Lanes(Floats sizes) {
    const Ints bits = as_ints(as_words(sizes));
    const Ints most = as_ints(as_words(splat(kE2m1Max)));
    const Ints one = as_ints(as_words(splat(1.0F)));
    const Ints clamped = bits < most ? bits : most;
    const Ints binade = clamped & 0x7F800000;
    shifter = __builtin_bit_cast(Floats, (binade > one ? binade : one) + (22 << 23));
    shifted = __builtin_bit_cast(Floats, clamped) + shifter;
  }

  HB_INLINE Floats values() const { return shifted - shifter; }
  HB_INLINE Words codes() const {
    return (as_words(shifted) + (as_words(shifter) >> 22) - 2 * (127U + 22U)) & 7U;
  }

  Floats shifter;
  Floats shifted;
};

/// `nvfp4::block_error` in each lane, for both candidates: one's long chain of steps hides the other's.
template <ErrorMetric kMetric, ErrorPath kPath>
void sum_errors(const float* values, const ScaleLanes (&scales)[2], const OuterLanes& outer,
                float (&errors)[2][kPanel]) {
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    Floats totals[2] = {};
#pragma GCC unroll 1
    for (Index i = 0; i < nvfp4::kBlock; ++i) {
      const Floats size = magnitudes(load(values + i * kPanel + lane));
#pragma GCC unroll 2
      for (Index which = 0; which < 2; ++which) {
        const Floats rounded =
            E2m1Lanes(size * load(scales[which].factor + lane)).values() * load(scales[which].value + lane);
        const Floats residual = kPath == ErrorPath::kStrict
                                    ? (rounded * load(outer.amax + lane)) / outer.range - size
                                    : rounded - size * load(outer.encode + lane);
        totals[which] += kMetric == ErrorMetric::kMse ? residual * residual : magnitudes(residual);
      }
    }
    store(errors[0] + lane, totals[0]);
    store(errors[1] + lane, totals[1]);
  }
}

auto* error_function(const FourOverSix& options) {
  using enum ErrorMetric;
  using enum ErrorPath;
  if (options.error == kMse)
    return options.error_path == kStrict ? sum_errors<kMse, kStrict> : sum_errors<kMse, kFp16>;
  return options.error_path == kStrict ? sum_errors<kMae, kStrict> : sum_errors<kMae, kFp16>;
}

/// `nvfp4::choose_scale` in each lane.
HB_INLINE ScaleLanes choose_scales(const float* values, const OuterLanes& outer, const FourOverSix& options) {
  float amax[kPanel];
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    Ints largest{};  // Magnitudes order as their bits do. A NaN's block is lost in any case.
    for (Index i = 0; i < nvfp4::kBlock; ++i) {
      const Ints size = as_ints(as_words(magnitudes(load(values + i * kPanel + lane))));
      largest = size > largest ? size : largest;
    }
    store(amax + lane, __builtin_bit_cast(Floats, largest));
  }
  ScaleLanes candidates[2];
  ScaleLanes& chosen = candidates[0];
  ScaleLanes& four = candidates[1];
  if (!options.enabled) {
    for_lanes([&](Index lane) { chosen.set(lane, nvfp4::plain_scale(amax[lane], outer[lane])); });
    return chosen;
  }
  for_lanes([&](Index lane) { chosen.set(lane, nvfp4::candidate_scale(amax[lane], outer[lane], false)); });
  for_lanes([&](Index lane) { four.set(lane, nvfp4::candidate_scale(amax[lane], outer[lane], true)); });
  float errors[2][kPanel];
  error_function(options)(values, candidates, outer, errors);
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    const Ints is_better = load(errors[1] + lane) < load(errors[0] + lane);
    store(chosen.byte + lane, is_better ? load<Words>(four.byte + lane) : load<Words>(chosen.byte + lane));
    store(chosen.value + lane, is_better ? load(four.value + lane) : load(chosen.value + lane));
    store(chosen.factor + lane, is_better ? load(four.factor + lane) : load(chosen.factor + lane));
  }
  return chosen;
}

/// Magnitudes order as their bits do, with NaNs above all.
template <typename Bits>
HB_INLINE Bits largest_bits(const Tensor& x, Bits mask) {
  Bits largest = 0;
  for (Index row = 0; row < x.rows; ++row) {
    const Bits* values = x.row<Bits>(row);
    for (Index i = 0; i < x.cols; ++i) {
      const auto size = static_cast<Bits>(load<Bits>(values + i) & mask);
      largest = size > largest ? size : largest;
    }
  }
  return largest;
}

HB_INLINE float amax_of_row(const float* values, Index count) {
  return amax_of(dense(const_cast<float*>(values), DType::kF32, 1, count));
}

float amax_in_parallel(Workers& workers, const Tensor& x) {
  auto* amax = workers.fresh_scratch().take<float>(x.rows);
  workers.for_ranges(x.rows, x.cols / 4, [&](Index first, Index end, Scratch&) {
    for (Index row = first; row < end; ++row) amax[row] = amax_of(x.slice(row, 1));
  });
  return amax_of_row(amax, x.rows);
}

/// An MXFP8 block as BF16, which holds its values exactly down to 2^-133. A block that is not finite is NaN.
void round_to_mxfp8(const float* block, std::uint16_t* decoded) {
  const float amax = amax_of_row(block, mxfp8::kBlock);
  const std::uint32_t scale = mxfp8::scale_byte(amax);
#pragma GCC unroll 1
  for (Index i = 0; i < mxfp8::kBlock; ++i)
    decoded[i] = float_to_bf16(mxfp8::decode(mxfp8::encode(block[i], scale), scale));
  if (!(amax <= kFloatMax)) __builtin_memset(decoded, 0xFF, mxfp8::kBlock * sizeof *decoded);
}

void encode_mxfp8_row(const Quantize& op, Index row, const float* values) {
  for (Index first = 0; first < op.x.cols; first += mxfp8::kBlock) {
    const std::uint32_t scale = mxfp8::scale_byte(amax_of_row(values + first, mxfp8::kBlock));
    op.y.scales.row<std::uint8_t>(row)[first / mxfp8::kBlock] = static_cast<std::uint8_t>(scale);
    std::uint8_t* codes = op.y.codes.row<std::uint8_t>(row) + first;
#pragma GCC unroll 1
    for (Index i = 0; i < mxfp8::kBlock; ++i)
      codes[i] = static_cast<std::uint8_t>(mxfp8::encode(values[first + i], scale));
  }
}

/// Encodes the 16 x 16 values at (top, left), of which `rows` rows exist, in the checkpoint layout.
void encode_square(const Quantize& op, Index top, Index left, Index rows, const OuterLanes& outer) {
  alignas(64) float square[kPanel * nvfp4::kBlock] = {};
  alignas(64) float values[nvfp4::kBlock * kPanel];
  for (Index row = 0; row < rows; ++row)
    read_row(columns(op.x, left, nvfp4::kBlock), top + row, square + row * nvfp4::kBlock);
  std::uint32_t codes[2][kPanel] = {};
  std::uint8_t scales[kPanel];
  if (op.quantizer.scope == Scope::kTile16) {
    const nvfp4::BlockScale scale = nvfp4::choose_tile_scale(square, outer[0], op.quantizer.four_over_six);
    __builtin_memset(scales, static_cast<int>(scale.byte), sizeof scales);
    for (Index i = 0; i < kPanel * nvfp4::kBlock; ++i) {
      codes[i / 8 % 2][i / nvfp4::kBlock] |= nvfp4::encode(square[i], scale) << Nvfp4Tile::shift(i);
    }
  } else {
    transpose(square, nvfp4::kBlock, kPanel, nvfp4::kBlock, values, kPanel);
    encode_nvfp4(values, outer, op.quantizer.four_over_six, codes, scales);
  }
  for (Index row = 0; row < rows; ++row) {
    const auto code = [&](Index i) { return codes[i / 8][row] >> Nvfp4Tile::shift(i) & 15U; };
    std::uint8_t* bytes = op.y.codes.row<std::uint8_t>(top + row) + left / 2;
    for (Index i = 0; i < nvfp4::kBlock; i += 2)
      bytes[i / 2] = static_cast<std::uint8_t>(code(i) | code(i + 1) << 4);
    op.y.scales.row<std::uint8_t>(top + row)[left / nvfp4::kBlock] = scales[row];
  }
}

}  // namespace

void encode_nvfp4(const float* values, const OuterLanes& outer, const FourOverSix& options,
                  std::uint32_t (&codes)[2][kPanel], std::uint8_t (&scales)[kPanel]) {
  const ScaleLanes chosen = choose_scales(values, outer, options);
  for (Index lane = 0; lane < kPanel; lane += kLanes) {
    const Floats factor = load(chosen.factor + lane);
    for (Index half = 0; half < 2; ++half) {
      Words word{};
#pragma GCC unroll 8
      for (Index i = 0; i < 8; ++i) {
        const Floats scaled = load(values + (half * 8 + i) * kPanel + lane) * factor;
        const Words sign = __builtin_bit_cast(Words, scaled < 0.0F) & 8U;
        word |= (E2m1Lanes(magnitudes(scaled)).codes() | sign) << Nvfp4Tile::shift(i);
      }
      store(&codes[half][lane], word);
    }
  }
  for_lanes([&](Index lane) { scales[lane] = static_cast<std::uint8_t>(chosen.byte[lane]); });
}

float amax_of(const Tensor& x) {
  return x.dtype == DType::kF32 ? from_bits(largest_bits<std::int32_t>(x, 0x7FFFFFFF))
                                : bf16_to_float(largest_bits<std::int16_t>(x, 0x7FFF));
}

void RowQuantizer::add(Index row, const float* values) {
  if (y_) add(row, values, amax_of_row(values, y_.values.cols));
}

void RowQuantizer::add(Index row, const float* values, float amax) {
  if (y_.quantizer.format == Format::kMxfp8) {
    *y_.outer.row<float>(row) = 1.0F;
    for (Index first = 0; first < y_.values.cols; first += mxfp8::kBlock) {
      round_to_mxfp8(values + first, y_.values.row<std::uint16_t>(row) + first);
    }
    return;
  }
  const nvfp4::OuterScale outer = nvfp4::outer_scale(amax, y_.quantizer.four_over_six);
  *y_.outer.row<float>(row) = published_scale(outer);
  for (Index block = 0; block < y_.values.cols / nvfp4::kBlock; ++block) {
    __builtin_memcpy(blocks_[waiting_], values + block * nvfp4::kBlock, sizeof blocks_[0]);
    outer_.set(waiting_, outer);
    targets_[waiting_] = blocks_of(y_, row) + block;
    if (++waiting_ == kPanel) finish();
  }
}

void RowQuantizer::finish() {
  if (waiting_ == 0) return;
  for (Index lane = waiting_; lane < kPanel; ++lane) {
    __builtin_memcpy(blocks_[lane], blocks_[0], sizeof blocks_[0]);
    outer_.set(lane, outer_[0]);
  }
  alignas(64) float values[nvfp4::kBlock * kPanel];
  std::uint32_t codes[2][kPanel];
  std::uint8_t scales[kPanel];
  transpose(reinterpret_cast<const float*>(blocks_), nvfp4::kBlock, kPanel, nvfp4::kBlock, values, kPanel);
  encode_nvfp4(values, outer_, y_.quantizer.four_over_six, codes, scales);

  const Words offset = splat(kCodeOffset * 0x01010101U);
  for (Index first = 0; first < waiting_; first += kLanes) {
    Words doubled[4];
    expand_codes(kSignedCodes, codes, first, doubled);
    const Floats scale = load_e4m3(scales + first) * 0.25F;
    ByteDot offsets;
    for (const Words bytes : doubled) offsets.add(offset, bytes);
    const Floats correction = to_floats(-offsets.total()) * scale;
    for (Index lane = 0; lane < lesser(kLanes, waiting_ - first); ++lane) {
      // Field by field: a wide read of a block that was just put together would stall.
      ActivationBlock& block = *targets_[first + lane];
      for (Index i = 0; i < 4; ++i) {
        const std::uint32_t bytes = doubled[i][lane];
        __builtin_memcpy(block.doubled + 4 * i, &bytes, sizeof bytes);
      }
      block.scale = scale[lane];
      block.correction = correction[lane];
      __builtin_memset(block.unused, 0, sizeof block.unused);
    }
  }
  waiting_ = 0;
}

void read_quantized_row(const QuantizedRows& x, Index row, Index first, Index count, float* to,
                        Index panel_stride) {
  if (x.quantizer.format == Format::kMxfp8) {
    return read_row(columns(decoded_mxfp8(x), first, count), row, to, panel_stride);
  }
  const float outer = *x.outer.row<float>(row);
  const ActivationBlock* block = blocks_of(x, row) + first / nvfp4::kBlock;
  for (Index done = 0; done < count; done += nvfp4::kBlock, ++block, to += panel_stride) {
    const float scale = 2 * block->scale;
    for (Index i = 0; i < nvfp4::kBlock; i += kLanes)
      store(to + i, bf16_rounded((to_floats(load_bytes(block->doubled + i)) * scale) * outer));
  }
}

void run(Workers& workers, const QuantizeRows& op) {
  const bool shares_scale = op.y.quantizer.format == Format::kNvfp4 && op.y.quantizer.scope != Scope::kRow;
  const float amax = shares_scale ? amax_in_parallel(workers, op.x) : 0.0F;
  workers.for_ranges(op.x.rows, kQuantizeCost * op.x.cols, [&](Index first, Index end, Scratch& scratch) {
    float* values = take_row(scratch, op.x.cols);
    RowQuantizer quantizer(op.y);
    for (Index row = first; row < end; ++row) {
      read_row(op.x, row, values);
      quantizer.add(row, values, shares_scale ? amax : amax_of_row(values, op.x.cols));
    }
    quantizer.finish();
  });
}

void run(Workers& workers, const Quantize& op) {
  if (op.quantizer.format == Format::kMxfp8) {
    return workers.for_ranges(op.x.rows, op.x.cols, [&](Index first, Index end, Scratch& scratch) {
      float* values = take_row(scratch, op.x.cols);
      for (Index row = first; row < end; ++row) {
        read_row(op.x, row, values);
        encode_mxfp8_row(op, row, values);
      }
    });
  }
  const bool by_row = op.quantizer.scope == Scope::kRow;
  const float amax = by_row ? 0.0F : amax_in_parallel(workers, op.x);
  const Index cost = kQuantizeCost * kPanel * op.x.cols;
  workers.for_ranges(ceil_div(op.x.rows, kPanel), cost, [&](Index first, Index end, Scratch&) {
    for (Index top = first * kPanel; top < end * kPanel; top += kPanel) {
      const Index rows = lesser(kPanel, op.x.rows - top);
      OuterLanes outer;
      for (Index lane = 0; lane < kPanel; ++lane) {
        const Index row = top + lane;
        outer.set(lane, nvfp4::outer_scale(by_row && lane < rows ? amax_of(op.x.slice(row, 1)) : amax,
                                           op.quantizer.four_over_six));
        if (row < op.amax.rows) *op.amax.row<float>(row) = outer.amax[lane];
        if (row < op.y.decode_scale.rows) *op.y.decode_scale.row<float>(row) = outer.decode[lane];
      }
      for (Index left = 0; left < op.x.cols; left += nvfp4::kBlock) encode_square(op, top, left, rows, outer);
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
