// Attention in which a block is one warp. It holds 16 queries, copies its own pages through a ring of three,
// and waits for no other warp. The 64-row products of forward.cu spend most of their work on rows that a
// decode step does not have, which shows where pages are small: in INT8, or with narrow heads.

#include <algorithm>
#include <array>

#include "backend/cuda/attention/pages.cuh"
#include "backend/cuda/attention/softmax.cuh"

namespace halfbyte::cuda {
namespace {

constexpr int kQueries = 16;
constexpr int kStages = 3;

/// A list of work, cut into items: 16 queries of one `QueryWork`, for one KV head.
struct Items {
  struct Item {
    QueryWork work;
    int kv_head;
  };

  /// Moves `index` to this block's next item from there on, and returns false at the end.
  HB_DEVICE bool find(int& index, Item& item) const {
    for (; index < count * kv_heads * ceil_div(most_queries, kQueries); index += gridDim.x) {
      const int first = index / (count * kv_heads) * kQueries;
      item = {works[index / kv_heads % count], index % kv_heads};
      item.work.first_query += first;
      item.work.queries = min(item.work.queries - first, kQueries);
      if (item.work.queries > 0) return true;
    }
    return false;
  }

  const QueryWork* works;
  int count;
  int most_queries;
  int kv_heads;
};

/// The pages of a block's items, keys and values in turn, two ahead of their use. Hopper's bulk copies can
/// mark them as read once, so that the segments' results stay in L2 until they are merged.
template <typename Pages>
class PageStream {
 public:
  static constexpr int kBytes = Pages::kBytes;
  static constexpr int kSharedBytes = kStages * (kBytes + 8);

  HB_DEVICE PageStream(const KvStore& kv, const std::int32_t* pages, const Items& items, bool is_bulk)
      : kv_(kv), pages_(pages), items_(items), is_bulk_(kCanBulk && is_bulk) {
    if constexpr (kCanBulk) {
      if (lane_index() < kStages)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(lane_index())) : "memory");
      fence_async_proxy();
      __syncwarp();
    }
    start_item();
    for (int stage = 0; stage < kStages - 1; ++stage) request(stage);
  }

  /// Waits for the next page. The one before it is gone.
  HB_DEVICE Shared take() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncwarp();
    request(stage_ == 0 ? kStages - 1 : stage_ - 1);
    if (is_bulk_) wait_for_phase(barrier(stage_), phase_);
    const Shared page = shared_base() + stage_ * kBytes;
    phase_ ^= stage_ == kStages - 1 ? 1U : 0U;
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    return page;
  }

 private:
  /// An INT8 page is stored as its image in shared memory.
  static constexpr bool kCanBulk = kCompilingForHopper && Pages::kIsInt8;

  HB_DEVICE void start_item() {
    has_item_ = items_.find(index_, item_);
    if (has_item_) slot_ = slot_of(item_.work.span, pages_, item_.work.first_key);
  }

  HB_DEVICE void request(int stage) {
    if (has_item_) {
      const void* page = Pages::find(is_values_ ? kv_.values : kv_.keys, kv_, item_.kv_head, slot_);
      is_bulk_ ? copy_in_bulk(stage, page)
               : Pages::copy(shared_base() + stage * kBytes, page, item_.work.end_key - item_.work.first_key);
      if (is_values_) next_page();
      is_values_ = !is_values_;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  HB_DEVICE static Shared barrier(int stage) { return shared_base() + kStages * kBytes + 8 * stage; }

  HB_DEVICE static void copy_in_bulk(int stage, const void* page) {
    if constexpr (kCanBulk) {
      if (lane_index() != 0) return;
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(stage)), "r"(kBytes)
                   : "memory");
      copy_bulk(shared_base() + stage * kBytes, page, kBytes, barrier(stage), true);
    }
  }

  HB_DEVICE void next_page() {
    item_.work.first_key += kKeyTile;
    if (item_.work.first_key < item_.work.end_key) {
      slot_ = slot_of(item_.work.span, pages_, item_.work.first_key);
    } else {
      index_ += gridDim.x;
      start_item();
    }
  }

  const KvStore& kv_;
  const std::int32_t* pages_;
  const Items& items_;
  bool is_bulk_;
  std::uint32_t phase_ = 0;
  int index_ = blockIdx.x;
  Items::Item item_;
  bool has_item_ = false;
  bool is_values_ = false;
  int slot_ = 0;
  int stage_ = 0;
};

template <typename Pages>
struct Segment : Weighted<Pages::kDim> {
  HB_DEVICE Segment(PageStream<Pages>& stream, const Fragment (&queries)[Pages::kDim / kStep],
                    const OwnQueries& own, float scale, int first_key, int end_key) {
    const bool has_second_half = __any_sync(kAllLanes, own.is_real[1]);
#pragma unroll 1
    for (int first = first_key; first < end_key; first += kKeyTile) {
      float scores[kKeyTile / 2] = {};
      Pages::add_scores(scores, queries, stream.take());
      own.mask(scores, first);
      this->exponentiate(scores, scale, has_second_half);
      Pages::add_values(this->sums, scores, stream.take(), end_key - first);
    }
    this->end_segment();
  }
};

