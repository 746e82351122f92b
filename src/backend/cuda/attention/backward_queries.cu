// Attention's backward runs as two kernels, one that owns queries and one that owns keys. That computes the
// scores twice, but no sum needs atomics, so the gradient repeats its bits.

#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

/// Each of a thread's two queries' dot product of y and d_y.
template <int Steps>
HB_DEVICE void find_dots(float (&dots)[2], const Fragment (&y)[Steps], const Fragment (&d_y)[Steps]) {
  HB_UNROLL
  for (int half = 0; half < 2; ++half) {
    float dot = 0;
    HB_UNROLL
    for (int eight = 0; eight < 2 * Steps; ++eight) {
      const std::uint32_t a = y[eight / 2][eight % 2 * 2 + half];
      const std::uint32_t b = d_y[eight / 2][eight % 2 * 2 + half];
      dot = fmaf(high_of(a), high_of(b), fmaf(low_of(a), low_of(b), dot));
    }
    dots[half] = warp_reduce<4>(dot, Add{});
  }
}

/// Registers have no room for a wide head's d_y, which waits in a tile of shared memory behind the ring.
template <typename T>
constexpr bool kParksOutputGradients = T::kDim > kNarrowHeadDim;
template <typename T>
constexpr int kParkedOffset = round_up(T::kSharedBytes, 1024);

template <typename T>
HB_DEVICE void park(const Fragment (&rows)[T::kSteps]) {
  static_assert(T::kGroups == 1);
  HB_UNROLL
  for (int index = 0; index < 4 * T::kSteps; ++index) {
    const int eight = index / 2;
    at<std::uint32_t>(shared_base() + kParkedOffset<T> + eight / 8 * kSquareBytes +
                      piece_offset(OwnQueries::local(index % 2), eight % 8) + lane_index() % 4 * 4) =
        rows[index / 4][index % 4];
  }
  if constexpr (T::kHopper) fence_async_proxy();
  sync_group<1>(0);
}

template <typename T>
HB_DEVICE void consume(const AttentionBackward& op, const QueryWork& work, int kv_head, float* all_dots) {
  using Core = typename T::Core;
  const Attention& forward = op.forward;
  const AttentionShape& shape = forward.batch.shape;
  const OwnQueries own(forward.batch, work, kv_head);
  Fragment queries[T::kSteps];
  Fragment d_y[T::kSteps];
  float dots[2];
  own.load(d_y, op.d_y, shape.head_dim);
  own.load(queries, forward.y, shape.head_dim);
  find_dots(dots, queries, d_y);
  if constexpr (kParksOutputGradients<T>) park<T>(d_y);
  own.load(queries, forward.queries, shape.head_dim);
  const float log_sums[] = {*own.queries[0].in<float>(forward.log_sum, 1),
                            *own.queries[1].in<float>(forward.log_sum, 1)};
  const float scale = score_scale(shape);

  typename T::Pipeline ring;
  float sums[T::kSliceDim / 2] = {};
  for (int first = T::kIsGeneral ? work.first_key : 0; first < work.end_key; first += kKeyTile) {
    const Shared keys = ring.take();
    float scores[kKeyTile / 2] = {};
    float d_weights[kKeyTile / 2] = {};
    Core::settle(scores);
    Core::settle(d_weights);
    Core::begin();
    HB_UNROLL
    for (int step = 0; step < T::kSteps; ++step) Core::add(scores, queries[step], T::along_head(keys, step));
    HB_UNROLL
    for (int step = 0; step < T::kSteps; ++step) {
      const auto values = T::along_head(keys + T::kTileBytes, step);
      if constexpr (kParksOutputGradients<T>) {
        Core::add(d_weights, T::along_head(shared_base() + kParkedOffset<T>, step), values);
      } else {
        Core::add(d_weights, d_y[step], values);
      }
    }
    Core::commit();
    Core::wait();
    Core::settle(scores);
    Core::settle(d_weights);
    own.mask(scores, first);
    if constexpr (T::kIsGeneral) own.mask_old(scores, first, shape);
    HB_UNROLL
    for (int index = 0; index < kKeyTile / 2; ++index) {
      const int half = index / 2 % 2;
      scores[index] =
          exp2_fast(fmaf(scores[index], scale, -log_sums[half])) * (d_weights[index] - dots[half]);
    }
    Fragment d_scores[kPanelSteps];
    HB_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) to_fragment(d_scores[step], scores, step);
    Core::begin();
    HB_UNROLL
    for (int step = 0; step < kPanelSteps; ++step)
      Core::add(sums, d_scores[step], Operand<Along::kOutput>(T::slice_of(keys), step));
    Core::commit();
    Core::wait();
    Core::settle(sums);
    ring.release();
  }
  HB_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (!own.is_real[half]) continue;
    const Query& query = own.queries[half];
    const float gain = scale / kLog2e;
    for_own_pairs(sums, half, shape.head_dim - T::first_column(), [&](int col, float a, float b) {
      store_pair(query.in<Bf16>(op.d_qkv, shape.head_dim) + T::first_column() + col, a * gain, b * gain);
    });
    all_dots[Index{query.row} * shape.heads + query.head] = dots[half];
  }
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, 1)
    query_gradient_kernel(const __grid_constant__ AttentionBackward op, const QueryWork* works, float* dots) {
  if constexpr (kCompilingForHopper || !T::kHopper) {
    const int kv_heads = op.forward.batch.shape.kv_heads;
    const QueryWork work = works[blockIdx.x / kv_heads];
    T::initialize();
    await_inputs();
    T::run(
        [&] {
          typename T::Pipeline ring;
          T::produce(ring, op.forward.kv, nullptr, work, blockIdx.x % kv_heads);
          ring.drain();
        },
        [&](int /*group*/) { consume<T>(op, work, blockIdx.x % kv_heads, dots); });
  }
}

