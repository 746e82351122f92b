#pragma once

// Ops that fit the rounding of NVFP4 weights to a model's activations, and that measure what is left. Their
// tensors are dense unless they are activations. The arithmetic of a block is written once, for both devices.

#include <cmath>

#include "backend/forward_ops.h"
#include "formats/calibrated.h"

namespace halfbyte {

/// How to round a matrix of [experts * rows, cols]: see formats/calibrated.h.
struct Rounding {
  Tensor offsets{};  ///< U8, read as signed.
  Tensor scales{};   ///< U8 [experts * rows, cols / 16].
  Tensor amax{};     ///< F32 [experts, 1], which gives the outer scale.

  HB_INLINE explicit operator bool() const { return static_cast<bool>(offsets); }
};

/// As `Pack` into NVFP4, under a calibrated rounding.
struct PackCalibrated {
  Tensor x{};
  Rounding rounding{};
  Matrix y{};
};

/// Weighs a linear's input rows by how much an error in their products matters:
/// y[row] = x[token or row] * weights[token, slot] / rms(residual[token]), where row = positions[token,
/// slot]. Dividing by the residual stream's size keeps a few tokens with massive activations from outweighing
/// all others.
struct WeighRows {
  Tensor x{};
  bool is_sorted = false;  ///< Whether x has a row for each of y's, rather than for each token.
  Tensor positions{};  ///< Optional, as in `Branch`; without it a token has one slot, whose row is the token.
  Tensor weights{};    ///< Optional F32 [tokens, slots].
  Tensor residual{};   ///< [tokens, hidden].
  Tensor y{};
};

/// Rounds each row w of a matrix to q so that (w - q) H (w - q)^T is small, H being the Gram matrix of its
/// inputs.
///
/// This is GPTQ (Frantar et al.) in the form of LDLQ (Chee et al.), which needs no inverse. With H = R^T R
/// and R upper triangular, columns are rounded from last to first, and each aims at its own weight plus the
/// errors so far, weighted by its row of R. A block tries eight scales and keeps the best.
struct FitRounding {
  static constexpr int kBlock = nvfp4::kBlock;
  static constexpr int kScales = 8;
  using Square = float[kBlock][kBlock];

  /// H's diagonal entry after damping. An input that was never seen counts as a little of the mean one.
  HB_INLINE static float damped(float entry, float mean, float damping) {
    return mean > 0 ? entry + damping * (entry + 0.05F * mean) : 1.0F;
  }

  /// Turns a column of H's rows [k, k + 16), less the products of the rows above, into R's. `count` rows of
  /// `diagonal`, which is R's block at (k, k), are known.
  HB_INLINE static void solve_column(const Square& diagonal, float (&column)[kBlock], int count = kBlock) {
    HB_UNROLL
    for (int a = 0; a < count; ++a) {
      HB_UNROLL
      for (int b = 0; b < a; ++b) column[a] -= diagonal[b][a] * column[b];
      column[a] /= diagonal[a][a];
    }
  }

  /// The Cholesky factor of a block on the diagonal, in its upper triangle.
  HB_INLINE static void factor(Square& block) {
    for (int j = 0; j < kBlock; ++j) {
      float column[kBlock];
      for (int a = 0; a < kBlock; ++a) column[a] = block[a][j];
      solve_column(block, column, j);
      float pivot = column[j];
      for (int a = 0; a < j; ++a) {
        block[a][j] = column[a];
        pivot -= column[a] * column[a];
      }
      block[j][j] = sqrtf(at_least(pivot, at_least(0x1p-12F * magnitude(column[j]), 0x1p-100F)));
    }
  }

