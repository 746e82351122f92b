// Attention over BF16 keys and values. A producer streams their tiles through a ring, and each consumer group
// holds 64 queries. A decode step leaves each segment's result in scratch memory, and a last kernel merges
// them.

#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

/// One segment's keys against a group's queries, and `Width` columns of its values: all, or the block's
/// slice.
template <typename T, int Width>
struct Segment : Weighted<Width> {
  using Core = typename T::Core;
  using Weighted<Width>::sums;

  HB_DEVICE Segment(typename T::Pipeline& ring, const Fragment (&queries)[T::kSteps], const OwnQueries& own,
                    const AttentionShape& shape, float scale, int first_key, int end_key) {
    for (int first = first_key; first < end_key; first += kKeyTile) {
      const Shared stage = ring.take();
      float scores[kKeyTile / 2] = {};
      Core::settle(scores);
      Core::begin();
      HB_UNROLL
      for (int step = 0; step < T::kSteps; ++step)
        Core::add(scores, queries[step], T::along_head(stage, step));
      Core::commit();
      Core::wait();
      Core::settle(scores);
      own.mask(scores, first);
      if constexpr (T::kIsGeneral) own.mask_old(scores, first, shape);
      this->exponentiate(scores, scale);
      const Shared values = stage + T::kTileBytes;
      add_values(scores, Width == T::kDim ? values : T::slice_of(values));
      ring.release();
    }
    this->end_segment();
  }

  HB_DEVICE void add_values(const float (&weights)[kKeyTile / 2], Shared values) {
    Fragment fragments[kPanelSteps];
    HB_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) to_fragment(fragments[step], weights, step);
    Core::settle(sums);
    Core::begin();
    HB_UNROLL
    for (int step = 0; step < kPanelSteps; ++step)
      Core::add(sums, fragments[step], Operand<Along::kOutput>(values, step));
    Core::commit();
    Core::wait();
    Core::settle(sums);
  }
};

template <typename T>
HB_DEVICE void attend_in_turn(const Attention& op, const QueryWork& work, int kv_head) {
  const AttentionShape& shape = op.batch.shape;
  typename T::Pipeline ring;
  const OwnQueries own(op.batch, work, kv_head);
  Fragment queries[T::kSteps];
  own.load(queries, op.queries, shape.head_dim);
  Weighted<T::kSliceDim> whole;
  if constexpr (T::kIsGeneral) {
    whole.rows[0] = first_softmax(op, own.queries[0]);
    whole.rows[1] = first_softmax(op, own.queries[1]);
  }
  const int first_key = T::kIsGeneral ? work.first_key : 0;
  for (int first = first_key / kSegment * kSegment; first < work.end_key; first += kSegment) {
    whole.append(Segment<T, T::kSliceDim>(ring, queries, own, shape, score_scale(shape),
                                          T::kIsGeneral ? max(first, first_key) : first,
                                          min(first + kSegment, work.end_key)));
  }
  whole.store_outputs(op, own, T::first_column());
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, 1)
    prefill_kernel(const __grid_constant__ Attention op, const Directory* directory, const QueryWork* works) {
  if constexpr (kCompilingForHopper || !T::kHopper) {
    const QueryWork work = works[blockIdx.x / op.batch.shape.kv_heads];
    const int kv_head = blockIdx.x % op.batch.shape.kv_heads;
    T::initialize();
    await_inputs();
    T::run(
        [&] {
          typename T::Pipeline ring;
          T::produce(ring, op.kv, directory->pages, work, kv_head);
          ring.drain();
        },
        [&](int /*group*/) { attend_in_turn<T>(op, work, kv_head); });
  }
}

template <typename T>
HB_DEVICE void attend_to_segment(typename T::Pipeline& ring, const Attention& op, const SegmentStore& store,
                                 const QueryWork& work, int kv_head) {
  const AttentionShape& shape = op.batch.shape;
  const OwnQueries own(op.batch, work, kv_head);
  float* const results[] = {store.find(shape, own.queries[0], work.first_key / kSegment),
                            store.find(shape, own.queries[1], work.first_key / kSegment)};
  await_earlier_kernels();
  Fragment queries[T::kSteps];
  own.load(queries, op.queries, shape.head_dim);
  Segment<T, T::kDim>(ring, queries, own, shape, score_scale(shape), work.first_key, work.end_key)
      .store_segment(results, own, shape.head_dim);
}

/// A block waits on each of its steps in turn, so a processor wants as many as its shared memory holds.
template <typename T>
constexpr int kDecodeResidents = T::kDim == 64    ? 3
                                 : T::kDim == 128 ? 2
                                                  : 1;

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kHopper ? kDecodeResidents<T> : 1)
    decode_kernel(const __grid_constant__ Attention op, const Directory* directory, SegmentStore store) {
  if constexpr (kCompilingForHopper || !T::kHopper) {
    const Directory plan = *directory;
    const int kv_heads = op.batch.shape.kv_heads;
    const int count = plan.decode_count * kv_heads;
    QueryWork next = plan.decode[min(static_cast<int>(blockIdx.x), count - 1) / kv_heads];
    T::initialize();
    admit_next_kernel();  // Only blocks with work wait for the kernels ahead, and the first always has some.
    typename T::Pipeline ring;
    const auto for_own_work = [&](auto f) {
      for (int index = blockIdx.x; index < count; index += gridDim.x) {
        const QueryWork work = next;
        next = plan.decode[min(index + static_cast<int>(gridDim.x), count - 1) / kv_heads];
        f(work, index % kv_heads);
      }
    };
    T::run(
        [&] {
          for_own_work([&](const QueryWork& work, int kv_head) {
            T::template produce<true>(ring, op.kv, plan.pages, work, kv_head);
          });
          ring.drain();
        },
        [&](int /*group*/) {
          for_own_work([&](const QueryWork& work, int kv_head) {
            attend_to_segment<T>(ring, op, store, work, kv_head);
          });
        });
  }
}

