// The gradients of keys and values. A group holds 64 of them, and the queries that see them stream by. Scores
// are computed transposed, keys by queries, so that they are the left operand of both sums.

#include <climits>

#include "backend/cuda/attention/tiles.cuh"

namespace halfbyte::cuda {
namespace {

/// A stage is a tile of queries and one of d_y, then their log-sums, dots and positions. Keys and values
/// follow the stages.
template <bool Hopper, int Dim, bool IsGeneral>
struct QueryStream : HeadTiling<Hopper, Dim, sequence_groups(Hopper, Dim), IsGeneral> {
  using Base = HeadTiling<Hopper, Dim, sequence_groups(Hopper, Dim), IsGeneral>;
  static constexpr int kStages = Dim > kNarrowHeadDim ? (Hopper ? 2 : 1) : Hopper ? 4 : (Dim == 64 ? 3 : 2);
  /// Small cards have no room for a wide head's values, which are then read where they lie.
  static constexpr bool kHoldsValues = Hopper || Dim <= kNarrowHeadDim;
  static constexpr int kLogSumsOffset = 2 * Base::kTileBytes;
  static constexpr int kDotsOffset = kLogSumsOffset + 4 * kGroupRows;
  static constexpr int kPositionsOffset = kDotsOffset + 4 * kGroupRows;
  static constexpr int kStageBytes = round_up(kPositionsOffset + 4 * kGroupRows, 1024);
  static constexpr int kBarrierOffset =
      kStages * kStageBytes + Base::kGroups * (kHoldsValues ? 2 : 1) * Base::kTileBytes;
  using Pipeline = Ring<Hopper, kStages, kStageBytes, kBarrierOffset>;
  static constexpr int kSharedBytes = kBarrierOffset + Pipeline::kBarrierBytes;
  static_assert(Hopper || kSharedBytes <= kPortableSharedBytes);

  HB_DEVICE static Shared keys_of(int group) {
    return shared_base() + kStages * kStageBytes + group * 2 * Base::kTileBytes;
  }
};

/// The keys and values travel with the first stage. Queries beyond the last are zeros, and add nothing.
template <typename T>
HB_DEVICE void produce(const AttentionBackward& op, const KeyWork& work, int kv_head, const float* dots) {
  const Attention& forward = op.forward;
  const AttentionShape& shape = forward.batch.shape;
  for (int group = 0; group < T::kGroups; ++group) {
    T::for_own_rows([&](int row) {
      const int local = group * kGroupRows + row;
      const int slot = work.first_row + min(local, work.rows - 1);
      T::load_row(T::keys_of(group), row, kv_row(forward.kv.keys, forward.kv, kv_head, slot), true,
                  shape.head_dim);
      if constexpr (T::kHoldsValues)
        T::load_row(T::keys_of(group) + T::kTileBytes, row,
                    kv_row(forward.kv.values, forward.kv, kv_head, slot), true, shape.head_dim);
    });
  }
  typename T::Pipeline ring;
  for (int first = work.first_query; first < work.end_query; first += kGroupRows) {
    const Shared stage = ring.acquire();
    T::for_own_rows([&](int row) {
      const bool is_real = first + row < work.end_query;
      const Query query(shape, kv_head, is_real ? first + row : first);
      T::load_row(stage, row, query.in<Bf16>(forward.queries, shape.head_dim), is_real, shape.head_dim);
      T::load_row(stage + T::kTileBytes, row, query.in<Bf16>(op.d_y, shape.head_dim), is_real,
                  shape.head_dim);
      if (const int piece = threadIdx.x % 8; piece < 2) {
        const float* table = piece == 0 ? forward.log_sum.row<float>() : dots;
        copy_4(stage + (piece == 0 ? T::kLogSumsOffset : T::kDotsOffset) + 4 * row,
               table + Index{query.row} * shape.heads + query.head, is_real ? 4 : 0);
      } else if (T::kIsGeneral && piece == 2) {
        copy_4(stage + T::kPositionsOffset + 4 * row, forward.batch.positions.row<int>(query.row));
      }
    });
    ring.publish();
  }
  ring.drain();
}

template <typename T>
class Consumer {
 public:
  HB_DEVICE void run(const Attention& forward, const KeyWork& work, int kv_head, int group) {
    const AttentionShape& shape = forward.batch.shape;
    HB_UNROLL
    for (int half = 0; T::kIsGeneral && half < 2; ++half) {
      const int row = work.first_row + min(OwnQueries::local(half), work.rows - 1);
      first_blind_[half] = shape.window > 0 ? *forward.batch.positions.row<int>(row) + shape.window : INT_MAX;
      values_[half] = kv_row(forward.kv.values, forward.kv, kv_head, row);
    }
    const int heads_each = shape.heads / shape.kv_heads;
    const int own_first_query = (work.first_row + OwnQueries::local(0)) * heads_each - lane_index() % 4 * 2;
    const float scale = score_scale(shape);
    typename T::Pipeline ring;
    for (int first = work.first_query; first < work.end_query; first += kGroupRows) {
      const Shared stage = ring.take();
      if (first + kGroupRows > (work.first_row + group * kGroupRows) * heads_each &&
          group * kGroupRows < work.rows) {
        add_tile(stage, T::keys_of(group), shape.head_dim, scale,
                 {own_first_query - first, own_first_query + 8 * heads_each - first});
      }
      ring.release();
    }
  }