/// A decode step takes its items from the directory, since a replayed graph keeps its arguments.
template <typename Pages, bool IsPrefill>
__global__ void __launch_bounds__(kWarp)
    by_warps_kernel(const __grid_constant__ Attention op, const Directory* directory, Items items,
                    SegmentStore store, bool is_bulk) {
  constexpr int kDim = Pages::kDim;
  const Directory plan = *directory;
  Items::Item item;
  if constexpr (!IsPrefill) {
    items = {plan.decode, plan.decode_count, plan.most_queries, items.kv_heads};
    // The first keys and values start on their way while the kernels ahead are still running.
    if (int first = blockIdx.x; items.find(first, item) && lane_index() < 2) {
      const int slot = slot_of(item.work.span, plan.pages, item.work.first_key);
      prefetch_to_l2(Pages::find(lane_index() == 0 ? op.kv.keys : op.kv.values, op.kv, item.kv_head, slot),
                     PageStream<Pages>::kBytes);
    }
  }
  await_inputs();
  const AttentionShape& shape = op.batch.shape;
  PageStream<Pages> stream(op.kv, plan.pages, items, is_bulk);
#pragma unroll 1
  for (int index = blockIdx.x; items.find(index, item); index += gridDim.x) {
    const QueryWork& work = item.work;
    const OwnQueries own(op.batch, work, item.kv_head);
    Fragment queries[kDim / kStep];
    own.load(queries, op.queries, kDim);
    if constexpr (Pages::kIsInt8) {
      HB_UNROLL
      for (Fragment& step : queries) Pages::raise(step);
    }
    if constexpr (IsPrefill) {
      Weighted<kDim> whole;
#pragma unroll 1
      for (int first = 0; first < work.end_key; first += kSegment) {
        whole.append(Segment<Pages>(stream, queries, own, score_scale(shape), first,
                                    min(first + kSegment, work.end_key)));
      }
      whole.template store_outputs<Pages::kIsInt8>(op, own);
    } else {
      float* const results[] = {store.find(shape, own.queries[0], work.first_key / kSegment),
                                store.find(shape, own.queries[1], work.first_key / kSegment)};
      Segment<Pages>(stream, queries, own, score_scale(shape), work.first_key, work.end_key)
          .template store_segment<Pages::kIsInt8>(results, own, kDim);
    }
  }
}

template <typename Pages>
void launch(Context& context, const Attention& op, const SegmentStore& store) {
  constexpr int kSharedBytes = PageStream<Pages>::kSharedBytes;
  constexpr Index kMostResidents = 12;
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const cudaDeviceProp& card = context.properties();
  const Index residents = std::min<Index>(
      card.sharedMemPerMultiprocessor / (kSharedBytes + card.reservedSharedMemPerBlock), kMostResidents);
  const Items prefill{schedule.prefill.data(), static_cast<int>(schedule.prefill.size()),
                      sequence_groups(context.is_hopper(), Pages::kDim) * kGroupRows,
                      op.batch.shape.kv_heads};
  const auto blocks =
      static_cast<unsigned>(prefill.count * prefill.kv_heads * prefill.most_queries / kQueries);
  if constexpr (Pages::kIsInt8)
    context.launch(by_warps_kernel<Pages, true>, {blocks, kWarp, kSharedBytes}, op, schedule.directory,
                   prefill, store, false);
  if (schedule.segments == 0) return;
  context.launch(by_warps_kernel<Pages, false>,
                 {static_cast<unsigned>(residents * context.processors()), kWarp, kSharedBytes}, op,
                 schedule.directory, prefill, store, context.is_hopper());
}

}  // namespace

void attend_to_int8(Context& context, const Attention& op, const SegmentStore& store) {
  constexpr std::array kLaunchers = {&launch<Int8Pages<32>>, &launch<Int8Pages<64>>, &launch<Int8Pages<96>>,
                                     &launch<Int8Pages<128>>};
  static_assert(kLaunchers.size() * int8::kBlock == kNarrowHeadDim);
  kLaunchers[op.kv.head_dim / int8::kBlock - 1](context, op, store);
}

/// A warp takes longer over a segment than a group does, so it pays only where there are segments for all.
bool decode_by_warps(Context& context, const Attention& op, const SegmentStore& store) {
  using Pages = Bf16Pages<64>;
  if (is_general(op) || op.kv.head_dim != Pages::kDim || op.y.rows * op.kv.heads < 3 * context.processors())
    return false;
  launch<Pages>(context, op, store);
  return true;
}

}  // namespace halfbyte::cuda
