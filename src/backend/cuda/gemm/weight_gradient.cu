// d_weight += d_y^T * x. Both operands have the summed index, the row, as their panels' rows.

#include <algorithm>

#include "backend/cuda/gemm/accumulate.cuh"
#include "backend/cuda/gemm/product.h"
#include "formats/stochastic.h"

namespace halfbyte::cuda {
namespace {

template <bool Hopper>
struct Tiling {
  static constexpr int kGroups = 2;  ///< Each has one square of outputs.
  static constexpr int kInputSquares = 4;
  static constexpr int kStages = Hopper ? 4 : 2;
  static constexpr int kOutputs = kGroups * kPanelCols;
  static constexpr int kInputs = kInputSquares * kPanelCols;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kStageBytes = (kGroups + kInputSquares) * kSquareBytes;
  using Pipeline = Ring<Hopper, kStages, kStageBytes, kStages * kStageBytes>;
  static constexpr int kOrderOffset = kStages * kStageBytes + Pipeline::kBarrierBytes;
  static constexpr int kSharedBytes = kOrderOffset + 4 * kMaxExperts;
  static_assert(Hopper || kSharedBytes <= kPortableSharedBytes);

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
HB_DEVICE int* expert_order() {
  return &at<int>(shared_base() + T::kOrderOffset);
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
    expert_order<T>()[place] = expert;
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
      for (int round = 0; round < kRounds; ++round)
        sources[round] = source_of(first + kPanelCols + 16 * round + thread / 8);
    }
  }
  ring.drain();
}

/// One of the two rows of d_weight that a thread shares with its three neighbours.
template <typename T>
struct OwnRow {
  HB_DEVICE OwnRow(const WeightGradient& op, const Tile<T>& tile, int half) {
    const int output = tile.first_output + warp_index() * 16 + half * 8 + lane_index() / 4;
    first = (tile.expert * op.d_y.cols + output) * op.d_weight.stride + tile.first_input;
    cols = output < op.d_y.cols ? min(static_cast<int>(op.x.cols) - tile.first_input, T::kInputs) : 0;
  }

  Index first;
  int cols;
};

template <bool Hopper>
HB_DEVICE void add_floats(const WeightGradient& op, const Tile<Tiling<Hopper>>& tile,
                          const float (&sums)[Tiling<Hopper>::kInputs / 2]) {
  HB_UNROLL
  for (int half = 0; half < 2; ++half) {
    const OwnRow row(op, tile, half);
    if (op.d_weight.dtype == DType::kF32) {
      add_wide<Hopper>(op.d_weight.row<float>() + row.first, row.cols, sums, half);
    } else {
      add_narrow(op.d_weight.row<Bf16>() + row.first, row.cols, sums, half,
                 cheap_noise(op.seed, static_cast<std::uint32_t>(row.first)));
    }
  }
}

/// The twin of the CPU's `AddToInt8`. A thread has eight columns of each block of 32, in each of two rows.
template <typename T>
HB_DEVICE void add_int8(const WeightGradient& op, const Tile<T>& tile, const float (&sums)[T::kInputs / 2]) {
  constexpr int kBlocks = T::kInputs / int8::kBlock;
  const Int8Gradient& total = op.int8_sum;
  const int own = lane_index() % 4 * Eight::kSize;
  // A lane works out the multipliers of one block, for the lanes that have the same columns in it.
  const int own_block =
      min(tile.first_input + lane_index() / 4 * int8::kBlock, static_cast<int>(op.x.cols) - int8::kBlock);
  const Eight factors = Eight::load(total.factors.columns.row<float>(tile.expert) + own_block + own);
  const float mean = total.factors.means.row<float>()[tile.expert];
  const Eight multipliers = Eight::of([&](int i) {
    return mean > 0 ? rsqrtf(__fdividef(factors[i], mean) + Int8Gradient::kLeastShare) : 1.0F;
  });
  HB_UNROLL
  for (int half = 0; half < 2; ++half) {
    const OwnRow<T> row(op, tile, half);
    auto* codes = reinterpret_cast<uint2*>(total.codes.row<std::byte>() + row.first + own);
    Bf16* scales = total.scales.row<Bf16>() + row.first / int8::kBlock;
    const std::uint32_t seed = cheap_noise(op.seed, static_cast<std::uint32_t>(row.first));
    EightCodes old[kBlocks];
    Bf16 old_scales[kBlocks];
    HB_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      old[block] = {block * int8::kBlock < row.cols ? codes[4 * block] : uint2{}};
      old_scales[block] = block * int8::kBlock < row.cols ? scales[block] : 0;
    }
    __syncwarp();  // The old scales have been read.
    HB_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const Eight increment = gather_block(sums, half, block);
      const Eight sum = Eight::of([&](int i) {
        const float multiplier = __shfl_sync(kAllLanes, multipliers[i], 4 * block + lane_index() % 4);
        return fmaf(increment[i], multiplier, old[block][i] * bf16_to_float(old_scales[block]));
      });
      // Rounded up with a margin, so that no code leaves its range.
      const auto scale = static_cast<Bf16>(
          drop_bits<16>(warp_reduce<4>(sum.amax(0), MaxOrNan{}) * (1.0001F / 127), 0xFFFFU));
      const float inverse = at_most(__fdividef(1.0F, bf16_to_float(scale)), kFloatMax);
      const std::uint32_t noise = cheap_noise(seed, block * int8::kBlock + own);
      const EightCodes rounded =
          EightCodes::round(Eight::of([&](int i) { return sum[i] * inverse; }), {noise, noise * 0x9E3779B9U});
      if (block * int8::kBlock >= row.cols) continue;
      codes[4 * block] = rounded.words;
      if (own == 0) scales[block] = scale;
    }
  }
}

