// DeltaNet's causal convolution. A thread owns one channel of a few rows.

#include "backend/cuda/device/spans.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

using gpu::kMaxTaps;

constexpr int kThreads = 256;
constexpr int kBlockRows = 32;  ///< Unless the batch is small.
constexpr int kRun = 16;        ///< Rows whose loads are in flight at once.
constexpr int kReach = kMaxTaps - 1;

/// One channel of one span's sequence. Its weights are padded in front to `kMaxTaps`.
struct Channel {
  HB_DEVICE Channel(const Convolve& op, int taps)
      : op(op), index(static_cast<int>(blockIdx.y * kThreads + threadIdx.x)), taps(taps) {
    HB_UNROLL
    for (int tap = 0; tap < kMaxTaps; ++tap) weights[tap] = has(tap) ? op.weight.row<float>()[place(tap)] : 0;
  }

  HB_DEVICE bool has(int tap) const { return tap >= kMaxTaps - taps; }
  HB_DEVICE int place(int tap) const { return index * taps + tap - (kMaxTaps - taps); }
  HB_DEVICE float& history(int age) const {
    return op.states.row<float>(span.state)[(taps - 1 - age) * op.x.cols + index];
  }

  /// `row` counts from the span's first, here and below.
  HB_DEVICE Bf16& in(const Tensor& tensor, int row) const {
    return tensor.row<Bf16>(span.first_row + row)[index];
  }

  /// The row is negative for earlier positions.
  HB_DEVICE float input(int row) const {
    if (row >= 0) return bf16_to_float(in(op.x, row));
    if (span.start + row < 0) return 0;
    if (span.page_table >= 0) return history(-row);
    return bf16_to_float(op.x.row<Bf16>(span.parent_row + span.start + row)[index]);
  }

  /// What `Rows` rows read. A run reads nothing outside its span.
  template <int Rows>
  HB_DEVICE void load_inputs(float (&x)[Rows + kReach], int row) const {
    HB_UNROLL
    for (int at = 0; at < Rows + kReach; ++at) {
      if constexpr (Rows == 1) {
        x[at] = has(at) ? input(row - kReach + at) : 0;
      } else {
        x[at] = bf16_to_float(in(op.x, row - kReach + at));
      }
    }
  }

  HB_DEVICE float sum(const float* x) const {
    float total = 0;
    HB_UNROLL
    for (int tap = 0; tap < kMaxTaps; ++tap) total = has(tap) ? fmaf(weights[tap], x[tap], total) : total;
    return total;
  }

  /// Calls `f.operator()<Rows>(span's index, row)` for the block's `count` rows: in runs where they are out
  /// of reach of their span's ends, and otherwise one by one.
  HB_DEVICE void for_own_rows(const Directory& plan, int own, int count, auto f) {
    const int end = min(static_cast<int>(blockIdx.x + 1) * count, static_cast<int>(op.x.rows));
    span = plan.spans[own];
    for (int row = blockIdx.x * count; row < end;) {
      while (row >= span.first_row + span.rows) span = plan.spans[++own];
      const int offset = row - span.first_row;
      const bool is_run = offset >= kReach && offset + kRun + kReach <= span.rows && row + kRun <= end;
      is_run ? f.template operator()<kRun>(own, offset) : f.template operator()<1>(own, offset);
      row += is_run ? kRun : 1;
    }
  }

  const Convolve& op;
  Span span;
  int index;
  int taps;
  float weights[kMaxTaps];
};

HB_DEVICE bool has_channel(const Convolve& op) { return blockIdx.y * kThreads + threadIdx.x < op.x.cols; }

/// A block has `rows_each` rows. The thread with a span's first row also takes the others that read the
/// span's state, and then replaces that state, so no other thread touches it.
__global__ void __launch_bounds__(kThreads, 4)
    convolve_kernel(const __grid_constant__ Convolve op, const Directory* directory, int taps,
                    int rows_each) {
  const Directory plan = *directory;
  const int first_span = span_at(plan, blockIdx.x * rows_each);
  await_inputs();
  if (!has_channel(op)) return;
  Channel channel(op, taps);
  channel.for_own_rows(plan, first_span, rows_each, [&]<int Rows>(int /*span*/, int offset) {
    const Span& own = channel.span;
    const bool is_paged = own.page_table >= 0;
    if ((is_paged && own.state < 0) || (offset > 0 && offset < taps - 1)) return;
    for (int row = offset; row < (offset == 0 ? min(taps - 1, own.rows) : offset + 1); ++row) {
      float x[Rows + kReach];
      channel.load_inputs<Rows>(x, row);
      HB_UNROLL
      for (int at = 0; at < Rows; ++at) {
        const float sum = channel.sum(x + at);
        channel.in(op.y, row + at) = narrow(sum * sigmoid(sum));
      }
    }
    // In this order, each input is read before its place is taken.
    for (int age = taps - 1; Rows == 1 && is_paged && offset == 0 && age > 0; --age)
      channel.history(age) = channel.input(own.rows - own.drafted - age);
  });
}

