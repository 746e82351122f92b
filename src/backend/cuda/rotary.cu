// Embeddings, rotary positions and the KV cache's writes.

#include <algorithm>

#include "backend/cuda/attention/tiles.cuh"
#include "backend/cuda/device/packed.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kHeadLanes = kNarrowHeadDim / 2 / Eight::kSize;

__global__ void embed_kernel(const __grid_constant__ Embed op) {
  const Index row = blockIdx.x;
  const int token = *op.batch.tokens.row<int>(row);
  await_inputs();
  for (int piece = threadIdx.x; piece < op.y.cols / Eight::kSize; piece += blockDim.x) {
    const std::byte* square = square_at(op.table, 0, token / kSquare, piece / 8);
    const Eight x =
        Eight::load(reinterpret_cast<const Bf16*>(square + piece_offset(token % kSquare, piece % 8)));
    Eight::of([&](int i) { return x[i] * op.multiplier; }).store(op.y.row<Bf16>(row) + piece * Eight::kSize);
  }
}

/// A block for each row, and a thread for each frequency.
__global__ void rotary_factors_kernel(const __grid_constant__ RotaryFactors op) {
  const auto position = static_cast<float>(*op.batch.positions.row<int>(blockIdx.x));
  await_inputs();
  float sine;
  float cosine;
  sincosf(position * op.frequencies.row<float>()[threadIdx.x], &sine, &cosine);
  op.y.row<float>(blockIdx.x)[threadIdx.x] = cosine * op.gain;
  op.y.row<float>(blockIdx.x)[blockDim.x + threadIdx.x] = sine * op.gain;
}

/// Eight lanes share a head. Each holds eight values of its first half, and their partners in the second.
struct HeadPiece {
  HB_DEVICE static int col() { return threadIdx.x % kHeadLanes * Eight::kSize; }

  /// Zeros for a lane beyond the head.
  template <typename T>
  HB_DEVICE static HeadPiece load(const T* head, int half) {
    return col() < half ? HeadPiece{Eight::load(head + col()), Eight::load(head + half + col())}
                        : HeadPiece{};
  }

  template <typename T>
  HB_DEVICE void store(T* head, int half) const {
    if (col() >= half) return;
    low.store(head + col());
    high.store(head + half + col());
  }

  HB_DEVICE HeadPiece zip(const HeadPiece& other, auto f) const {
    return {Eight::of([&](int i) { return f(low[i], other.low[i]); }),
            Eight::of([&](int i) { return f(high[i], other.high[i]); })};
  }

  /// The mean over the head of this * other.
  HB_DEVICE float mean_product(const HeadPiece& other, int half) const {
    return warp_reduce<kHeadLanes>(high.dot(other.high, low.dot(other.low, 0)), Add{}) /
           static_cast<float>(2 * half);
  }

  /// `turn` holds cosines and sines. A `direction` of -1 is the backward of +1.
  HB_DEVICE HeadPiece rotated(const HeadPiece& turn, float direction) const {
    return {Eight::of([&](int i) { return low[i] * turn.low[i] - high[i] * (direction * turn.high[i]); }),
            Eight::of([&](int i) { return high[i] * turn.low[i] + low[i] * (direction * turn.high[i]); })};
  }

  Eight low;
  Eight high;
};

/// The largest magnitude in each INT8 block that this lane has a part of. The whole warp calls it.
HB_DEVICE float2 block_amax(const HeadPiece& x, int half) {
  const float own[] = {x.low.amax(0), x.high.amax(0)};
  float2 amax{};
  HB_UNROLL
  for (int other = 0; other < 2 * kHeadLanes; ++other) {
    const float value = __shfl_sync(kAllLanes, own[other / kHeadLanes], other % kHeadLanes, kHeadLanes);
    const int block = (other / kHeadLanes * half + other % kHeadLanes * Eight::kSize) / int8::kBlock;
    if (block == HeadPiece::col() / int8::kBlock) amax.x = MaxOrNan{}(amax.x, value);
    if (block == (half + HeadPiece::col()) / int8::kBlock) amax.y = MaxOrNan{}(amax.y, value);
  }
  return amax;
}

