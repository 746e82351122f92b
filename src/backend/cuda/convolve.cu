// DeltaNet's causal convolution. A thread owns one channel of a few rows.

#include "backend/cuda/device/spans.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

using gpu::kMaxTaps;

constexpr int kThreads = 256;
constexpr int kBackwardRows = 32;  ///< Of a block.

/// One channel of one span's sequence.
struct Channel {
  HB_DEVICE float& history(int tap) const {
    return op.states.row<float>(span.state)[tap * op.x.cols + index];
  }
  HB_DEVICE float weight(int tap) const { return op.weight.row<float>()[index * taps + tap]; }

  /// `row` counts from the span's first, and is negative for earlier positions.
  HB_DEVICE float input(int row) const {
    if (row >= 0) return bf16_to_float(op.x.row<Bf16>(span.first_row + row)[index]);
    if (span.start + row < 0) return 0;
    if (span.page_table >= 0) return history(taps - 1 + row);
    return bf16_to_float(op.x.row<Bf16>(span.parent_row + span.start + row)[index]);
  }

  HB_DEVICE float sum(int row) const {
    float total = 0;
    HB_UNROLL
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      if (tap < taps) total = fmaf(weight(tap), input(row - (taps - 1) + tap), total);
    }
    return total;
  }

  const Convolve& op;
  Span span;
  int index;
  int taps;
};

/// A block has `rows_each` rows. The thread with a span's first row also takes the others that read the
/// span's state, and then replaces that state, so no other thread touches it.
__global__ void convolve_kernel(const __grid_constant__ Convolve op, const Directory* directory, int taps,
                                int rows_each) {
  const Directory plan = *directory;
  const int first = blockIdx.x * rows_each;
  int span = span_at(plan, first);
  await_inputs();
  const int index = blockIdx.y * kThreads + threadIdx.x;
  if (index >= op.x.cols) return;
  Channel channel{op, plan.spans[span], index, taps};
  for (int row = first; row < min(first + rows_each, static_cast<int>(op.x.rows)); ++row) {
    while (row >= channel.span.first_row + channel.span.rows) channel.span = plan.spans[++span];
    const Span& own = channel.span;
    const bool is_paged = own.page_table >= 0;
    const int offset = row - own.first_row;
    if ((is_paged && own.state < 0) || (offset > 0 && offset < taps - 1)) continue;
    for (int at = offset; at < (offset == 0 ? min(taps - 1, own.rows) : offset + 1); ++at) {
      const float sum = channel.sum(at);
      op.y.row<Bf16>(own.first_row + at)[index] = narrow(sum * sigmoid(sum));
    }
    // In this order, each input is read before its place is taken.
    for (int tap = 0; is_paged && offset == 0 && tap < taps - 1; ++tap)
      channel.history(tap) = channel.input(own.rows - own.drafted - (taps - 1) + tap);
  }
}

/// Calls `f(channel, span's index, row within it)` for each of a backward block's rows.
HB_DEVICE void for_own_rows(const Convolve& op, const Directory& plan, int index, int taps, auto f) {
  const int first = blockIdx.x * kBackwardRows;
  int span = span_at(plan, first);
  Channel channel{op, plan.spans[span], index, taps};
  for (int row = first; row < min(first + kBackwardRows, static_cast<int>(op.x.rows)); ++row) {
    while (row >= channel.span.first_row + channel.span.rows) channel.span = plan.spans[++span];
    f(channel, span, row - channel.span.first_row);
  }
}

/// Takes d_y back through the SiLU, in place, and leaves the block's share of d_weight in a row of `shares`.
__global__ void sum_gradient_kernel(const __grid_constant__ ConvolveBackward op, const Directory* directory,
                                    int taps, Tensor shares) {
  await_inputs();
  const int index = blockIdx.y * kThreads + threadIdx.x;
  if (index >= op.d_y.cols) return;
  float share[kMaxTaps] = {};
  for_own_rows(op.forward, *directory, index, taps, [&](const Channel& channel, int /*span*/, int row) {
    Bf16& stored = op.d_y.row<Bf16>(channel.span.first_row + row)[index];
    const float d_sum = bf16_to_float(stored) * silu_slope(channel.sum(row));
    HB_UNROLL
    for (int tap = 0; tap < kMaxTaps; ++tap) {
      if (tap < taps) share[tap] = fmaf(d_sum, channel.input(row - (taps - 1) + tap), share[tap]);
    }
    stored = narrow(d_sum);
  });
  HB_UNROLL
  for (int tap = 0; tap < kMaxTaps; ++tap) {
    if (shares && tap < taps) shares.row<float>(blockIdx.x)[index * taps + tap] = share[tap];
  }
}

__global__ void input_gradient_kernel(const __grid_constant__ ConvolveBackward op, const Directory* directory,
                                      int taps) {
  await_inputs();
  const Directory plan = *directory;
  const int index = blockIdx.y * kThreads + threadIdx.x;
  if (index >= op.d_y.cols) return;
  for_own_rows(op.forward, plan, index, taps, [&](const Channel& channel, int span, int row) {
    const int position = channel.span.start + row;
    float total = 0;
    const auto gather = [&](const Span& readers) {
      for (int reader = max(position, readers.start);
           reader < min(position + taps, readers.start + readers.rows); ++reader) {
        const float d_sum =
            bf16_to_float(op.d_y.row<Bf16>(readers.first_row + reader - readers.start)[index]);
        total = fmaf(channel.weight(taps - 1 - (reader - position)), d_sum, total);
      }
    };
    gather(channel.span);
    if (row + taps > channel.span.rows) {
      for (int child = span + 1, end = end_of_family(plan, span); child < end; ++child)
        gather(plan.spans[child]);
    }
    op.d_x.row<Bf16>(channel.span.first_row + row)[index] = narrow(total);
  });
}

}  // namespace

void enqueue(Context& context, const Convolve& op) {
  const int rows_each = op.x.rows <= 512 ? 1 : 16;
  context.launch(convolve_kernel,
                 {dim3(ceil_div(op.x.rows, rows_each), ceil_div(op.x.cols, kThreads)), kThreads}, op,
                 schedule_of(op.batch).directory, op.taps(), rows_each);
}

void enqueue(Context& context, const ConvolveBackward& op) {
  const Directory* directory = schedule_of(op.forward.batch).directory;
  const Index blocks = ceil_div(op.d_y.rows, kBackwardRows);
  const Index weights = op.forward.weight.cols;
  const Grid grid{dim3(blocks, ceil_div(op.d_y.cols, kThreads)), kThreads};
  const Tensor shares =
      op.d_weight ? dense(context.scratch(4 * blocks * weights), DType::kF32, blocks, weights) : Tensor{};
  context.launch(sum_gradient_kernel, grid, op, directory, op.forward.taps(), shares);
  context.launch(input_gradient_kernel, grid, op, directory, op.forward.taps());
  if (op.d_weight) add_column_sums(context, shares, op.d_weight.row<float>());
}

}  // namespace halfbyte::cuda
