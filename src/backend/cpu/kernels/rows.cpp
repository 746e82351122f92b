#include "backend/cpu/kernels/rows.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

HB_INLINE Floats widen(const float* from) { return load(from); }
HB_INLINE Floats widen(const std::uint16_t* from) { return as_floats(load_halves(from) << 16); }
HB_INLINE void narrow(float* to, Floats values) { store(to, values); }
HB_INLINE void narrow(std::uint16_t* to, Floats values) { store_halves(to, bf16_bits(values)); }

template <typename T>
HB_INLINE void read_values(const T* from, Index count, float* to, Index panel_stride) {
  const auto read_panel = [&](const T* panel) {
    for (Index i = 0; i < kPanel; i += kLanes) store(to + i, widen(panel + i));
  };
  for (; count >= kPanel; count -= kPanel, from += kPanel, to += panel_stride) read_panel(from);
  if (count <= 0) return;
  T tail[kPanel] = {};
  for (Index i = 0; i < count; ++i) tail[i] = from[i];
  read_panel(tail);
}

template <typename T>
HB_INLINE void write_values(T* to, Index count, const float* from) {
  for (; count >= kLanes; count -= kLanes, from += kLanes, to += kLanes) narrow(to, load(from));
  if (count <= 0) return;
  T tail[kLanes];
  narrow(tail, load(from));
  for (Index i = 0; i < count; ++i) to[i] = tail[i];
}

/// The tensor is a copy, so that the compiler knows that no store changes it.
template <typename T>
HB_INLINE void read_all(Tensor tensor, float* to, Index stride, Index panel_stride) {
  constexpr Index kRowsAhead = 8;  // The hardware does not follow short rows that lie far apart.
  const Index ahead = kRowsAhead * tensor.stride * Index{sizeof(T)};
  if (tensor.stride == tensor.cols && stride == tensor.cols && panel_stride == kPanel)
    return read_values(tensor.row<T>(), tensor.size(), to, kPanel);
  for (Index row = 0; row < tensor.rows; ++row) {
    prefetch(tensor.row<T>(row), ahead, tensor.cols * Index{sizeof(T)});
    read_values(tensor.row<T>(row), tensor.cols, to + row * stride, panel_stride);
  }
}

template <typename T>
HB_INLINE void write_all(Tensor tensor, const float* from, Index stride) {
  for (Index row = 0; row < tensor.rows; ++row)
    write_values(tensor.row<T>(row), tensor.cols, from + row * stride);
}

/// One step of a transposition. The first two interleave within groups of four lanes, and the later ones
/// exchange whole groups: x86 has one instruction for each.
template <int kStep, int... kLane>
HB_INLINE void exchange(Floats& a, Floats& b, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr auto kSource = [](int lane, int high) {
    if (kStep <= 2) return lane % 2 * kLanes + lane / 4 * 4 + lane % 4 / 2 + 2 * high;
    return ((lane & kStep) != 0 ? kLanes + lane - kStep : lane) + kStep * high;
  };
  const Floats low = __builtin_shufflevector(a, b, kSource(kLane, 0)...);
  b = __builtin_shufflevector(a, b, kSource(kLane, 1)...);
  a = low;
}

template <int kStep>
HB_INLINE void exchange_rows(Floats (&square)[kLanes]) {
  if constexpr (kStep < kLanes) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      if ((row & kStep) != 0) continue;
      exchange<kStep>(square[row], square[row + kStep], std::make_integer_sequence<int, kLanes>());
    }
  }
}

}  // namespace

void read_row(const Tensor& tensor, Index row, float* to, Index panel_stride) {
  if (tensor.dtype == DType::kF32) {
    read_values(tensor.row<float>(row), tensor.cols, to, panel_stride);
  } else {
    read_values(tensor.row<std::uint16_t>(row), tensor.cols, to, panel_stride);
  }
}

void write_row(const Tensor& tensor, Index row, const float* from) {
  if (tensor.dtype == DType::kF32) {
    write_values(tensor.row<float>(row), tensor.cols, from);
  } else {
    write_values(tensor.row<std::uint16_t>(row), tensor.cols, from);
  }
}

void read_rows(const Tensor& tensor, float* to, Index stride, Index panel_stride) {
  if (tensor.dtype == DType::kF32) {
    read_all<float>(tensor, to, stride, panel_stride);
  } else {
    read_all<std::uint16_t>(tensor, to, stride, panel_stride);
  }
}

void write_rows(const Tensor& tensor, const float* from, Index stride) {
  if (tensor.dtype == DType::kF32) {
    write_all<float>(tensor, from, stride);
  } else {
    write_all<std::uint16_t>(tensor, from, stride);
  }
}

void round_row(DType dtype, float* values, Index count) {
  if (dtype == DType::kF32) return;
  for (Index i = 0; i < padded(count); i += kLanes) store(values + i, bf16_rounded(load(values + i)));
}

void normalize(float* x, const float* weight, Index count, float epsilon) {
  const float factor = inverse_rms(x, count, epsilon);
  for (Index i = 0; i < padded(count); i += kLanes) store(x + i, load(x + i) * factor * load(weight + i));
}

void normalize_backward(const float* x, const float* weight, Index count, float epsilon, float* d,
                        float* d_weight) {
  const float factor = inverse_rms(x, count, epsilon);
  const float along_x = sum_over(count, [=](Floats sum, Index i) {
    const Floats product = load(d + i) * (load(x + i) * factor);
    store(d_weight + i, load(d_weight + i) + product);
    return fma(product, load(weight + i), sum);
  });
  const float slope = along_x / static_cast<float>(count) * factor;
  for (Index i = 0; i < padded(count); i += kLanes) {
    store(d + i, (load(d + i) * load(weight + i) - load(x + i) * slope) * factor);
  }
}

void transpose(const float* from, Index from_stride, Index rows, Index cols, float* to, Index to_stride) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index col = 0; col < cols; col += kLanes) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * from_stride + col);
      exchange_rows<2>(square);
      exchange_rows<1>(square);
      exchange_rows<4>(square);
      exchange_rows<8>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(to + (col + i) * to_stride + row, square[i]);
    }
  }
}

ChunkSums::ChunkSums(Scratch& scratch, Index rows, Index width)
    : chunks_(ceil_div(rows, kRows)), width_(padded(width)), sums_(scratch.take<float>(chunks_ * width_)) {}

float* ChunkSums::start(Index chunk) const {
  clear(sums_ + chunk * width_, width_);
  return sums_ + chunk * width_;
}

void ChunkSums::add_to(const Tensor& total) const {
  if (chunks_ == 0 || !total) return;
  for (Index chunk = 1; chunk < chunks_; ++chunk) add_scaled(sums_, sums_ + chunk * width_, 1.0F, width_);
  for (Index i = 0; i < total.cols; ++i) total.row<float>()[i] += sums_[i];
}

}  // namespace halfbyte::cpu::HB_FAMILY
