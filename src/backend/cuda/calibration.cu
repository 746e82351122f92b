// Fitting runs in FP32 on the ordinary cores. Both of its halves, the Cholesky factorization and the
// rounding, advance 16 columns at a time, and give each thread 16 sums of its own values times values that
// its block shares.

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kBlock = FitRounding::kBlock;

/// sums[a] = the sum over i in [first, end) of shared(i, a) * own(i), in order. The whole block calls it.
HB_DEVICE void accumulate(float (&sums)[kBlock], int first, int end, auto shared, auto own) {
  constexpr int kDepth = kThreads;
  __shared__ __align__(16) float tile[kDepth][kBlock];
  for (; first < end; first += kDepth) {
    __syncthreads();
    HB_UNROLL
    for (int a = 0; a < kBlock; ++a)
      tile[threadIdx.x][a] = shared(min(first + static_cast<int>(threadIdx.x), end - 1), a);
    __syncthreads();
#pragma unroll 16
    for (int i = 0; i < min(kDepth, end - first); ++i) {
      const float value = own(first + i);
      HB_UNROLL
      for (int a = 0; a < kBlock; ++a) sums[a] = fmaf(tile[i][a], value, sums[a]);
    }
  }
}

/// One expert's Gram matrix, whose upper triangle becomes R.
struct Gram {
  HB_DEVICE explicit Gram(const FitRounding& op)
      : size(static_cast<int>(op.x.cols)), values(op.grams.row<float>(Index{blockIdx.y} * size)) {}

  HB_DEVICE float& operator()(int row, int col) const { return values[Index{row} * size + col]; }

  /// It is also a barrier.
  HB_DEVICE void read_diagonal(int first, FitRounding::Square& block) const {
    __syncthreads();
    for (int index = threadIdx.x; index < kBlock * kBlock; index += kThreads) {
      block[index / kBlock][index % kBlock] = (*this)(first + index / kBlock, first + index % kBlock);
    }
    __syncthreads();
  }

  int size;
  float* values;
};

__global__ void damp_kernel(const __grid_constant__ FitRounding op) {
  await_inputs();
  const Gram gram(op);
  float mean = 0;
  for (int i = threadIdx.x; i < gram.size; i += kThreads) mean += gram(i, i) / static_cast<float>(gram.size);
  mean = block_reduce(mean, Add{});
  for (int i = threadIdx.x; i < gram.size; i += kThreads) {
    gram(i, i) = FitRounding::damped(gram(i, i), mean, *op.damping.row<float>(blockIdx.y));
  }
}

/// A thread for each column from `first` on. It takes the rows above out of rows [first, first + 16), and the
/// first block then factors their part on the diagonal.
__global__ void eliminate_kernel(const __grid_constant__ FitRounding op, int first) {
  __shared__ FitRounding::Square diagonal;
  await_inputs();
  const Gram gram(op);
  const int col = first + blockIdx.x * kThreads + threadIdx.x;
  float sums[kBlock] = {};
  accumulate(
      sums, 0, first, [&](int i, int a) { return gram(i, first + a); },
      [&](int i) { return gram(i, min(col, gram.size - 1)); });
  HB_UNROLL
  for (int a = 0; a < kBlock; ++a) {
    if (col < gram.size) gram(first + a, col) -= sums[a];
  }
  if (blockIdx.x > 0) return;
  gram.read_diagonal(first, diagonal);
  if (threadIdx.x == 0) FitRounding::factor(diagonal);
  __syncthreads();
  for (int a = 0; a < kBlock && threadIdx.x < kBlock; ++a) gram(first + a, col) = diagonal[a][threadIdx.x];
}

/// A thread for each column to the right of that part.
__global__ void solve_kernel(const __grid_constant__ FitRounding op, int first) {
  __shared__ FitRounding::Square diagonal;
  await_inputs();
  const Gram gram(op);
  gram.read_diagonal(first, diagonal);
  const int col = first + kBlock + blockIdx.x * kThreads + threadIdx.x;
  if (col >= gram.size) return;
  float column[kBlock];
  HB_UNROLL
  for (int a = 0; a < kBlock; ++a) column[a] = gram(first + a, col);
  FitRounding::solve_column(diagonal, column);
  HB_UNROLL
  for (int a = 0; a < kBlock; ++a) gram(first + a, col) = column[a];
}

/// A thread for each row. `all_errors` is [block of threads, column, thread].
__global__ void __launch_bounds__(kThreads)
    fit_kernel(const __grid_constant__ FitRounding op, float* all_errors) {
  __shared__ FitRounding::Square diagonal;
  await_inputs();
  const Gram gram(op);
  const Index rows = op.x.rows / op.damping.rows;
  const Index local_row = Index{blockIdx.x} * kThreads + threadIdx.x;
  const Index row = blockIdx.y * rows + min(local_row, rows - 1);
  float* errors =
      all_errors + (Index{blockIdx.y} * gridDim.x + blockIdx.x) * gram.size * kThreads + threadIdx.x;
  const nvfp4::OuterScale outer = calibrated::outer_scale(*op.y.amax.row<float>(blockIdx.y));
#pragma unroll 1
  for (int first = gram.size - kBlock; first >= 0; first -= kBlock) {
    FitRounding::Block block{diagonal, outer};
    accumulate(
        block.later, first + kBlock, gram.size, [&](int j, int a) { return gram(first + a, j); },
        [&](int j) { return errors[Index{j} * kThreads]; });
    gram.read_diagonal(first, diagonal);
    HB_UNROLL
    for (int i = 0; i < kBlock; ++i) block.weights[i] = bf16_to_float(op.x.row<Bf16>(row)[first + i]);
    const std::uint32_t scale = block.best_scale<1>();
    std::int8_t offsets[kBlock];
    float own[kBlock];
    block.round(scale, offsets, own);
    HB_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      errors[Index{first + i} * kThreads] = own[i];
      if (local_row < rows) op.y.offsets.row<std::int8_t>(row)[first + i] = offsets[i];
    }
    if (local_row < rows) op.y.scales.row<std::uint8_t>(row)[first / kBlock] = scale;
  }
}

