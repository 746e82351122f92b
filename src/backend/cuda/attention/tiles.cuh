#pragma once

// The pieces that attention's forward and backward kernels share. KV is stored as [KV head, slot, head_dim],
// or in INT8 as [KV head, page].

#include <type_traits>

#include "backend/cuda/attention/schedule.h"
#include "backend/cuda/context.h"
#include "backend/cuda/device/mma.cuh"

namespace halfbyte::cuda {

/// Scores times this are in units of log 2, as are all running maxima and `Attention::log_sum`.
HB_DEVICE float score_scale(const AttentionShape& shape) { return kLog2e / shape.score_divisor(); }

HB_DEVICE Bf16* kv_row(void* store, const KvStore& kv, int kv_head, int slot) {
  return static_cast<Bf16*>(store) + (kv_head * kv.slots + slot) * kv.head_dim;
}

/// One head's keys or values for one page, in INT8. It is the image that the kernel wants in shared memory:
/// the codes as swizzled rows, and then the scales as [block, slot].
///
/// Its bytes are made to be widened. A code is stored plus 128, and such a byte reads in BF16 as itself times
/// 2^-133, subnormal or not. A scale is stored times 2^133 / 2^kLoss, so a value widens to 2^-kLoss of
/// itself.
struct Int8Page {
  static constexpr int kLoss = 32;
  static_assert(int8::kLeastScaleByte - kLoss == 1 && int8::kMostScaleByte + 133 - kLoss == 254);

  HB_DEVICE static std::byte stored_code(int code) { return static_cast<std::byte>(code + 128); }
  HB_DEVICE static std::byte stored_scale(std::uint32_t byte) {
    return static_cast<std::byte>(min(byte + 133 - kLoss, 255U));
  }

  HB_DEVICE static std::byte* find(void* store, const KvStore& kv, int kv_head, int slot) {
    return static_cast<std::byte*>(store) +
           (kv_head * kv.slots + slot / kPageTokens * kPageTokens) * kv.row_bytes();
  }

  HB_DEVICE static int code_offset(int head_dim, int row, int col) {
    return static_cast<int>(swizzle(row * head_dim + col));
  }
  HB_DEVICE static int scale_offset(int head_dim, int row, int col) {
    return (head_dim + col / int8::kBlock) * kPageTokens + row;
  }

  /// Each 16 of a key's codes are ordered so that a lane's word widens to its fragment: 2t, 2t + 8, 2t + 1,
  /// 2t + 9.
  HB_DEVICE static int key_place(int col) { return col / 16 * 16 + col % 8 * 2 + col / 8 % 2; }
};

/// A (row, head) pair.
struct Query {
  HB_DEVICE Query(const AttentionShape& shape, int kv_head, int index) {
    const int group = shape.heads / shape.kv_heads;
    row = index / group;
    head = kv_head * group + (index - row * group);
  }

  template <typename T>
  HB_DEVICE T* in(const Tensor& tensor, int width) const {
    return tensor.row<T>(row) + head * width;
  }

  int row;
  int head;
};

/// Heads are padded with zeros to `Dim` values: one, two or four squares side by side. Only `IsGeneral`
/// kernels know of windows and sinks.
template <bool IsHopper, int Dim, int Groups, bool IsGeneral>
struct HeadTiling {
  using Core = Mma<IsHopper>;
  static constexpr bool kHopper = IsHopper;
  static constexpr int kDim = Dim;
  static constexpr bool kIsGeneral = IsGeneral;
  /// Registers hold sums for only so many of a head's columns, so the blocks along y each take a slice of a
  /// wide head, and each computes all its scores.
  static constexpr int kSliceDim = Dim < kNarrowHeadDim ? Dim : kNarrowHeadDim;
  static constexpr int kSlices = Dim / kSliceDim;
  static constexpr int kSteps = Dim / kStep;
  static constexpr int kTileBytes = Dim / kPanelCols * kSquareBytes;  ///< 64 keys, values or queries.
  static constexpr int kGroups = Groups;
  static constexpr int kConsumers = Groups * kGroupThreads;
  /// Hopper has several narrow blocks of one group to a processor. One that is alone needs more producers.
  static constexpr int kProducers = IsHopper && Groups == 1 && Dim <= kNarrowHeadDim ? kWarp : kGroupThreads;
  static constexpr int kThreads = kConsumers + kProducers;

  HB_DEVICE static int first_column() { return kSlices == 1 ? 0 : static_cast<int>(blockIdx.y) * kSliceDim; }
  /// The squares of a tile from that column on.
  HB_DEVICE static Shared slice_of(Shared tile) { return tile + first_column() / kPanelCols * kSquareBytes; }