template <bool Hopper, bool IsInt8, typename T = Tiling<Hopper>>
HB_DEVICE void consume(const WeightGradient& op, int group) {
  using Core = Mma<Hopper>;
  typename T::Pipeline ring;
  for (int turn = 0; tile_of_turn(turn) < T::count(op); ++turn) {
    const Tile<T> tile(op, tile_of_turn(turn));
    if (tile.first_row == tile.end_row) continue;
    // FP32 is added to in L2, and no thread waits for it.
    if (const OwnRow<T> row(op, tile, lane_index() % 2);
        op.d_weight.dtype != DType::kF32 && row.cols > 0 && lane_index() % 4 < 2) {
      const Tensor& total = IsInt8 ? op.int8_sum.codes : op.d_weight;
      const auto size = static_cast<int>(size_of(total.dtype));
      prefetch_to_l2(total.row<std::byte>() + row.first * size, row.cols * size);
      if constexpr (IsInt8) prefetch_line(op.int8_sum.scales.row<Bf16>() + row.first / int8::kBlock);
    }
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
      if constexpr (!Hopper) {
        ring.release();
      } else if (first > tile.first_row) {
        ring.release(2);
      }
    }
    Core::wait();
    Core::settle(sums);
    if constexpr (Hopper) ring.release();
    if constexpr (IsInt8) {
      add_int8(op, tile, sums);
    } else {
      add_floats(op, tile, sums);
    }
  }
}

template <bool Hopper, bool IsInt8, typename T = Tiling<Hopper>>
__global__ void __launch_bounds__(T::kThreads, 1)
    weight_gradient_kernel(const __grid_constant__ WeightGradient op) {
  if constexpr (kCompilingForHopper || !Hopper) {
    if (threadIdx.x == 0) T::Pipeline::initialize(kGroupThreads, T::kGroups * 4);
    await_inputs();
    sort_experts<T>(op);
    const int group = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kGroupThreads, 0);
    if (group == T::kGroups) {
      if constexpr (Hopper) shrink_registers<72>();
      produce<T>(op);
    } else {
      if constexpr (Hopper) grow_registers<216>();
      consume<Hopper, IsInt8>(op, group);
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

template <bool Hopper, typename T = Tiling<Hopper>>
void launch(Context& context, const WeightGradient& op) {
  const auto blocks = static_cast<unsigned>(std::min(T::count(op), context.processors()));
  context.launch(op.int8_sum ? weight_gradient_kernel<Hopper, true> : weight_gradient_kernel<Hopper, false>,
                 {blocks, T::kThreads, T::kSharedBytes}, op);
}

}  // namespace

/// A dense product with too few tiles for the GPU is cut along its rows, and the parts are added in order.
void enqueue(Context& context, const WeightGradient& op) {
  constexpr Index kLeastPartRows = 1024;
  const auto multiply = context.is_hopper() ? launch<true> : launch<false>;
  const Index parts =
      std::min<Index>(context.processors() / Tiling<true>::count(op), op.d_y.rows / kLeastPartRows);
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
