#pragma once

// Vector arithmetic on one family's primitives. Two rules hold throughout kernels/:
// - No result depends on kLanes. Lanes hold separate outputs, and a sum across a row has 16 partial sums
//   whatever the vector width.
// - Inline code from outside the family's namespace is HB_INLINE. The linker keeps one copy of any other
//   inline function, the standard library's included, and it might be one that this CPU cannot run.

#include <cstdint>
#include <utility>

#include HB_SIMD_HEADER
#include "backend/cpu/layout.h"

namespace halfbyte::cpu::HB_FAMILY {

#ifdef HB_HAS_PAIR_DOT
inline constexpr bool kHasPairDot = true;
#else
inline constexpr bool kHasPairDot = false;
#endif

inline constexpr int kPanelVectors = kPanel / kLanes;
inline constexpr float kInfinity = __builtin_inff();

HB_INLINE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
HB_INLINE constexpr Index greater(Index a, Index b) { return a > b ? a : b; }

/// The length of a row buffer for `count` values: whole panels, so that loops over it have no tails.
HB_INLINE constexpr Index padded(Index count) { return (count + kPanel - 1) & -kPanel; }

/// A row stride for `count` floats that is an odd number of cache lines, so that rows spread over all sets.
HB_INLINE constexpr Index odd_stride(Index count) { return padded(count) | kPanel; }

template <typename Vector = Floats>
HB_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

/// Stores through the element's type, so that the compiler knows what the store cannot change.
HB_INLINE void store(float* to, Floats vector) {
  using Unaligned [[gnu::aligned(4)]] = Floats;
  *reinterpret_cast<Unaligned*>(to) = vector;
}

HB_INLINE void store(std::uint32_t* to, Words vector) {
  using Unaligned [[gnu::aligned(4)]] = Words;
  *reinterpret_cast<Unaligned*>(to) = vector;
}

/// Asks for `bytes` from `offset` bytes past `base`, which need not be in any allocation.
HB_INLINE void prefetch(const void* base, Index offset, Index bytes) {
  const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(base) + offset;
  for (Index line = 0; line < bytes; line += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(first + line), 0, 2);  // NOLINT(*-no-int-to-ptr)
}

HB_INLINE Floats splat(float value) { return value - Floats{}; }
HB_INLINE Words splat(std::uint32_t value) { return value - Words{}; }
HB_INLINE Words as_words(Floats values) { return __builtin_bit_cast(Words, values); }
HB_INLINE Floats as_floats(Words bits) { return __builtin_bit_cast(Floats, bits); }
HB_INLINE Ints as_ints(Words bits) { return __builtin_bit_cast(Ints, bits); }
HB_INLINE Floats magnitudes(Floats values) { return as_floats(as_words(values) & 0x7FFFFFFFU); }
HB_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

/// Runs scalar code in each of 16 lanes. The compiler vectorizes this only if it stays a loop.
template <typename Body>
HB_INLINE void for_lanes(const Body& body) {
#pragma GCC ivdep
#pragma GCC unroll 1
  for (Index lane = 0; lane < kPanel; ++lane) body(lane);
}

/// Which of the lanes that hold elements `first` and up hold one before `end`.
HB_INLINE Ints lanes_before(Index end, Index first) {
  Ints lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < static_cast<std::int32_t>(end - first);
}

/// `float_to_bf16`, in the low half of each word.
HB_INLINE Words bf16_bits(Floats values) {
  const Words bits = as_words(values);
  return values == values ? (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16 : splat(0x7FFFU);
}

HB_INLINE Floats bf16_rounded(Floats values) { return as_floats(bf16_bits(values) << 16); }

/// e^x within an ulp or so. It is 0 below -87 and stops growing at 88; a NaN stays a NaN.
HB_INLINE Floats exp(Floats x) {
  constexpr float kShifter = 0x1.8p23F + 127;  // Adding it leaves a biased exponent in the low bits.
  const Floats bounded = x > 88.0F ? splat(88.0F) : x;
  const Floats shifted = fma(bounded, splat(0x1.715476p0F), splat(kShifter));
  const Floats power = shifted - kShifter;
  const Floats rest = fma(power, splat(0x1.05c61p-29F), fma(power, splat(-0x1.62e43p-1F), bounded));
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F};
  Floats series = splat(1.0F / 5040);
  for (const float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  return x < -87.0F ? Floats{} : series * as_floats(as_words(shifted) << 23);
}

HB_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }

/// The derivative of x * sigmoid(x).
HB_INLINE Floats silu_slope(Floats x) {
  const Floats open = sigmoid(x);
  return open * (1.0F + x * (1.0F - open));
}

template <int kDistance, int... kLane>
HB_INLINE Floats swap_lanes(Floats vector, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(vector, vector, (kLane ^ kDistance)...);
}

/// Combines the lanes by halves.
template <int kDistance = kLanes / 2, typename Combine>
HB_INLINE float fold(Floats vector, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return vector[0];
  } else {
    const Floats other = swap_lanes<kDistance>(vector, std::make_integer_sequence<int, kLanes>());
    return fold<kDistance / 2>(combine(vector, other), combine);
  }
}

/// Sums [0, padded(count)) as 16 partial sums with `partial = step(partial, i)`, where `i` is the first
/// element of a vector, then adds those by halves.
template <typename Step>
HB_INLINE float sum_over(Index count, const Step& step) {
  Floats partial[kPanelVectors] = {};
  for (Index i = 0; i < count; i += kPanel) {
    for (Index v = 0; v < kPanelVectors; ++v) partial[v] = step(partial[v], i + v * kLanes);
  }
  for (int half = kPanelVectors / 2; half > 0; half /= 2) {
    for (int v = 0; v < half; ++v) partial[v] += partial[v + half];
  }
  return fold(partial[0], [](Floats a, Floats b) { return a + b; });
}

/// Both rows are padded with zeros.
HB_INLINE float dot(const float* a, const float* b, Index count) {
  return sum_over(count, [=](Floats sum, Index i) { return fma(load(a + i), load(b + i), sum); });
}

/// The largest of a padded row's first `count` values, NaNs aside. Of two zeros, it is the positive one.
HB_INLINE float peak_of(const float* values, Index count) {
  const auto larger = [](Floats a, Floats b) { return b > a ? b : a; };
  Floats peak = splat(-kInfinity);
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {  // Off the one chain that each step must wait for.
    Floats own = splat(-kInfinity);
#pragma GCC unroll 4
    for (Index v = 0; v < 4; ++v) own = larger(own, load(values + i + v * kLanes));
    peak = larger(peak, own);
  }
  for (; i < count; i += kLanes) peak = lanes_before(count, i) ? larger(peak, load(values + i)) : peak;
  return fold(peak, larger) + 0.0F;
}

/// Writes exp(values - peak), padded with zeros, and returns its sum. `weights` may be `values`.
HB_INLINE float exponentiate(const float* values, Index count, float peak, float* weights) {
  return sum_over(count, [=](Floats sum, Index i) {
    const Floats weight = lanes_before(count, i) ? exp(load(values + i) - peak) : Floats{};
    store(weights + i, weight);
    return sum + weight;
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