  /// A tile as the operand of a product that sums along the head.
  HB_DEVICE static Operand<Along::kSum> along_head(Shared tile, int step) {
    return {tile + step / kPanelSteps * kSquareBytes, step % kPanelSteps};
  }

  /// This producer thread's piece of one row of a tile; zeros unless `is_real`.
  HB_DEVICE static void load_row(Shared tile, int row, const Bf16* from, bool is_real, int head_dim) {
    const int piece = threadIdx.x % 8;
    HB_UNROLL
    for (int square = 0; square < Dim / kPanelCols; ++square) {
      const int col = square * kPanelCols + 8 * piece;
      copy_or_zero_16(tile + square * kSquareBytes + piece_offset(row, piece), from + col,
                      is_real && col < head_dim);
    }
  }

  /// Calls `f(row)` for each row of a tile that this producer thread has a piece of.
  HB_DEVICE static void for_own_rows(auto f) {
#pragma unroll 2
    for (int row = (threadIdx.x - kConsumers) / 8; row < kGroupRows; row += kProducers / 8) f(row);
  }

  /// Splits the block into its two roles.
  HB_DEVICE static void run(auto produce, auto consume) {
    const int group = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kGroupThreads, 0);
    if (group == Groups) {
      if constexpr (Groups == 2) shrink_registers<40>();
      produce();
    } else {
      if constexpr (Groups == 2) grow_registers<232>();
      consume(group);
    }
  }
};

/// The usual tile of keys or values, in consecutive slots. Its rows from `count` on are zeros.
template <int Dim, int Threads>
HB_DEVICE void load_run(Shared tile, const Bf16* from, int count) {
  const int thread = threadIdx.x % Threads;
  HB_UNROLL
  for (int first = 0; first < kKeyTile; first += Threads / 8) {
    HB_UNROLL
    for (int square = 0; square < Dim / kPanelCols; ++square) {
      copy_or_zero_16(tile + square * kSquareBytes + first / 8 * 8 * kPanelRowBytes +
                          piece_offset(first % 8 + thread / 8, thread % 8),
                      from + (thread / 8 * Dim + thread % 8 * 8) + first * Dim + square * kPanelCols,
                      first < count - thread / 8);
    }
  }
}

/// For kernels that hold queries and stream keys and values by them. A stage is a tile of each.
template <bool Hopper, int Dim, int Groups, bool IsGeneral>
struct KeyStream : HeadTiling<Hopper, Dim, Groups, IsGeneral> {
  using Base = HeadTiling<Hopper, Dim, Groups, IsGeneral>;
  static constexpr int kStages = !Hopper && Dim > kNarrowHeadDim ? 1 : Groups == 1 ? 3 : 4;
  static constexpr int kStageBytes = 2 * Base::kTileBytes;
  using Pipeline = Ring<Hopper, kStages, kStageBytes, kStages * kStageBytes>;
  static constexpr int kSharedBytes = kStages * kStageBytes + Pipeline::kBarrierBytes;

  HB_DEVICE static void initialize() {
    if (threadIdx.x == 0) Pipeline::initialize(Base::kProducers, Base::kConsumers / kWarp);
    __syncthreads();
  }

  /// Positions beyond the work's last arrive as zeros, since their slots may hold anything. If it
  /// `IsEarly`, it waits for the kernels ahead only at a tile that holds some of the batch's own keys.
  template <bool IsEarly = false>
  HB_DEVICE static void produce(Pipeline& ring, const KvStore& kv, const std::int32_t* pages,
                                const QueryWork& work, int kv_head) {
    const Span& span = work.span;
    const Bf16* keys = kv_row(kv.keys, kv, kv_head, 0);
    const Bf16* values = kv_row(kv.values, kv, kv_head, 0);
    for (int first = work.first_key; first < work.end_key; first += kKeyTile) {
      // A tile is one page, or rows of a packed parent followed by rows of its child.
      const int early_slot = slot_of(span, pages, first);
      const int late_slot = span.page_table >= 0 ? early_slot : span.first_row + first - span.start;
      const Shared stage = ring.acquire();
      if (IsEarly && first + kKeyTile > span.start) await_earlier_kernels();
      const bool is_one_run = early_slot == late_slot || first + kKeyTile <= span.start;
      if (is_one_run && kv.head_dim == Dim) {
        load_run<Dim, Base::kProducers>(stage, keys + Index{early_slot} * Dim, work.end_key - first);
        load_run<Dim, Base::kProducers>(stage + Base::kTileBytes, values + Index{early_slot} * Dim,
                                        work.end_key - first);
      } else {
        Base::for_own_rows([&](int row) {
          const bool is_real = first + row < work.end_key;
          const Index offset =
              Index{is_real ? row + (first + row < span.start ? early_slot : late_slot) : 0} * kv.head_dim;
          Base::load_row(stage, row, keys + offset, is_real, kv.head_dim);
          Base::load_row(stage + Base::kTileBytes, row, values + offset, is_real, kv.head_dim);
        });
      }
      ring.publish();
    }
  }
};