/// Takes d_y back through the SiLU, in place, and leaves the block's share of d_weight in a row of `shares`.
__global__ void __launch_bounds__(kThreads, 3)
    sum_gradient_kernel(const __grid_constant__ ConvolveBackward op, const Directory* directory, int taps,
                        Tensor shares) {
  const Directory plan = *directory;
  await_inputs();
  if (!has_channel(op.forward)) return;
  Channel channel(op.forward, taps);
  float share[kMaxTaps] = {};
  channel.for_own_rows(plan, span_at(plan, blockIdx.x * kBlockRows), kBlockRows,
                       [&]<int Rows>(int /*span*/, int row) {
                         float x[Rows + kReach];
                         Bf16 d_y[Rows];
                         channel.load_inputs<Rows>(x, row);
                         HB_UNROLL
                         for (int at = 0; at < Rows; ++at) d_y[at] = channel.in(op.d_y, row + at);
                         HB_UNROLL
                         for (int at = 0; at < Rows; ++at) {
                           const float d_sum = bf16_to_float(d_y[at]) * silu_slope(channel.sum(x + at));
                           HB_UNROLL
                           for (int tap = 0; tap < kMaxTaps; ++tap)
                             share[tap] = fmaf(d_sum, x[at + tap], share[tap]);
                           channel.in(op.d_y, row + at) = narrow(d_sum);
                         }
                       });
  HB_UNROLL
  for (int tap = 0; tap < kMaxTaps; ++tap) {
    if (shares && channel.has(tap)) shares.row<float>(blockIdx.x)[channel.place(tap)] = share[tap];
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    input_gradient_kernel(const __grid_constant__ ConvolveBackward op, const Directory* directory, int taps) {
  const Directory plan = *directory;
  await_inputs();
  if (!has_channel(op.forward)) return;
  Channel channel(op.forward, taps);
  channel.for_own_rows(
      plan, span_at(plan, blockIdx.x * kBlockRows), kBlockRows, [&]<int Rows>(int span, int row) {
        // Of the rows that read these. Beyond the span's end, each position has one in each child.
        float d_sums[Rows + kReach];
        HB_UNROLL
        for (int at = 0; at < Rows + kReach; ++at) {
          const int beyond = Rows == 1 ? row + at - channel.span.rows : -1;
          d_sums[at] = beyond < 0 ? bf16_to_float(channel.in(op.d_y, row + at)) : 0;
          for (int child = span + 1, end = beyond < 0 ? 0 : end_of_family(plan, span); child < end; ++child) {
            if (const Span& readers = plan.spans[child]; beyond < readers.rows)
              d_sums[at] += bf16_to_float(op.d_y.row<Bf16>(readers.first_row + beyond)[channel.index]);
          }
        }
        HB_UNROLL
        for (int at = 0; at < Rows; ++at) {
          const float reversed[] = {d_sums[at + 3], d_sums[at + 2], d_sums[at + 1], d_sums[at]};
          static_assert(sizeof reversed == sizeof channel.weights);
          channel.in(op.d_x, row + at) = narrow(channel.sum(reversed));
        }
      });
}

}  // namespace

void enqueue(Context& context, const Convolve& op) {
  const int rows_each = op.x.rows <= 512 ? 1 : kBlockRows;
  context.launch(convolve_kernel,
                 {dim3(ceil_div(op.x.rows, rows_each), ceil_div(op.x.cols, kThreads)), kThreads}, op,
                 schedule_of(op.batch).directory, op.taps(), rows_each);
}

void enqueue(Context& context, const ConvolveBackward& op) {
  const Directory* directory = schedule_of(op.forward.batch).directory;
  const Index blocks = ceil_div(op.d_y.rows, kBlockRows);
  const Index weights = op.forward.weight.cols;
  const Grid grid{dim3(blocks, ceil_div(op.d_y.cols, kThreads)), kThreads};
  const Tensor shares =
      op.d_weight ? dense(context.scratch(4 * blocks * weights), DType::kF32, blocks, weights) : Tensor{};
  context.launch(sum_gradient_kernel, grid, op, directory, op.forward.taps(), shares);
  context.launch(input_gradient_kernel, grid, op, directory, op.forward.taps());
  if (op.d_weight) add_column_sums(context, shares, op.d_weight.row<float>());
}

}  // namespace halfbyte::cuda