/// Eight values of a key or a value, from column `col` on, through INT8.
HB_DEVICE void store_int8(const KvStore& kv, bool is_key, int kv_head, int slot, int col, const Eight& x,
                          float amax) {
  void* store = is_key ? kv.keys : kv.values;
  const std::uint32_t scale = int8::scale_byte(amax);
  if (kv.dtype != DType::kU8) {
    return Eight::of([&](int i) { return int8::decode(int8::encode(x[i], scale), scale); })
        .store(kv_row(store, kv, kv_head, slot) + col);
  }
  std::byte* page = Int8Page::find(store, kv, kv_head, slot);
  const int row = slot % kPageTokens;
  HB_UNROLL
  for (int i = 0; i < Eight::kSize; ++i) {
    page[Int8Page::code_offset(kv.head_dim, row, is_key ? Int8Page::key_place(col + i) : col + i)] =
        Int8Page::stored_code(int8::encode(x[i], scale));
  }
  if (col % int8::kBlock == 0)
    page[Int8Page::scale_offset(kv.head_dim, row, col)] = Int8Page::stored_scale(scale);
}

template <bool IsInt8>
__global__ void rotate_kernel(const __grid_constant__ RotateAndStore op) {
  const AttentionShape& shape = op.batch.shape;
  const int half = shape.head_dim / 2;
  const int heads = shape.heads + 2 * shape.kv_heads;
  const Index row = blockIdx.x;
  const int wanted = (blockIdx.y * kThreads + threadIdx.x) / kHeadLanes;
  const int head = min(wanted, heads - 1);
  const int slot = *op.batch.slots.row<int>(row);
  const float* norm = (head < shape.heads ? op.query_norm : op.key_norm).row<float>();
  if (norm != nullptr) prefetch_line(norm + threadIdx.x % shape.head_dim);
  await_inputs();
  const HeadPiece x = HeadPiece::load(op.qkv.row<Bf16>(row) + head * shape.head_dim, half);
  const HeadPiece turn = HeadPiece::load(op.rotary.row<float>(row), half);
  HeadPiece normed = x;
  if (op.query_norm) {
    const HeadPiece weight = HeadPiece::load(norm, half);
    const float inverse = 1.0F / sqrtf(x.mean_product(x, half) + op.epsilon);
    normed = x.zip(weight, [&](float value, float gain) { return value * inverse * gain; });
  }
  const int kv_head = head - shape.heads;
  const bool is_key = kv_head < shape.kv_heads;
  const HeadPiece y = is_key ? normed.rotated(turn, 1) : x;
  const float2 amax = IsInt8 ? block_amax(y, half) : float2{};
  if (wanted >= heads || HeadPiece::col() >= half) return;
  const int stored_head = is_key ? kv_head : kv_head - shape.kv_heads;
  if (kv_head < 0) {
    y.store(op.queries.row<Bf16>(row) + head * shape.head_dim, half);
  } else if constexpr (IsInt8) {
    store_int8(op.kv, is_key, stored_head, slot, HeadPiece::col(), y.low, amax.x);
    store_int8(op.kv, is_key, stored_head, slot, half + HeadPiece::col(), y.high, amax.y);
  } else {
    y.store(kv_row(is_key ? op.kv.keys : op.kv.values, op.kv, stored_head, slot), half);
  }
}

/// For `heads` heads of each row, from `first_head` on. Each block leaves its share of the norm's gradient in
/// a row of `shares`.
__global__ void rotate_backward_kernel(const __grid_constant__ RotateBackward op, int first_head, int heads,
                                       const float* norm, Tensor shares) {
  __shared__ __align__(16) float of_head[kThreads / kHeadLanes][kNarrowHeadDim];
  await_inputs();
  const RotateAndStore& forward = op.forward;
  const int half = forward.batch.shape.head_dim / 2;
  const Index count = op.d_qkv.rows * heads;
  const HeadPiece weight = norm == nullptr ? HeadPiece{} : HeadPiece::load(norm, half);
  HeadPiece share{};
  for (Index wanted = thread_in_grid() / kHeadLanes; wanted < round_up(count, kWarp / kHeadLanes);
       wanted += threads_in_grid() / kHeadLanes) {
    const Index row = min(wanted, count - 1) / heads;
    const Index col = (first_head + min(wanted, count - 1) - row * heads) * 2 * half;
    HeadPiece d = HeadPiece::load(op.d_qkv.row<Bf16>(row) + col, wanted < count ? half : 0)
                      .rotated(HeadPiece::load(forward.rotary.row<float>(row), half), -1);
    if (norm != nullptr) {
      const HeadPiece x = HeadPiece::load(forward.qkv.row<Bf16>(row) + col, half);
      const float inverse = 1.0F / sqrtf(x.mean_product(x, half) + forward.epsilon);
      share = share.zip(d.zip(x, [&](float a, float b) { return a * b * inverse; }), Add{});
      d = d.zip(weight, [](float a, float b) { return a * b; });
      const float pull = d.mean_product(x, half) * inverse * inverse;
      d = d.zip(x, [&](float a, float b) { return (a - b * pull) * inverse; });
    }
    if (wanted < count) d.store(op.d_qkv.row<Bf16>(row) + col, half);
  }
  if (norm == nullptr) return;
  share.store(of_head[threadIdx.x / kHeadLanes], half);
  __syncthreads();
  if (threadIdx.x >= 2 * half) return;
  float total = 0;
  for (const auto& values : of_head) total += values[threadIdx.x];
  shares.row<float>(blockIdx.x)[threadIdx.x] = total;
}

