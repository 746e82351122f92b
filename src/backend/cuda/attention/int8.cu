// Attention over an INT8 cache. Half the bytes would leave the 64-row products of forward.cu bound by
// arithmetic, most of it on rows that a decode step does not have. So here a block is one warp, which holds
// 16 queries, copies its own pages through a ring of three, and widens them in registers for `mma.sync`. It
// waits for no other warp.

#include <algorithm>
#include <array>

#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/device/packed.cuh"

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
template <int Dim>
class PageStream {
 public:
  static constexpr int kBytes = kPageTokens * (Dim + Dim / int8::kBlock);
  static constexpr int kSharedBytes = kStages * (kBytes + 8);

  HB_DEVICE PageStream(const KvStore& kv, const std::int32_t* pages, const Items& items, bool is_bulk)
      : kv_(kv), pages_(pages), items_(items), is_bulk_(kCompilingForHopper && is_bulk) {
    if constexpr (kCompilingForHopper) {
      if (lane_index() < kStages)
        asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier(lane_index())) : "memory");
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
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
  HB_DEVICE void start_item() {
    has_item_ = items_.find(index_, item_);
    if (has_item_) slot_ = slot_of(item_.work.span, pages_, item_.work.first_key);
  }

  HB_DEVICE void request(int stage) {
    if (has_item_) {
      const std::byte* page = Int8Page::find(is_values_ ? kv_.values : kv_.keys, kv_, item_.kv_head, slot_);
      is_bulk_ ? copy_in_bulk(stage, page) : copy_by_lanes(stage, page);
      if (is_values_) next_page();
      is_values_ = !is_values_;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  HB_DEVICE static Shared barrier(int stage) { return shared_base() + kStages * kBytes + 8 * stage; }

  HB_DEVICE static void copy_in_bulk(int stage, const std::byte* page) {
    if constexpr (kCompilingForHopper) {
      if (lane_index() != 0) return;
      std::uint64_t policy;
      asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier(stage)), "r"(kBytes)
                   : "memory");
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
          "[%3], %4;" ::"r"(shared_base() + stage * kBytes),
          "l"(page), "r"(kBytes), "r"(barrier(stage)), "l"(policy)
          : "memory");
    }
  }

  HB_DEVICE static void copy_by_lanes(int stage, const std::byte* page) {
    HB_UNROLL
    for (int first = 0; first < kBytes; first += 16 * kWarp) {
      const int own = first + 16 * lane_index();
      if (first + 16 * kWarp <= kBytes || own < kBytes)
        copy_16(shared_base() + stage * kBytes + own, page + own);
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

/// The codes in bytes 0 and 2 of `word`, times a pair of scales. 0x4300 is 128 in BF16, whose last place is
/// 1, so a code's low seven bits add to it, and its sign bit doubles it.
HB_DEVICE std::uint32_t widen(std::uint32_t word, std::uint32_t scales) {
  const auto pair = [&](std::uint32_t mask) {
    return __builtin_bit_cast(__nv_bfloat162_raw, (word & mask) | 0x43004300U);
  };
  return multiply_pairs(
      __builtin_bit_cast(std::uint32_t, __nv_bfloat162_raw(__hsub2_rn(pair(0x007F007FU), pair(0x00800080U)))),
      scales);
}

/// 16 rows by 32 codes. Matrix m has the rows from 8 * (m % 2) on, and the codes from 16 * (m / 2) on.
template <int Dim, bool Transposed>
HB_DEVICE void load_codes(Fragment& to, Shared page, int row, int col) {
  const Shared address =
      page + Int8Page::code_offset(Dim, row + lane_index() % 16, col + lane_index() / 16 * 16);
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

template <int Dim>
struct Int8Segment : Weighted<Dim> {
  HB_DEVICE Int8Segment(PageStream<Dim>& stream, const Fragment (&queries)[Dim / kStep],
                        const OwnQueries& own, float scale, int first_key, int end_key) {
#pragma unroll 1
    for (int first = first_key; first < end_key; first += kKeyTile) {
      float scores[kKeyTile / 2] = {};
      add_scores(scores, queries, stream.take());
      own.mask(scores, first);
      this->exponentiate(scores, scale);
      add_values(scores, stream.take(), end_key - first);
    }
    this->end_segment();
  }

  HB_DEVICE static void add_scores(float (&scores)[kKeyTile / 2], const Fragment (&queries)[Dim / kStep],
                                   Shared page) {
    HB_UNROLL
    for (int col = 0; col < Dim; col += int8::kBlock) {
      HB_UNROLL
      for (int row = 0; row < kKeyTile; row += 16) {
        Fragment words;
        load_codes<Dim, false>(words, page, row, col);
        HB_UNROLL
        for (int matrix = 0; matrix < 4; ++matrix) {
          const int key = row + matrix % 2 * 8;
          const std::uint32_t scales =
              at<std::uint8_t>(page + Int8Page::scale_offset(Dim, key + lane_index() / 4, col)) * 0x00800080U;
          Mma<false>::add_16x8(scores + key / 2, queries[col / kStep + matrix / 2],
                               widen(words[matrix], scales), widen(words[matrix] >> 8, scales));
        }
      }
    }
  }

  /// A transposed word has two keys' codes for two neighbouring columns, so the sums come out interleaved.
  /// Slots from `count` on may hold anything, and get a scale of zero.
  HB_DEVICE void add_values(const float (&weights)[kKeyTile / 2], Shared page, int count) {
    HB_UNROLL
    for (int row = 0; row < kKeyTile; row += kStep) {
      Fragment fragment;
      to_fragment(fragment, weights, row / kStep);
      HB_UNROLL
      for (int col = 0; col < Dim; col += int8::kBlock) {
        Fragment words;
        load_codes<Dim, true>(words, page, row, col);
        std::uint32_t scales[2];
        HB_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int key = row + 8 * half + lane_index() % 4 * 2;
          const std::uint32_t selector = key + 1 < count ? 0x4140 : key < count ? 0x4440 : 0x4444;
          scales[half] =
              __byte_perm(at<std::uint16_t>(page + Int8Page::scale_offset(Dim, key, col)), 0, selector) << 7;
        }
        HB_UNROLL
        for (int eight = 0; eight < 4; ++eight) {
          const std::uint32_t* pair = words + eight / 2 * 2;
          const int shift = eight % 2 * 8;
          Mma<false>::add_16x8(this->sums + col / 2 + 4 * eight, fragment, widen(pair[0] >> shift, scales[0]),
                               widen(pair[1] >> shift, scales[1]));
        }
      }
    }
  }
};

/// A decode step takes its items from the directory, since a replayed graph keeps its arguments.
template <int Dim, bool IsPrefill>
__global__ void __launch_bounds__(kWarp)
    int8_kernel(const __grid_constant__ Attention op, const Directory* directory, Items items,
                SegmentStore store, bool is_bulk) {
  const Directory plan = *directory;
  Items::Item item;
  if constexpr (!IsPrefill) {
    items = {plan.decode, plan.decode_count, plan.most_queries, items.kv_heads};
    // The first keys and values start on their way while the kernels ahead are still running.
    if (int first = blockIdx.x; items.find(first, item) && lane_index() < 2) {
      const int slot = slot_of(item.work.span, plan.pages, item.work.first_key);
      prefetch_to_l2(Int8Page::find(lane_index() == 0 ? op.kv.keys : op.kv.values, op.kv, item.kv_head, slot),
                     PageStream<Dim>::kBytes);
    }
  }
  await_inputs();
  const AttentionShape& shape = op.batch.shape;
  PageStream<Dim> stream(op.kv, plan.pages, items, is_bulk);
#pragma unroll 1
  for (int index = blockIdx.x; items.find(index, item); index += gridDim.x) {
    const QueryWork& work = item.work;
    const OwnQueries own(op.batch, work, item.kv_head);
    Fragment queries[Dim / kStep];
    own.load(queries, op.queries, Dim);
    if constexpr (IsPrefill) {
      Weighted<Dim> whole;
#pragma unroll 1
      for (int first = 0; first < work.end_key; first += kSegment) {
        whole.append(Int8Segment<Dim>(stream, queries, own, score_scale(shape), first,
                                      min(first + kSegment, work.end_key)));
      }
      whole.template store_outputs<true>(op, own);
    } else {
      float* const results[] = {store.find(shape, own.queries[0], work.first_key / kSegment),
                                store.find(shape, own.queries[1], work.first_key / kSegment)};
      Int8Segment<Dim>(stream, queries, own, score_scale(shape), work.first_key, work.end_key)
          .template store_segment<true>(results, own, Dim);
    }
  }
}

template <int Dim>
void launch(Context& context, const Attention& op, const SegmentStore& store) {
  constexpr int kSharedBytes = PageStream<Dim>::kSharedBytes;
  constexpr Index kMostResidents = 12;
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const cudaDeviceProp& card = context.properties();
  const Index residents = std::min<Index>(
      card.sharedMemPerMultiprocessor / (kSharedBytes + card.reservedSharedMemPerBlock), kMostResidents);
  const Items prefill{schedule.prefill.data(), static_cast<int>(schedule.prefill.size()),
                      sequence_groups(context.is_hopper(), Dim) * kGroupRows, op.batch.shape.kv_heads};
  const auto blocks =
      static_cast<unsigned>(prefill.count * prefill.kv_heads * prefill.most_queries / kQueries);
  context.launch(int8_kernel<Dim, true>, {blocks, kWarp, kSharedBytes}, op, schedule.directory, prefill,
                 store, false);
  if (schedule.segments == 0) return;
  context.launch(int8_kernel<Dim, false>,
                 {static_cast<unsigned>(residents * context.processors()), kWarp, kSharedBytes}, op,
                 schedule.directory, prefill, store, context.is_hopper());
}

}  // namespace

void attend_to_int8(Context& context, const Attention& op, const SegmentStore& store) {
  constexpr std::array kLaunchers = {&launch<32>, &launch<64>, &launch<96>, &launch<128>};
  static_assert(kLaunchers.size() * int8::kBlock == kNarrowHeadDim);
  kLaunchers[op.kv.head_dim / int8::kBlock - 1](context, op, store);
}

}  // namespace halfbyte::cuda
