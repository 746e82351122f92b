// d_weight += d_y^T * x. Both operands have the summed index, the row, as their panels' rows.

#include <algorithm>

#include "backend/cuda/gemm/accumulate.cuh"
#include "backend/cuda/gemm/product.h"

namespace halfbyte::cuda {
namespace {

template <bool Hopper, typename Adder>
struct Tiling {
  using Addition = Adder;
  static constexpr bool kHopper = Hopper;
  static constexpr int kGroups = 2;  ///< Each has one square of outputs.
  static constexpr int kInputSquares = Addition::kCols / kPanelCols;
  static constexpr int kStages = Hopper ? 4 : 2;
  static constexpr int kOutputs = kGroups * kPanelCols;
  static constexpr int kInputs = kInputSquares * kPanelCols;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kStageBytes = (kGroups + kInputSquares) * kSquareBytes;
  using Pipeline = Ring<Hopper, kStages, kStageBytes, kStages * kStageBytes>;
  static constexpr int kAdditionOffset = round_up(kStages * kStageBytes + Pipeline::kBarrierBytes, 128);
  static constexpr int kOrderOffset = kAdditionOffset + 4 * kGroups * Addition::kSharedBytes;
  static constexpr int kSharedBytes = kOrderOffset + 2 * kMaxExperts;
  static_assert(kSharedBytes <= (Hopper ? 227 << 10 : kPortableSharedBytes));

  HB_INLINE static int down(const WeightGradient& op) {
    return static_cast<int>(ceil_div(op.d_y.cols, kOutputs));
  }
  HB_INLINE static int across(const WeightGradient& op) {
    return static_cast<int>(ceil_div(op.x.cols, kInputs));
  }
  HB_INLINE static int count(const WeightGradient& op) {
    return static_cast<int>(op.experts) * down(op) * across(op);
  }
};

HB_DEVICE int first_row_of(const WeightGradient& op, int expert) {
  const auto rows = static_cast<int>(op.d_y.rows);
  if (op.offsets) return op.offsets[expert];
  return min(expert * round_up(ceil_div(rows, static_cast<int>(op.experts)), kPanelCols), rows);
}

/// The experts, busiest first.
template <typename T>
HB_DEVICE std::int16_t* expert_order() {
  return &at<std::int16_t>(shared_base() + T::kOrderOffset);
}

template <typename T>
HB_DEVICE void sort_experts(const WeightGradient& op) {
  int* rows = &at<int>(shared_base());  // The ring is not yet in use.
  for (int expert = threadIdx.x; expert < op.experts; expert += T::kThreads)
    rows[expert] = first_row_of(op, expert + 1) - first_row_of(op, expert);
  __syncthreads();
  for (int expert = threadIdx.x; expert < op.experts; expert += T::kThreads) {
    int place = 0;
    for (int other = 0; other < op.experts; ++other)
      place += rows[other] > rows[expert] || (rows[other] == rows[expert] && other < expert) ? 1 : 0;
    expert_order<T>()[place] = static_cast<std::int16_t>(expert);
  }
  __syncthreads();
}

/// Tiles are dealt from the longest down, back and forth over the blocks, which evens out their loads.
HB_DEVICE int tile_of_turn(int turn) {
  return static_cast<int>(turn * gridDim.x + (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x));
}

template <typename T>
struct Tile {
  HB_DEVICE Tile(const WeightGradient& op, int index)
      : expert(expert_order<T>()[index / (T::down(op) * T::across(op))]),
        first_output(index / T::across(op) % T::down(op) * T::kOutputs),
        first_input(index % T::across(op) * T::kInputs),
        first_row(first_row_of(op, expert)),
        end_row(first_row_of(op, expert + 1)) {}

  /// A warp's part of it.
  HB_DEVICE Patch patch(const WeightGradient& op, int warp) const {
    const int output = first_output + warp * Patch::kRows;
    return {(expert * op.d_y.cols + output) * op.d_weight.stride + first_input,
            op.d_weight.stride,
            min(static_cast<int>(op.d_y.cols) - output, Patch::kRows),
            min(static_cast<int>(op.x.cols) - first_input, T::kInputs),
            expert,
            first_input};
  }