/// Copies that can be made at once, since none writes a page that another uses.
struct IndependentCopies {
  static constexpr int kMost = 256;

  bool has_room_for(const PageCopy& next) const {
    return count < kMost && std::none_of(
                                copies, copies + count,
                                [&](const PageCopy& copy) {
                                  return copy.to == next.to || copy.to == next.from || copy.from == next.to;
                                });
  }

  PageCopy copies[kMost];
  int count = 0;
};

/// For each copy, a block for each page of each head's keys, and of its values.
__global__ void copy_pages_kernel(KvStore kv, const __grid_constant__ IndependentCopies run) {
  await_inputs();
  const PageCopy copy = run.copies[blockIdx.x];
  auto* store = static_cast<std::byte*>(blockIdx.y % 2 == 0 ? kv.keys : kv.values);
  const int first = static_cast<int>(blockIdx.z) * kPageTokens;
  if (first >= copy.tokens) return;
  const auto page = [&](int index) {
    return reinterpret_cast<uint4*>(store + (blockIdx.y / 2 * kv.slots + Index{index} * kPageTokens + first) *
                                                kv.row_bytes());
  };
  // An `Int8Page` has no rows.
  const int tokens = kv.dtype == DType::kU8 ? kPageTokens : min(copy.tokens - first, kPageTokens);
  for (int piece = threadIdx.x; piece < tokens * kv.row_bytes() / 16; piece += blockDim.x)
    page(copy.to)[piece] = page(copy.from)[piece];
}

bool is_plain(const RotateAndStore& op) {
  const int dim = op.batch.shape.head_dim;
  return dim <= kNarrowHeadDim && op.rotary.cols == dim && !op.has_gates && op.norm_offset == 0;
}

}  // namespace

void enqueue(Context& context, const Embed& op) {
  context.launch(embed_kernel, {static_cast<unsigned>(op.y.rows), kThreads}, op);
}

void enqueue(Context& context, const RotaryFactors& op) {
  context.launch(rotary_factors_kernel,
                 {static_cast<unsigned>(op.y.rows), static_cast<int>(op.frequencies.cols)}, op);
}

void enqueue(Context& context, const RotateAndStore& op) {
  if (!is_plain(op)) return rotate_any(context, op);
  const AttentionShape& shape = op.batch.shape;
  const int lanes = (shape.heads + 2 * shape.kv_heads) * kHeadLanes;
  context.launch(op.kv.is_int8 ? rotate_kernel<true> : rotate_kernel<false>,
                 {dim3(op.qkv.rows, ceil_div(lanes, kThreads)), kThreads}, op);
}

void enqueue(Context& context, const RotateBackward& op) {
  if (!is_plain(op.forward)) return rotate_any(context, op);
  const AttentionShape& shape = op.forward.batch.shape;
  const auto run = [&](int first_head, int heads, const Tensor& norm, const Tensor& d_norm) {
    const Index blocks =
        std::min<Index>(ceil_div(op.d_qkv.rows * heads * kHeadLanes, kThreads), 4 * context.processors());
    const Tensor shares =
        dense(context.scratch(4 * blocks * shape.head_dim), DType::kF32, blocks, shape.head_dim);
    context.launch(rotate_backward_kernel, {static_cast<unsigned>(blocks), kThreads}, op, first_head, heads,
                   norm.row<float>(), shares);
    if (d_norm) add_column_sums(context, shares, d_norm.row<float>());
  };
  run(0, shape.heads, op.forward.query_norm, op.d_query_norm);
  run(shape.heads, shape.kv_heads, op.forward.key_norm, op.d_key_norm);
}

void enqueue(Context& context, const CopyPages& op) {
  for (auto next = op.copies.begin(); next != op.copies.end();) {
    IndependentCopies run;
    int pages = 1;
    for (; next != op.copies.end() && run.has_room_for(*next); ++next) {
      run.copies[run.count++] = *next;
      pages = std::max(pages, ceil_div(next->tokens, kPageTokens));
    }
    context.launch(copy_pages_kernel, {dim3(run.count, 2 * op.kv.heads, pages), kThreads}, op.kv, run);
  }
}

}  // namespace halfbyte::cuda