  /// One row's block of 16 weights.
  struct Block {
    /// The cost of each of `Count` scales from `first` on, side by side so that a CPU vectorizes it.
    template <int Count>
    HB_INLINE void try_scales(std::uint32_t first, float* costs) const {
      float steps[Count];
      float factors[Count];
      float errors[kBlock][Count];
      for (int c = 0; c < Count; ++c) {
        steps[c] = decode_e4m3(first + c) * outer.decode;
        factors[c] = 1.0F / steps[c];
        costs[c] = 0;
      }
      HB_UNROLL
      for (int i = kBlock - 1; i >= 0; --i) {
        float pulls[Count];
        for (int c = 0; c < Count; ++c) pulls[c] = later[i];
        HB_UNROLL
        for (int j = i + 1; j < kBlock; ++j) {
          for (int c = 0; c < Count; ++c) pulls[c] += diagonal[i][j] * errors[j][c];
        }
        const float inverse = 1.0F / diagonal[i][i];
        for (int c = 0; c < Count; ++c) {
          const float target = weights[i] + pulls[c] * inverse;
          const float size = round_to_e2m1(magnitude(target) * factors[c]) * steps[c];
          const float rounded = target < 0 ? -size : size;
          const float miss = (target - rounded) * diagonal[i][i];
          errors[i][c] = weights[i] - rounded;
          costs[c] += miss * miss;
        }
      }
    }

    /// The scales run from one that clips the largest target a little to one that maps it below 4.
    template <int Together>
    HB_INLINE std::uint32_t best_scale() const {
      constexpr std::uint32_t kLargestByte = 0x7E;
      float amax = 0;
      HB_UNROLL
      for (int i = 0; i < kBlock; ++i)
        amax = at_least(magnitude(weights[i] + later[i] / diagonal[i][i]), amax);
      const std::uint32_t plain = nvfp4::plain_scale(amax, outer).byte;
      const std::uint32_t least = plain < 2                            ? 1
                                  : plain + kScales > kLargestByte + 2 ? kLargestByte + 1 - kScales
                                                                       : plain - 1;
      std::uint32_t best = least;
      float lowest = kFloatMax;
      for (std::uint32_t first = least; first < least + kScales; first += Together) {
        float costs[Together];
        try_scales<Together>(first, costs);
        for (int c = 0; c < Together; ++c) {
          best = costs[c] < lowest ? first + c : best;
          lowest = at_most(costs[c], lowest);
        }
      }
      return best;
    }

    /// Writes the offsets under this scale, and the errors that publishing them will leave.
    HB_INLINE void round(std::uint32_t scale_byte, std::int8_t* offsets, float (&errors)[kBlock]) const {
      constexpr float kShifter = 0x1.8p23F;  // Adding it rounds to a whole number.
      const nvfp4::BlockScale scale = calibrated::scale_of(scale_byte, outer);
      HB_UNROLL
      for (int i = kBlock - 1; i >= 0; --i) {
        float pull = later[i];
        HB_UNROLL
        for (int j = i + 1; j < kBlock; ++j) pull += diagonal[i][j] * errors[j];
        const float units = pull / diagonal[i][i] * scale.factor / calibrated::kOffsetUnit;
        offsets[i] =
            static_cast<std::int8_t>((at_least(at_most(units, 127.0F), -127.0F) + kShifter) - kShifter);
        const std::uint32_t code = encode_e2m1(calibrated::shifted(weights[i], offsets[i], scale));
        errors[i] = weights[i] - nvfp4::decode(code, scale_byte, outer.decode);
      }
    }

    const Square& diagonal;  ///< R's.
    nvfp4::OuterScale outer;
    float weights[kBlock] = {};
    float later[kBlock] = {};  ///< For each column, the later blocks' errors times its row of R.
  };

  Tensor x{};        ///< BF16 [experts * rows, cols].
  Tensor grams{};    ///< F32 [experts * cols, cols]: each expert's H. It is overwritten.
  Tensor damping{};  ///< F32 [experts, 1]: the share by which H's diagonal grows.
  Rounding y{};
};

/// y[row] = KL(p || q) over the whole vocabulary, for logits that `Head` has seen at temperature 1.
struct KlDivergence {
  Tensor p_logits{};
  const HeadResult* p_results = nullptr;
  Tensor q_logits{};
  const HeadResult* q_results = nullptr;
  Tensor y{};  ///< F32 [rows, 1].
};

/// d_p_logits[row] = d_y[row] * p * (log p - log q - y[row]), once `kl` has run.
struct KlBackward {
  KlDivergence kl{};
  Tensor d_y{};  ///< F32 [rows, 1].
  Tensor d_p_logits{};
};

}  // namespace halfbyte
