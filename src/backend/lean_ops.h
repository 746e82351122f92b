#pragma once

// Ops on optimizer state that is leaner than FP32, or that lies in host memory. Their arithmetic is written
// once, for four neighbouring elements: that many make one coalesced access of every type. Tensors are dense,
// [experts * rows, cols], and cols is a multiple of 4 (of 32, for an 8-bit moment).

#include "backend/weight_ops.h"
#include "formats/stochastic.h"

namespace halfbyte {

template <typename T>
struct alignas(4 * sizeof(T)) Four {
  HB_INLINE static Four& in(const Tensor& tensor, Index index) {
    return static_cast<Four*>(tensor.data)[index];
  }
  HB_INLINE T& operator[](int i) { return values[i]; }
  HB_INLINE const T& operator[](int i) const { return values[i]; }

  T values[4];
};

/// F32, BF16, or 24 bits: the upper 16 of each FP32 pattern, and the next 8 in `low`.
struct Floats {
  HB_INLINE Four<float> load(Index index) const {
    if (values.dtype == DType::kF32) return Four<float>::in(values, index);
    const Four<std::uint16_t> upper = Four<std::uint16_t>::in(values, index);
    const Four<std::uint8_t> lower = low ? Four<std::uint8_t>::in(low, index) : Four<std::uint8_t>{};
    Four<float> result{};
    HB_UNROLL
    for (int i = 0; i < 4; ++i)
      result[i] = from_bits(std::uint32_t{upper[i]} << 16 | std::uint32_t{lower[i]} << 8);
    return result;
  }

  /// BF16 rounds to nearest. 24 bits round by a byte of `noise` each, which by default is to nearest too.
  /// Returns what it stored.
  HB_INLINE Four<float> store(Index index, Four<float> four, std::uint32_t noise = 0x80808080U) const {
    if (values.dtype == DType::kF32) return Four<float>::in(values, index) = four;
    Four<std::uint16_t> upper{};
    Four<std::uint8_t> lower{};
    HB_UNROLL
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t bits =
          low ? drop_bits<8>(four[i], noise >> (8 * i)) : std::uint32_t{float_to_bf16(four[i])} << 8;
      upper[i] = static_cast<std::uint16_t>(bits >> 8);
      lower[i] = static_cast<std::uint8_t>(bits);
      four[i] = from_bits(bits << 8);
    }
    Four<std::uint16_t>::in(values, index) = upper;
    if (low) Four<std::uint8_t>::in(low, index) = lower;
    return four;
  }

  HB_INLINE Floats slice(Index first, Index count) const {
    return {values.slice(first, count), low.slice(first, count)};
  }

  Tensor values{};
  Tensor low{};
};

struct Convert {
  Floats from{};
  Floats to{};
};

/// Adafactor's estimate of a matrix's second moment (Shazeer and Stern): row * column / mean of the rows.
struct Factors {
  Tensor rows{};     ///< F32 [experts, rows]: the running mean of each row's squares.
  Tensor columns{};  ///< F32 [experts, cols].
  Tensor means{};    ///< F32 [experts, 1].
};

/// A gradient in INT8, under a BF16 scale for each 32 values. Each column is first divided by the root of its
/// factor, which is about what AdamW will divide it by, so that small columns are not lost beside large ones.
struct Int8Gradient {
  static constexpr int kFoursInBlock = 8;
  static constexpr float kLeastShare = 1e-4F;

  HB_INLINE explicit operator bool() const { return static_cast<bool>(codes); }

  /// Of the four columns at `index`. Before an expert's first update they are all 1. The floor is for a
  /// column that has had no gradient yet.
  HB_INLINE Four<float> divisors(Index index) const {
    const Index across = codes.cols / 4;
    const Index expert = index / across / factors.rows.cols;
    Four<float> result = Four<float>::in(factors.columns, expert * across + index % across);
    const float mean = factors.means.row<float>()[expert];
    HB_UNROLL
    for (int i = 0; i < 4; ++i) result[i] = mean > 0 ? sqrtf(result[i] / mean + kLeastShare) : 1.0F;
    return result;
  }

  HB_INLINE Four<float> load_divided(Index index) const {
    const Four<std::int8_t> own = Four<std::int8_t>::in(codes, index);
    const float scale = bf16_to_float(scales.row<std::uint16_t>()[index / kFoursInBlock]);
    return {{own[0] * scale, own[1] * scale, own[2] * scale, own[3] * scale}};
  }

  Tensor codes{};   ///< U8, read as signed. All zero bytes, here and in the next, are a gradient of zero.
  Tensor scales{};  ///< BF16 [experts * rows, cols / 32].
  Factors factors{};
};