  int expert;
  int first_output;
  int first_input;
  int first_row;
  int end_row;
};

/// One piece of a row in each of `Squares` squares; zeros for a row of -1. A row's padding reaches only
/// results that are dropped.
template <int Squares>
HB_DEVICE void load_row(Shared to, const Tensor& from, int row, int first_col) {
  const auto* pieces =
      reinterpret_cast<const uint4*>(from.row<Bf16>() + first_col) +
      static_cast<std::uint32_t>(row) * static_cast<std::uint32_t>(from.stride / Eight::kSize);
  const int cols_left = row < 0 ? 0 : static_cast<int>(from.cols) - first_col;
  HB_UNROLL
  for (int square = 0; square < Squares; ++square)
    copy_or_zero_16(to + square * kSquareBytes, pieces + 8 * square, square * kPanelCols < cols_left);
}

template <typename T>
HB_DEVICE void produce(const WeightGradient& op) {
  constexpr int kRounds = 4;
  const int thread = threadIdx.x % kGroupThreads;
  typename T::Pipeline ring;
  for (int turn = 0; tile_of_turn(turn) < T::count(op); ++turn) {
    const Tile<T> tile(op, tile_of_turn(turn));
    const auto source_of = [&](int row) {
      return row >= tile.end_row ? -1 : op.source ? op.source[row] : row;
    };
    int sources[kRounds];
    HB_UNROLL
    for (int round = 0; round < kRounds; ++round)
      sources[round] = source_of(tile.first_row + 16 * round + thread / 8);
    for (int first = tile.first_row; first < tile.end_row; first += kPanelCols) {
      // These loads go first, or they would queue behind the copies.
      int next_sources[kRounds];
      HB_UNROLL
      for (int round = 0; round < kRounds; ++round)
        next_sources[round] = source_of(first + kPanelCols + 16 * round + thread / 8);
      const Shared stage = ring.acquire();
      HB_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const int local = 16 * round + thread / 8;
        const Shared to = stage + piece_offset(local, thread % 8);
        load_row<T::kGroups>(to, op.d_y, sources[round] < 0 ? -1 : first + local,
                             tile.first_output + thread % 8 * 8);
        load_row<T::kInputSquares>(to + T::kGroups * kSquareBytes, op.x, sources[round],
                                   tile.first_input + thread % 8 * 8);
      }
      ring.publish();
      HB_UNROLL
      for (int round = 0; round < kRounds; ++round) sources[round] = next_sources[round];
    }
  }
  ring.drain();
}

template <typename T>
HB_DEVICE void consume(const WeightGradient& op, int group) {
  using Core = Mma<T::kHopper>;
  typename T::Pipeline ring;
  typename T::Addition addition;
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);  // So that the assembler knows it to be uniform.
  const Shared room = shared_base() + T::kAdditionOffset + warp * T::Addition::kSharedBytes;
  for (int turn = 0; tile_of_turn(turn) < T::count(op); ++turn) {
    const Tile<T> tile(op, tile_of_turn(turn));
    if (tile.first_row == tile.end_row) continue;
    addition.prefetch(op, tile.patch(op, warp));
    float sums[T::kInputs / 2] = {};
    Core::settle(sums);
#pragma unroll 1
    for (int first = tile.first_row; first < tile.end_row; first += kPanelCols) {
      const Shared stage = ring.take();
      Core::begin();
      HB_UNROLL
      for (int step = 0; step < kPanelSteps; ++step) {
        Core::add(sums, Operand<Along::kOutput>(stage + group * kSquareBytes, step),
                  Operand<Along::kOutput>(stage + T::kGroups * kSquareBytes, step));
      }
      Core::commit();
      Core::template wait<1>();
      if constexpr (!T::kHopper) {
        ring.release();
      } else if (first > tile.first_row) {
        ring.release(2);
      }
      addition.advance(op, room);
    }
    Core::wait();
    Core::settle(sums);
    if constexpr (T::kHopper) ring.release();
    addition.start(op, room, tile.patch(op, warp), sums);
  }
  addition.finish(op, room);
}

template <typename T>
__global__ void __launch_bounds__(T::kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ WeightGradient op) {
  if constexpr (kCompilingForHopper || !T::kHopper) {
    if (threadIdx.x == 0) T::Pipeline::initialize(kGroupThreads, T::kGroups * 4);
    await_inputs();
    sort_experts<T>(op);
    const int group = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kGroupThreads, 0);
    if (group == T::kGroups) {
      if constexpr (T::kHopper) shrink_registers<56>();
      produce<T>(op);
    } else {
      if constexpr (T::kHopper) grow_registers<224>();
      consume<T>(op, group);
    }
  }
}

__global__ void add_parts_kernel(const float4* parts, int count, Index size, float4* total) {
  await_inputs();
  for (Index index = thread_in_grid(); index < size; index += threads_in_grid()) {
    float4 sum = total[index];
#pragma unroll 4
    for (int part = 0; part < count; ++part) {
      const float4 own = parts[part * size + index];
      sum = {sum.x + own.x, sum.y + own.y, sum.z + own.z, sum.w + own.w};
    }
    total[index] = sum;
  }
}

template <typename T>
void launch(Context& context, const WeightGradient& op) {
  const auto blocks = static_cast<unsigned>(std::min(T::count(op), context.processors()));
  context.launch(weight_gradient_kernel<T>, {blocks, T::kThreads, T::kSharedBytes}, op);
}

template <bool Hopper>
void launch_for_type(Context& context, const WeightGradient& op) {
  if (op.int8_sum) return launch<Tiling<Hopper, Int8Addition>>(context, op);
  if (op.d_weight.dtype == DType::kBf16) return launch<Tiling<Hopper, Bf16Addition<Hopper>>>(context, op);
  launch<Tiling<Hopper, Fp32Addition<Hopper>>>(context, op);
}

}  // namespace

/// A dense product with too few tiles for the GPU is cut along its rows, and the parts are added in order.
void enqueue(Context& context, const WeightGradient& op) {
  constexpr Index kLeastPartRows = 1024;
  const auto multiply = context.is_hopper() ? launch_for_type<true> : launch_for_type<false>;
  const Index parts = std::min<Index>(context.processors() / Tiling<true, Fp32Addition<true>>::count(op),
                                      op.d_y.rows / kLeastPartRows);
  if (parts < 2 || op.offsets || op.uses_scratch || op.d_weight.dtype != DType::kF32)
    return multiply(context, op);
  WeightGradient split = op;
  split.experts = parts;
  split.d_weight = dense(context.scratch(parts * op.d_weight.bytes()), DType::kF32, parts * op.d_weight.rows,
                         op.d_weight.cols);
  check(cudaMemsetAsync(split.d_weight.data, 0, split.d_weight.bytes(), context.stream()), "clear memory");
  multiply(context, split);
  context.launch(add_parts_kernel, context.strided(op.d_weight.size() / 4), split.d_weight.row<float4>(),
                 static_cast<int>(parts), op.d_weight.size() / 4, op.d_weight.row<float4>());
}

}  // namespace halfbyte::cuda