  /// `row(local)` gives the place of a key's gradient; its value's is kv_width further on.
  HB_DEVICE void store(const AttentionShape& shape, const KeyWork& work, auto row) const {
    const float gain = score_scale(shape) / kLog2e;
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (OwnQueries::local(half) >= work.rows) continue;
      auto* to = row(OwnQueries::local(half)) + T::first_column();
      for_own_pairs(d_keys_, half, shape.head_dim - T::first_column(),
                    [&](int col, float a, float b) { store_pair(to + col, a * gain, b * gain); });
      for_own_pairs(d_values_, half, shape.head_dim - T::first_column(),
                    [&](int col, float a, float b) { store_pair(to + shape.kv_width() + col, a, b); });
    }
  }

 private:
  using Core = typename T::Core;

  /// `first_seeing` is, for each of this thread's keys, the first of its columns whose query sees that key.
  HB_DEVICE void add_tile(Shared stage, Shared keys, int head_dim, float scale,
                          const int (&first_seeing)[2]) {
    const Shared d_y = stage + T::kTileBytes;
    float weights[kGroupRows / 2] = {};
    float d_weights[kGroupRows / 2] = {};
    Core::settle(weights);
    Core::settle(d_weights);
    Core::begin();
    HB_UNROLL
    for (int step = 0; step < T::kSteps; ++step)
      Core::add(weights, T::along_head(keys, step), T::along_head(stage, step));
    HB_UNROLL
    for (int step = 0; step < T::kSteps; ++step) {
      if constexpr (T::kHoldsValues) {
        Core::add(d_weights, T::along_head(keys + T::kTileBytes, step), T::along_head(d_y, step));
      } else {
        Fragment values;
        HB_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
          const int col = step * kStep + pair / 2 * 8 + lane_index() % 4 * 2;
          values[pair] =
              col < head_dim ? *reinterpret_cast<const std::uint32_t*>(values_[pair % 2] + col) : 0;
        }
        Core::add(d_weights, values, T::along_head(d_y, step));
      }
    }
    Core::commit();
    Core::wait();
    Core::settle(weights);
    Core::settle(d_weights);
    if (first_seeing[1] > 0) {
      HB_UNROLL
      for (int index = 0; index < kGroupRows / 2; ++index) {
        if (index / 4 * 8 + index % 2 < first_seeing[index / 2 % 2]) weights[index] = -INFINITY;
      }
    }
    if constexpr (T::kIsGeneral) {
      HB_UNROLL
      for (int index = 0; index < kGroupRows / 2; ++index) {
        const int column = index / 4 * 8 + lane_index() % 4 * 2 + index % 2;
        if (at<int>(stage + T::kPositionsOffset + 4 * column) >= first_blind_[index / 2 % 2])
          weights[index] = -INFINITY;
      }
    }
    Fragment narrow_weights[kPanelSteps];
    Fragment d_scores[kPanelSteps];
    HB_UNROLL
    for (int pair = 0; pair < kGroupRows / 4; ++pair) {
      const Shared column = stage + 4 * (pair / 2 * 8 + lane_index() % 4 * 2);
      const float2 log_sums = at<float2>(column + T::kLogSumsOffset);
      const float2 dots = at<float2>(column + T::kDotsOffset);
      const float a = exp2_fast(fmaf(weights[2 * pair], scale, -log_sums.x));
      const float b = exp2_fast(fmaf(weights[2 * pair + 1], scale, -log_sums.y));
      narrow_weights[pair / 4][pair % 4] = pack_pair(a, b);
      d_scores[pair / 4][pair % 4] =
          pack_pair(a * (d_weights[2 * pair] - dots.x), b * (d_weights[2 * pair + 1] - dots.y));
    }
    Core::begin();
    HB_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) {
      Core::add(d_values_, narrow_weights[step], Operand<Along::kOutput>(T::slice_of(d_y), step));
      Core::add(d_keys_, d_scores[step], Operand<Along::kOutput>(T::slice_of(stage), step));
    }
    Core::commit();
    Core::wait();
    Core::settle(d_values_);
    Core::settle(d_keys_);
  }

  float d_keys_[T::kSliceDim / 2] = {};
  float d_values_[T::kSliceDim / 2] = {};
  int first_blind_[2];  ///< For each of this thread's keys, the first position whose window is past it.
  const Bf16* values_[2];
};