/// Turns each query's dot into its term of its sink's gradient.
__global__ void sink_terms_kernel(const __grid_constant__ Attention op, float* dots) {
  await_inputs();
  for (Index index = thread_in_grid(); index < op.log_sum.size(); index += threads_in_grid()) {
    const float sink = op.sinks.row<float>()[index % op.batch.shape.heads];
    dots[index] *= -exp2_fast(sink * kLog2e - op.log_sum.row<float>()[index]);
  }
}

template <bool Hopper, int Dim, bool IsGeneral>
void launch(Context& context, const AttentionBackward& op, float* dots) {
  using T = KeyStream<Hopper, Dim, sequence_groups(Hopper, Dim), IsGeneral>;
  const std::span<const QueryWork> works = schedule_of(op.forward.batch).prefill;
  context.launch(query_gradient_kernel<T>,
                 {dim3(works.size() * op.forward.batch.shape.kv_heads, T::kSlices), T::kThreads,
                  kParksOutputGradients<T> ? kParkedOffset<T> + T::kTileBytes : T::kSharedBytes},
                 op, works.data(), dots);
}

}  // namespace

void enqueue(Context& context, const AttentionBackward& op) {
  const AttentionShape& shape = op.forward.batch.shape;
  const Index dot_count = round_up(op.d_y.rows * shape.heads, 4);
  const Index part_size =
      Index{sequence_groups(context.is_hopper(), shape.head_dim)} * kGroupRows * 2 * shape.kv_width();
  auto* dots = static_cast<float*>(
      context.scratch(4 * (dot_count + schedule_of(op.forward.batch).key_parts * part_size)));
  dispatch_head(context, op.forward, [&]<bool Hopper, int Dim, bool IsGeneral> {
    launch<Hopper, Dim, IsGeneral>(context, op, dots);
  });
  enqueue_key_gradients(context, op, dots, dots + dot_count);
  if (!op.d_sinks) return;
  context.launch(sink_terms_kernel, context.strided(dot_count), op.forward, dots);
  add_column_sums(context, dense(dots, DType::kF32, op.d_y.rows, shape.heads), op.d_sinks.row<float>());
}

}  // namespace halfbyte::cuda