/// A block for each token.
__global__ void weigh_rows_kernel(const __grid_constant__ WeighRows op) {
  await_inputs();
  const Index token = blockIdx.x;
  float squares = 0;
  for (int col = threadIdx.x * Eight::kSize; col < op.residual.cols; col += kThreads * Eight::kSize) {
    const Eight values = Eight::load(op.residual.row<Bf16>(token) + col);
    squares = values.dot(values, squares);
  }
  const float inverse =
      1.0F / sqrtf(block_reduce(squares, Add{}) / static_cast<float>(op.residual.cols) + 1e-12F);
  for (int slot = 0; slot < (op.positions ? op.positions.cols : 1); ++slot) {
    const Index row = op.positions ? op.positions.row<int>(token)[slot] : token;
    const float weight = inverse * (op.weights ? op.weights.row<float>(token)[slot] : 1.0F);
    for (int col = threadIdx.x * Eight::kSize; col < op.x.cols; col += kThreads * Eight::kSize) {
      const Eight values = Eight::load(op.x.row<Bf16>(op.is_sorted ? row : token) + col);
      Eight::of([&](int i) { return values[i] * weight; }).store(op.y.row<Bf16>(row) + col);
    }
  }
}

/// A block for each row.
__global__ void divergence_kernel(const __grid_constant__ KlDivergence op) {
  await_inputs();
  const HeadResult of_p = op.p_results[blockIdx.x];
  const HeadResult of_q = op.q_results[blockIdx.x];
  float sum = 0;
  for (int token = threadIdx.x; token < op.p_logits.cols; token += blockDim.x) {
    const float log_p = (op.p_logits.row<float>(blockIdx.x)[token] - of_p.peak) - of_p.log_total;
    const float log_q = (op.q_logits.row<float>(blockIdx.x)[token] - of_q.peak) - of_q.log_total;
    sum = fmaf(exp_fast(log_p), log_p - log_q, sum);
  }
  sum = block_reduce(sum, Add{});
  if (threadIdx.x == 0) *op.y.row<float>(blockIdx.x) = sum;
}

__global__ void divergence_backward_kernel(const __grid_constant__ KlBackward op) {
  await_inputs();
  const KlDivergence& kl = op.kl;
  const HeadResult of_p = kl.p_results[blockIdx.x];
  const HeadResult of_q = kl.q_results[blockIdx.x];
  const float mean = *kl.y.row<float>(blockIdx.x);
  const float slope = *op.d_y.row<float>(blockIdx.x);
  for (int token = threadIdx.x; token < kl.p_logits.cols; token += blockDim.x) {
    const float log_p = (kl.p_logits.row<float>(blockIdx.x)[token] - of_p.peak) - of_p.log_total;
    const float log_q = (kl.q_logits.row<float>(blockIdx.x)[token] - of_q.peak) - of_q.log_total;
    op.d_p_logits.row<Bf16>(blockIdx.x)[token] =
        float_to_bf16(exp_fast(log_p) * (log_p - log_q - mean) * slope);
  }
}

}  // namespace

void enqueue(Context& context, const FitRounding& op) {
  const Index experts = op.damping.rows;
  const Index rows = op.x.rows / experts;
  const auto thread_for_each = [&](Index count) {
    return Grid{dim3(ceil_div(count, kThreads), experts), kThreads};
  };
  find_amax(context, op.x, rows, op.y.amax.row<float>());
  context.launch(damp_kernel, thread_for_each(1), op);
  for (int first = 0; first < op.x.cols; first += kBlock) {
    context.launch(eliminate_kernel, thread_for_each(op.x.cols - first), op, first);
    if (first + kBlock < op.x.cols)
      context.launch(solve_kernel, thread_for_each(op.x.cols - first - kBlock), op, first);
  }
  auto* errors =
      static_cast<float*>(context.scratch(experts * round_up(rows, kThreads) * op.x.cols * sizeof(float)));
  context.launch(fit_kernel, thread_for_each(rows), op, errors);
}

void enqueue(Context& context, const WeighRows& op) {
  context.launch(weigh_rows_kernel, {static_cast<unsigned>(op.residual.rows), kThreads}, op);
}

void enqueue(Context& context, const KlDivergence& op) {
  context.launch(divergence_kernel, {static_cast<unsigned>(op.y.rows), 1024}, op);
}

void enqueue(Context& context, const KlBackward& op) {
  context.launch(divergence_backward_kernel, {static_cast<unsigned>(op.kl.y.rows), 1024}, op);
}

}  // namespace halfbyte::cuda