struct WidenInt8 {
  HB_INLINE void widen(Index index) const {
    const Four<float> divisors = x.divisors(index);
    Four<float> four = x.load_divided(index);
    HB_UNROLL
    for (int i = 0; i < 4; ++i) four[i] *= divisors[i];
    Floats{y}.store(index, four);
  }

  Int8Gradient x{};
  Tensor y{};  ///< BF16.
};

/// Takes one gradient into the running means, under the rule's `gradient_scale` and `beta2`.
struct UpdateFactors {
  HB_INLINE float blend(float running, float sum_of_squares, Index count) const {
    return rule.beta2 * running + (1.0F - rule.beta2) * (sum_of_squares / static_cast<float>(count));
  }

  UpdateRule rule{};
  Tensor gradient{};  ///< F32 or BF16.
  Factors factors{};
};

/// As `Update`, but it leaves the new masters in `gradient`, from where they can be published without
/// crossing the host link again. A back end calls `advance` for each four, and then `keep_first`.
struct LeanUpdate {
  static constexpr int kFoursInBlock = mxfp8::kBlock / 4;
  /// A factored moment can be far too small for one element. AdamW's own steps stay below this.
  static constexpr float kMostDirection = 2;

  /// Returns the new first moments.
  HB_INLINE Four<float> advance(Index index) const {
    const Four<float> gradients = Floats{gradient}.load(index);
    Four<float> weights = master.load(index);
    Four<float> first = first_moment ? load_first(index) : Four<float>{};
    Four<float> second = second_moment ? Four<float>::in(second_moment, index) : Four<float>{};
    if (factors.rows) second = estimate_second(index);
    HB_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (factors.rows) {
        first[i] = rule.blend_first(first[i], gradients[i]);
        const float direction = rule.direction(first[i], second[i]);
        weights[i] = rule.move(weights[i], at_least(at_most(direction, kMostDirection), -kMostDirection));
      } else {
        weights[i] = first_moment ? rule.adamw(weights[i], gradients[i], first[i], second[i])
                                  : rule.sgd(weights[i], gradients[i]);
      }
    }
    if (second_moment) Four<float>::in(second_moment, index) = second;
    Floats{gradient}.store(index,
                           master.store(index, weights, static_cast<std::uint32_t>(key.child(index).bits())));
    return first;
  }

  /// `amax` is the largest magnitude among the new moments of the block of 32.
  HB_INLINE void keep_first(Index index, const Four<float>& first, float amax) const {
    if (!first_scales) {
      if (first_moment) Four<float>::in(first_moment, index) = first;
      return;
    }
    const std::uint32_t scale = mxfp8::scale_byte(amax);
    const std::uint64_t noise = key.child(index).bits() >> 32;
    Four<std::uint8_t> codes{};
    HB_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float scaled = first[i] * from_bits((254U - scale) << 23);
      codes[i] = static_cast<std::uint8_t>(
          encode_e4m3(dither_to_e4m3(scaled, static_cast<std::uint32_t>(noise >> (8 * i)))));
    }
    Four<std::uint8_t>::in(first_moment, index) = codes;
    if (index % kFoursInBlock == 0)
      first_scales.row<std::uint8_t>()[index / kFoursInBlock] = static_cast<std::uint8_t>(scale);
  }

  HB_INLINE Four<float> load_first(Index index) const {
    if (!first_scales) return Four<float>::in(first_moment, index);
    const Four<std::uint8_t> codes = Four<std::uint8_t>::in(first_moment, index);
    const std::uint32_t scale = first_scales.row<std::uint8_t>()[index / kFoursInBlock];
    Four<float> result{};
    HB_UNROLL
    for (int i = 0; i < 4; ++i) result[i] = mxfp8::decode(codes[i], scale);
    return result;
  }

  HB_INLINE Four<float> estimate_second(Index index) const {
    const Index across = gradient.cols / 4;
    const Index row = index / across;
    const Index expert = row / factors.rows.cols;
    const float mean = factors.means.row<float>()[expert];
    const float share = mean > 0 ? factors.rows.row<float>()[row] / mean : 0.0F;
    Four<float> result = Four<float>::in(factors.columns, index - (row - expert) * across);
    HB_UNROLL
    for (int i = 0; i < 4; ++i) result[i] *= share;
    return result;
  }

  UpdateRule rule{};
  RandomKey key{};  ///< Decides the rounding.
  Floats master{};
  Tensor gradient{};       ///< F32 or BF16.
  Tensor first_moment{};   ///< F32, or MXFP8's codes; absent for SGD.
  Tensor first_scales{};   ///< U8 [experts * rows, cols / 32], with the codes.
  Tensor second_moment{};  ///< F32. AdamW has this or `factors`, already updated.
  Factors factors{};
};

}  // namespace halfbyte
