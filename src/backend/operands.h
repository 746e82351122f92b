#pragma once

// The values that ops exchange besides plain tensors. Their sizes are the same on every device, so a
// memory plan needs no device; the arrangement of the bytes is private to each back end.

#include "core/tensor.h"
#include "formats/format.h"
#include "formats/int8.h"

namespace halfbyte {

/// Published weights: `experts` matrices of [rows (outputs), cols (inputs)], in a private layout.
struct Matrix {
  static constexpr Index kPadding = 64;    ///< A back end may pad rows and columns to this multiple.
  static constexpr Index kScaleRows = 16;  ///< Rows that share an entry of `outer`.

  Format format = Format::kBf16;
  Index experts = 1;
  Index rows = 0;
  Index cols = 0;
  void* data = nullptr;    ///< `expert_bytes()` for each expert in turn. Padding holds anything until packed.
  float* outer = nullptr;  ///< NVFP4's decode scales, [experts, scale_rows()]: stacked parts may differ.

  HB_INLINE explicit operator bool() const { return data != nullptr; }
  HB_INLINE Index scale_rows() const { return round_up(rows, kPadding) / kScaleRows; }

  HB_INLINE Index expert_bytes() const {
    const Index values = round_up(rows, kPadding) * round_up(cols, kPadding);
    return values * bits_per_code(format) / 8 + (is_quantized(format) ? values / block_size(format) : 0);
  }

  /// Experts [first, first + count).
  HB_INLINE Matrix slice(Index first, Index count) const {
    return {format,
            count,
            rows,
            cols,
            static_cast<std::byte*>(data) + first * expert_bytes(),
            outer == nullptr ? nullptr : outer + first * scale_rows()};
  }
};

/// Quantized activations, ready to be the input of a `Linear` whose weights have the same format.
struct QuantizedRows {
  Quantizer quantizer{};
  Tensor values{};           ///< [rows, cols] with two bytes for each value; each row's bytes are private.
  Tensor outer{};            ///< [rows, 1] F32: each row's decode scale (1 for MXFP8).
  bool holds_codes = false;  ///< For a back end that has two layouts of `values` to tell its own kernels.

  HB_INLINE explicit operator bool() const { return static_cast<bool>(values); }
  HB_INLINE QuantizedRows top(Index count) const { return {quantizer, values.top(count), outer.top(count)}; }
};

/// A quantized matrix as checkpoints store it, in dense tensors.
struct Encoded {
  Tensor codes{};         ///< U8. NVFP4: [rows, cols / 2], even element low. MXFP8: [rows, cols].
  Tensor scales{};        ///< U8 [rows, cols / block].
  Tensor decode_scale{};  ///< F32 [rows, 1], or [1, 1] when all rows share it. NVFP4 only.
};

/// One layer's keys and values for `slots` tokens, in a private layout. A slot that was never written may
/// hold any bits.
struct KvStore {
  /// Of one head's key or value.
  HB_INLINE Index row_bytes() const {
    return dtype == DType::kU8 ? head_dim + head_dim / int8::kBlock : head_dim * size_of(dtype);
  }

  void* keys = nullptr;  ///< slots * heads * row_bytes().
  void* values = nullptr;
  DType dtype = DType::kBf16;  ///< U8 for INT8's codes and scales, which only paged batches read.
  Index slots = 0;             ///< A multiple of kPageTokens.
  int heads = 0;
  int head_dim = 0;
  bool is_int8 = false;  ///< Whether what is stored is first rounded to INT8, whatever `dtype` then holds it.
};

/// The rows of a grouped product: each token once for each of its experts, sorted by expert, then token.
struct Dispatch {
  Tensor offsets{};    ///< I32 [experts + 1, 1]: expert e owns sorted rows [offsets[e], offsets[e + 1]).
  Tensor tokens{};     ///< I32 [tokens * top_k, 1]: the token of each sorted row.
  Tensor positions{};  ///< I32 [tokens, top_k], dense: the sorted row of each of a token's slots.
};

/// Thin matrices beside a wide one, each of which covers some of its columns: one factor of each of a
/// linear's low-rank adapters. The tensors have the activations' type, and a rank is a multiple of
/// `kRankMultiple`.
struct LowRank {
  static constexpr int kMostFactors = 4;
  static constexpr int kRankMultiple = 8;

  struct Factor {
    Tensor weight{};       ///< [experts * rank, width], dense.
    Tensor thin{};         ///< [rows, rank], dense.
    int first = 0;         ///< The first of the wide tensor's `width` columns.
    float multiplier = 1;  ///< For `Shrink`.
  };

  HB_INLINE const Factor* begin() const { return factors; }
  HB_INLINE const Factor* end() const { return factors + count; }

  Factor factors[kMostFactors] = {};
  int count = 0;
};

/// A sum that is yet to be formed, in FP32, from zero and in this order, for each token t:
///   sum over slots s of routed[positions[t, s]] * weights[t, s],  then  + direct[t] * direct_weight[t].
/// Either half may be absent; an absent weight is 1. The whole is then multiplied by `multiplier`.
struct Branch {
  Tensor routed{};         ///< [tokens * top_k, hidden].
  Tensor positions{};      ///< I32 [tokens, top_k], dense.
  Tensor weights{};        ///< F32 [tokens, top_k], dense.
  Tensor direct{};         ///< [tokens, hidden].
  Tensor direct_weight{};  ///< F32 [tokens, 1].
  float multiplier = 1;

  HB_INLINE explicit operator bool() const { return routed || direct; }
};

}  // namespace halfbyte