/// The two queries whose scores a consumer thread holds. Beyond the work's last, they repeat it.
struct OwnQueries {
  HB_DEVICE OwnQueries(const StagedBatch& batch, const QueryWork& work, int kv_head)
      : queries{{batch.shape, kv_head, work.first_query + min(local(0), work.queries - 1)},
                {batch.shape, kv_head, work.first_query + min(local(1), work.queries - 1)}},
        is_real{local(0) < work.queries, local(1) < work.queries},
        positions{*batch.positions.row<int>(queries[0].row), *batch.positions.row<int>(queries[1].row)} {}

  HB_DEVICE static int local(int half) { return warp_index() * 16 + half * 8 + lane_index() / 4; }

  /// Their rows of `tensor`, as a left operand.
  template <int Steps>
  HB_DEVICE void load(Fragment (&to)[Steps], const Tensor& tensor, int head_dim) const {
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto* pairs =
          reinterpret_cast<const std::uint32_t*>(queries[half].in<Bf16>(tensor, head_dim)) + lane_index() % 4;
      HB_UNROLL
      for (int eight = 0; eight < 2 * Steps; ++eight) {
        to[eight / 2][eight % 2 * 2 + half] = 8 * eight < head_dim ? pairs[4 * eight] : 0;
      }
    }
  }

  /// Sets the scores of keys that come after their query to -infinity.
  HB_DEVICE void mask(float (&scores)[kKeyTile / 2], int first_key) const {
    if (first_key + kKeyTile - 1 <= min(positions[0], positions[1])) return;
    const int first = first_key + lane_index() % 4 * 2;
    HB_UNROLL
    for (int index = 0; index < kKeyTile / 2; ++index) {
      if (index / 4 * 8 + index % 2 > positions[index / 2 % 2] - first) scores[index] = -INFINITY;
    }
  }

  /// The same for keys that are behind their query's window.
  HB_DEVICE void mask_old(float (&scores)[kKeyTile / 2], int first_key, const AttentionShape& shape) const {
    const int oldest[] = {shape.first_seen(positions[0]), shape.first_seen(positions[1])};
    if (first_key >= max(oldest[0], oldest[1])) return;
    const int first = first_key + lane_index() % 4 * 2;
    HB_UNROLL
    for (int index = 0; index < kKeyTile / 2; ++index) {
      if (index / 4 * 8 + index % 2 < oldest[index / 2 % 2] - first) scores[index] = -INFINITY;
    }
  }

  Query queries[2];
  bool is_real[2];
  int positions[2];
};

/// Calls `f(col, a, b)` for each pair of neighbouring columns that this thread holds of one of its two rows.
template <int Count>
HB_DEVICE void for_own_pairs(const float (&sums)[Count], int half, int cols, auto f) {
  HB_UNROLL
  for (int eight = 0; eight < Count / 4; ++eight) {
    if (8 * eight < cols)
      f(8 * eight + lane_index() % 4 * 2, sums[4 * eight + 2 * half], sums[4 * eight + 2 * half + 1]);
  }
}

HB_DEVICE void store_pair(Bf16* to, float a, float b) {
  *reinterpret_cast<std::uint32_t*>(to) = pack_pair(a, b);
}
HB_DEVICE void store_pair(float* to, float a, float b) { *reinterpret_cast<float2*>(to) = {a, b}; }

inline bool is_general(const Attention& op) {
  return op.batch.shape.head_dim > kNarrowHeadDim || op.batch.shape.window > 0 || op.sinks;
}

/// Calls `f.operator()<Hopper, Dim, IsGeneral>()`.
void dispatch_head(const Context& context, const Attention& op, auto f) {
  const AttentionShape& shape = op.batch.shape;
  const auto with_dim = [&]<bool Hopper>(std::bool_constant<Hopper>) {
    if (shape.head_dim > kNarrowHeadDim) return f.template operator()<Hopper, 256, true>();
    if (shape.head_dim > 64)
      return is_general(op) ? f.template operator()<Hopper, 128, true>()
                            : f.template operator()<Hopper, 128, false>();
    is_general(op) ? f.template operator()<Hopper, 64, true>() : f.template operator()<Hopper, 64, false>();
  };
  context.is_hopper() ? with_dim(std::true_type{}) : with_dim(std::false_type{});
}

/// Backward's second half. `dots` is each query's dot product of y and d_y; `parts` is scratch for `KeySum`s.
void enqueue_key_gradients(Context& context, const AttentionBackward& op, const float* dots, float* parts);

}  // namespace halfbyte::cuda