constexpr int kMergeWarps = 4;

/// A warp for each query of each decode row, and for each slice of its head: `Cols` columns to a lane. All of
/// a round's loads are in flight at once, so fewer columns leave room for more segments. Without the
/// launch bounds, the assembler would save registers by moving each load down to its use.
template <bool IsGeneral, int Cols>
__global__ void __launch_bounds__(kMergeWarps* kWarp, Cols == 2 ? 4 : 6)
    merge_kernel(const __grid_constant__ Attention op, SegmentStore store) {
  constexpr int kRound = Cols == 2 ? 18 : 8;
  struct alignas(4 * Cols) Values {
    float of[Cols];
  };
  const AttentionShape& shape = op.batch.shape;
  const int index = static_cast<int>(thread_in_grid() / kWarp);
  const Query query({shape.heads, 1, shape.head_dim}, 0,
                    min(index, static_cast<int>(op.y.rows) * shape.heads - 1));
  const int segments = store.first_segment[query.row + 1] - store.first_segment[query.row];
  const float* result = store.find(shape, query, 0);
  const int stride = shape.heads * AttentionSchedule::segment_floats(shape);
  const int col = Cols * (blockIdx.y * kWarp + lane_index());
  const int first_segment =
      IsGeneral ? shape.first_seen(*op.batch.positions.row<int>(query.row)) / kSegment : 0;
  await_inputs();
  if (index >= op.y.rows * shape.heads || segments == 0 || col >= shape.head_dim) return;
  Softmax whole = IsGeneral ? first_softmax(op, query) : Softmax{};
  float sums[Cols] = {};
#pragma unroll 1
  for (int first = first_segment; first < segments; first += kRound) {
    Values own[kRound];
    float2 softmax[kRound];
    HB_UNROLL
    for (int index = 0; index < kRound; ++index) {
      const float* at = result + min(first + index, segments - 1) * stride;
      own[index] = *reinterpret_cast<const Values*>(at + col);
      softmax[index] = *reinterpret_cast<const float2*>(at + shape.head_dim);
    }
    HB_UNROLL
    for (int index = 0; index < kRound; ++index) {
      const bool exists = first + index < segments;
      Softmax merged = whole;
      const Merge merge(merged, {softmax[index].x, softmax[index].y});
      whole = exists ? merged : whole;
      HB_UNROLL
      for (int i = 0; i < Cols; ++i) sums[i] = exists ? merge(sums[i], own[index].of[i]) : sums[i];
    }
  }
  const float inverse = 1.0F / whole.total;
  with_output(op, query, [&](auto* row) {
    HB_UNROLL
    for (int i = 0; i < Cols; i += 2) store_pair(row + col + i, sums[i] * inverse, sums[i + 1] * inverse);
  });
  if (col == 0) store_log_sum(op, query, whole);
}

template <int Cols>
void merge_segments(Context& context, const Attention& op, const SegmentStore& store) {
  const AttentionShape& shape = op.batch.shape;
  context.launch(
      is_general(op) ? merge_kernel<true, Cols> : merge_kernel<false, Cols>,
      {dim3(ceil_div(op.y.rows * shape.heads, kMergeWarps), ceil_div(shape.head_dim, Cols * kWarp)),
       kMergeWarps * kWarp},
      op, store);
}

template <bool Hopper, int Dim, bool IsGeneral>
void launch(Context& context, const Attention& op, const SegmentStore& store) {
  const AttentionSchedule& schedule = schedule_of(op.batch);
  using Prefill = KeyStream<Hopper, Dim, sequence_groups(Hopper, Dim), IsGeneral>;
  context.launch(prefill_kernel<Prefill>,
                 {dim3(schedule.prefill.size() * op.batch.shape.kv_heads, Prefill::kSlices),
                  Prefill::kThreads, Prefill::kSharedBytes},
                 op, schedule.directory, schedule.prefill.data());
  if (schedule.segments == 0 || decode_by_warps(context, op, store)) return;
  using Decode = KeyStream<Hopper, Dim, 1, IsGeneral>;
  context.launch(decode_kernel<Decode>,
                 {static_cast<unsigned>((Hopper ? kDecodeResidents<Decode> : 2) * context.processors()),
                  Decode::kThreads, Decode::kSharedBytes},
                 op, schedule.directory, store);
}

}  // namespace

void enqueue(Context& context, const Attention& op) {
  const AttentionShape& shape = op.batch.shape;
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const SegmentStore store{schedule.first_segment,
                           schedule.segments == 0
                               ? nullptr
                               : static_cast<float*>(context.scratch(schedule.decode_scratch_bytes(shape)))};
  if (op.kv.dtype == DType::kU8) {
    attend_to_int8(context, op, store);
  } else {
    dispatch_head(context, op, [&]<bool Hopper, int Dim, bool IsGeneral> {
      launch<Hopper, Dim, IsGeneral>(context, op, store);
    });
  }
  if (schedule.segments == 0) return;
  constexpr Index kFewOutputs = Index{1} << 17;
  op.y.size() <= kFewOutputs ? merge_segments<2>(context, op, store) : merge_segments<4>(context, op, store);
}

}  // namespace halfbyte::cuda