/// A part is [rows, 2 * kv_width], laid out as the end of d_qkv's rows.
template <typename T>
__global__ void __launch_bounds__(T::kThreads, 1)
    key_gradient_kernel(const __grid_constant__ AttentionBackward op, const KeyWork* works, const float* dots,
                        float* parts) {
  if constexpr (kCompilingForHopper || !T::kHopper) {
    const AttentionShape& shape = op.forward.batch.shape;
    const KeyWork work = works[blockIdx.x / shape.kv_heads];
    const int kv_head = blockIdx.x % shape.kv_heads;
    if (threadIdx.x == 0) T::Pipeline::initialize(T::kProducers, T::kConsumers / kWarp);
    __syncthreads();
    await_inputs();
    T::run([&] { produce<T>(op, work, kv_head, dots); },
           [&](int group) {
             Consumer<T> consumer;
             consumer.run(op.forward, work, kv_head, group);
             const int col = kv_head * shape.head_dim;
             if (work.part < 0) {
               consumer.store(shape, work, [&](int row) {
                 return op.d_qkv.row<Bf16>(work.first_row + row) + shape.query_width() + col;
               });
             } else {
               const Index first = Index{work.part} * T::kGroups * kGroupRows;
               consumer.store(shape, work,
                              [&](int row) { return parts + (first + row) * 2 * shape.kv_width() + col; });
             }
           });
  }
}

/// A block for each row of each sum.
__global__ void sum_parts_kernel(Tensor d_qkv, AttentionShape shape, const KeySum* sums, const float* parts) {
  await_inputs();
  const KeySum sum = sums[blockIdx.x];
  const int row = blockIdx.y;
  const int width = 2 * shape.kv_width();
  for (int col = threadIdx.x; col < width && row < sum.rows; col += blockDim.x) {
    float total = 0;
    for (Index part = sum.first_part; part < sum.first_part + sum.parts; ++part)
      total += parts[(part * gridDim.y + row) * width + col];
    d_qkv.row<Bf16>(sum.first_row + row)[shape.query_width() + col] = narrow(total);
  }
}

template <bool Hopper, int Dim, bool IsGeneral>
void launch(Context& context, const AttentionBackward& op, const float* dots, float* parts) {
  using T = QueryStream<Hopper, Dim, IsGeneral>;
  const AttentionShape& shape = op.forward.batch.shape;
  const AttentionSchedule& schedule = schedule_of(op.forward.batch);
  context.launch(key_gradient_kernel<T>,
                 {dim3(schedule.keys.size() * shape.kv_heads, T::kSlices), T::kThreads, T::kSharedBytes}, op,
                 schedule.keys.data(), dots, parts);
  context.launch(sum_parts_kernel, {dim3(schedule.key_sums.size(), T::kGroups * kGroupRows), 256}, op.d_qkv,
                 shape, schedule.key_sums.data(), parts);
}

}  // namespace

void enqueue_key_gradients(Context& context, const AttentionBackward& op, const float* dots, float* parts) {
  dispatch_head(context, op.forward, [&]<bool Hopper, int Dim, bool IsGeneral> {
    launch<Hopper, Dim, IsGeneral>(context, op, dots, parts);
  });
}

}  // namespace halfbyte::cuda
