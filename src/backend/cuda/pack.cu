// Into and out of the packed layout. Each kernel has a block of 128 threads for each square.

#include "backend/cuda/device/four_over_six.cuh"
#include "backend/cuda/device/packed.cuh"
#include "backend/cuda/ops.h"
#include "core/check.h"

namespace halfbyte::cuda {
namespace {

/// This block's square.
struct Square {
  HB_DEVICE explicit Square(const Matrix& matrix)
      : expert(blockIdx.y),
        first_row(blockIdx.x / squares_across(matrix) * kSquare),
        first_col(blockIdx.x % squares_across(matrix) * kSquare),
        bytes(square_at(matrix, expert, first_row / kSquare, first_col / kSquare)) {}

  int expert;
  int first_row;
  int first_col;
  std::byte* bytes;
};

Grid block_for_each_square(const Matrix& matrix) {
  ensure(matrix.format != Format::kFp32, "the GPU has no FP32 weights");
  return {dim3(squares_down(matrix) * squares_across(matrix), matrix.experts), kGroupThreads};
}

/// The scale and the codes of 16 neighbours in a row.
struct Codes {
  std::uint32_t scale = 0;
  std::uint32_t of[kStep] = {};
};

/// A thread encodes one step of rows g and g + 8, through `encode(row, col)`, and scatters it to the four
/// threads that will multiply it.
template <Format F>
HB_DEVICE void write_square(const Square& square, auto encode) {
  const int row = warp_index() * 16 + lane_index() / 4;
  const int col = lane_index() % 4 * kStep;
  const Codes halves[] = {encode(row, col), encode(row + 8, col)};
  HB_UNROLL
  for (int half = 0; half < 2; ++half)
    square.bytes[Packed<F>::scale_offset(row + 8 * half, col)] = static_cast<std::byte>(halves[half].scale);
  HB_UNROLL
  for (int first = 0; first < 8; first += 2) {
    if constexpr (F == Format::kNvfp4) {
      std::uint32_t word = 0;
      HB_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const std::uint32_t* codes = halves[pair % 2].of + pair / 2 * 8 + first;
        word |= Packed<F>::place(codes[0], pair) | Packed<F>::place(codes[1], pair) << 16;
      }
      *reinterpret_cast<std::uint32_t*>(square.bytes + Packed<F>::word_offset(row, col + first)) = word;
    } else {
      const auto word = [&](int at) {
        return halves[1].of[at] | halves[0].of[at] << 8 | halves[1].of[at + 1] << 16 |
               halves[0].of[at + 1] << 24;
      };
      *reinterpret_cast<uint2*>(square.bytes + Packed<F>::code_offset(row + 8, col + first)) = {
          word(first), word(first + 8)};
    }
  }
}

HB_DEVICE Eight load_master(const auto& op, const Square& square, int row, int col) {
  if (square.first_row + row >= op.y.rows) return {};
  return Eight::load_ragged(op.x, square.expert * op.y.rows + square.first_row + row, square.first_col + col)
      .rounded();
}

__global__ void pack_bf16_kernel(const __grid_constant__ Pack op) {
  await_inputs();
  const Square square(op.y);
  HB_UNROLL
  for (int row = threadIdx.x / 8; row < kSquare; row += kGroupThreads / 8) {
    load_master(op, square, row, threadIdx.x % 8 * 8)
        .store(reinterpret_cast<Bf16*>(square.bytes + piece_offset(row, threadIdx.x % 8)));
  }
}

__global__ void pack_nvfp4_kernel(const __grid_constant__ Pack op, const float* amax) {
  await_inputs();
  const Square square(op.y);
  const nvfp4::OuterScale outer = nvfp4::outer_scale(round_to_bf16(amax[square.expert]), op.four_over_six);
  if (square.first_col == 0 && lane_index() == 0) {
    op.y.outer[square.expert * op.y.scale_rows() + square.first_row / Matrix::kScaleRows + warp_index()] =
        unless_broken(outer.decode, outer.amax);
  }
  write_square<Format::kNvfp4>(square, [&](int row, int col) {
    const Eight halves[] = {load_master(op, square, row, col), load_master(op, square, row, col + 8)};
    Block block;
    HB_UNROLL
    for (int i = 0; i < nvfp4::kBlock; ++i) block.values[i] = halves[i / 8][i % 8];
    const nvfp4::BlockScale scale = choose_scale(block, outer, op.four_over_six);
    Codes codes{scale.byte};
    HB_UNROLL
    for (int i = 0; i < nvfp4::kBlock; ++i) codes.of[i] = nvfp4::encode(block.values[i], scale);
    return codes;
  });
}

__global__ void pack_calibrated_kernel(const __grid_constant__ PackCalibrated op) {
  await_inputs();
  const Square square(op.y);
  const nvfp4::OuterScale outer = calibrated::outer_scale(*op.rounding.amax.row<float>(square.expert));
  if (square.first_col == 0 && lane_index() == 0) {
    op.y.outer[square.expert * op.y.scale_rows() + square.first_row / Matrix::kScaleRows + warp_index()] =
        outer.decode;
  }
  write_square<Format::kNvfp4>(square, [&](int local_row, int local_col) {
    const Index col = square.first_col + local_col;
    if (square.first_row + local_row >= op.y.rows || col >= op.y.cols) return Codes{};
    const Index row = square.expert * op.y.rows + square.first_row + local_row;
    const Eight halves[] = {load_master(op, square, local_row, local_col),
                            load_master(op, square, local_row, local_col + 8)};
    const uint4 stored = *reinterpret_cast<const uint4*>(op.rounding.offsets.row<std::int8_t>(row) + col);
    const std::uint32_t words[] = {stored.x, stored.y, stored.z, stored.w};
    float weights[nvfp4::kBlock];
    std::int8_t offsets[nvfp4::kBlock];
    HB_UNROLL
    for (int i = 0; i < nvfp4::kBlock; ++i) {
      weights[i] = halves[i / 8][i % 8];
      offsets[i] = static_cast<std::int8_t>(words[i / 4] >> (i % 4 * 8));
    }
    Codes codes;
    codes.scale = calibrated::encode_block(
        weights, offsets, op.rounding.scales.row<std::uint8_t>(row)[col / nvfp4::kBlock], outer, codes.of);
    return codes;
  });
}

__global__ void pack_mxfp8_kernel(const __grid_constant__ Pack op) {
  await_inputs();
  const Square square(op.y);
  write_square<Format::kMxfp8>(square, [&](int row, int col) {
    const Eight halves[] = {load_master(op, square, row, col), load_master(op, square, row, col + 8)};
    Codes codes{mxfp8::scale_byte(warp_reduce<2>(halves[0].amax(halves[1].amax(0)), Max{}))};
    HB_UNROLL
    for (int i = 0; i < kStep; ++i) codes.of[i] = mxfp8::encode(halves[i / 8][i % 8], codes.scale);
    return codes;
  });
}

template <Format F>
__global__ void import_kernel(const __grid_constant__ ImportCodes op) {
  await_inputs();
  const Square square(op.y);
  if (F == Format::kNvfp4 && square.first_col == 0 && lane_index() == 0) {
    const Index row = square.first_row + warp_index() * Matrix::kScaleRows;
    op.y.outer[square.expert * op.y.scale_rows() + row / Matrix::kScaleRows] = *op.x.decode_scale.row<float>(
        min(square.expert * op.y.rows + min(row, op.y.rows - 1), op.x.decode_scale.rows - 1));
  }
  write_square<F>(square, [&](int local_row, int local_col) {
    const Index col = square.first_col + local_col;
    if (square.first_row + local_row >= op.y.rows || col >= op.y.cols) return Codes{};
    const Index row = square.expert * op.y.rows + square.first_row + local_row;
    const std::uint8_t* bytes = op.x.codes.row<std::uint8_t>(row);
    Codes codes{op.x.scales.row<std::uint8_t>(row)[col / block_size(F)]};
    HB_UNROLL
    for (int i = 0; i < kStep; ++i)
      codes.of[i] = F == Format::kNvfp4 ? bytes[(col + i) / 2] >> (i % 2 * 4) & 15U : bytes[col + i];
    return codes;
  });
}

/// Calls `f(row, col, local_row, local_col)` for each pair of neighbours that is not padding. `row` counts
/// over all experts.
HB_DEVICE void for_each_pair(const Matrix& matrix, const Square& square, auto f) {
  const int col = 2 * lane_index();
  for (int row = warp_index(); row < kSquare; row += kGroupThreads / kWarp) {
    if (square.first_row + row >= matrix.rows || square.first_col + col >= matrix.cols) return;
    f(square.expert * matrix.rows + square.first_row + row, square.first_col + col, row, col);
  }
}

HB_DEVICE float outer_scale_at(const Matrix& matrix, const Square& square, int row) {
  return matrix.outer[square.expert * matrix.scale_rows() + (square.first_row + row) / Matrix::kScaleRows];
}

template <Format F>
__global__ void export_kernel(const __grid_constant__ ExportCodes op) {
  await_inputs();
  const Square square(op.x);
  for_each_pair(op.x, square, [&](Index row, int col, int local_row, int local_col) {
    const std::uint32_t a = Packed<F>::code_at(square.bytes, local_row, local_col);
    const std::uint32_t b = Packed<F>::code_at(square.bytes, local_row, local_col + 1);
    std::uint8_t* codes = op.y.codes.row<std::uint8_t>(row);
    if constexpr (F == Format::kNvfp4) {
      codes[col / 2] = a | b << 4;
      if (col == 0) *op.y.decode_scale.row<float>(row) = outer_scale_at(op.x, square, local_row);
    } else {
      codes[col] = a;
      codes[col + 1] = b;
    }
    if (col % block_size(F) == 0) {
      op.y.scales.row<std::byte>(row)[col / block_size(F)] =
          square.bytes[Packed<F>::scale_offset(local_row, local_col)];
    }
  });
}

template <Format F>
HB_DEVICE float decode_at(const Matrix& matrix, const Square& square, int row, int col) {
  if constexpr (F == Format::kBf16) {
    return bf16_to_float(reinterpret_cast<const Bf16*>(square.bytes + piece_offset(row, col / 8))[col % 8]);
  } else {
    const std::uint32_t code = Packed<F>::code_at(square.bytes, row, col);
    const auto scale = static_cast<std::uint32_t>(square.bytes[Packed<F>::scale_offset(row, col)]);
    return F == Format::kNvfp4 ? nvfp4::decode(code, scale, outer_scale_at(matrix, square, row))
                               : mxfp8::decode(code, scale);
  }
}

template <Format F>
__global__ void unpack_kernel(const __grid_constant__ Unpack op) {
  await_inputs();
  const Square square(op.x);
  for_each_pair(op.x, square, [&](Index row, int col, int local_row, int local_col) {
    for (int i = 0; i < 2 && col + i < op.x.cols; ++i)
      store_value(op.y, row, col + i, decode_at<F>(op.x, square, local_row, local_col + i));
  });
}

/// It goes through shared memory, so that the square leaves in whole lines.
template <Format F>
__global__ void widen_kernel(const Matrix from, const Matrix to) {
  __shared__ uint4 panel[kSquareBytes / 16];
  await_inputs();
  const Square square(from);
  Fragment fragments[kPanelSteps];
  Packed<F>::load(square.bytes, threadIdx.x).widen(fragments);
  const float outer = F == Format::kNvfp4 ? outer_scale_at(from, square, warp_index() * 16) : 1.0F;
  HB_UNROLL
  for (int index = 0; index < 4 * kPanelSteps; ++index) {
    const std::uint32_t pair = fragments[index / 4][index % 4];
    const int row = warp_index() * 16 + index % 2 * 8 + lane_index() / 4;
    reinterpret_cast<std::uint32_t*>(panel + piece_offset(row, index / 2) / 16)[lane_index() % 4] =
        pack_pair(low_of(pair) * Packed<F>::kGain * outer, high_of(pair) * Packed<F>::kGain * outer);
  }
  __syncthreads();
  auto* target = reinterpret_cast<uint4*>(Square(to).bytes);
  for (int piece = threadIdx.x; piece < kSquareBytes / 16; piece += kGroupThreads)
    target[piece] = panel[piece];
}

}  // namespace

void enqueue(Context& context, const Pack& op) {
  const Grid grid = block_for_each_square(op.y);
  if (op.y.format == Format::kNvfp4) {
    auto* amax = static_cast<float*>(context.scratch(op.y.experts * sizeof(float)));
    find_amax(context, op.x, op.y.rows, amax);
    context.launch(pack_nvfp4_kernel, grid, op, amax);
  } else {
    context.launch(op.y.format == Format::kBf16 ? pack_bf16_kernel : pack_mxfp8_kernel, grid, op);
  }
  context.hold_next_launch();
}

void enqueue(Context& context, const PackCalibrated& op) {
  context.launch(pack_calibrated_kernel, block_for_each_square(op.y), op);
  context.hold_next_launch();
}

void enqueue(Context& context, const ImportCodes& op) {
  context.launch(
      op.y.format == Format::kNvfp4 ? import_kernel<Format::kNvfp4> : import_kernel<Format::kMxfp8>,
      block_for_each_square(op.y), op);
  context.hold_next_launch();
}

void enqueue(Context& context, const ExportCodes& op) {
  context.launch(
      op.x.format == Format::kNvfp4 ? export_kernel<Format::kNvfp4> : export_kernel<Format::kMxfp8>,
      block_for_each_square(op.x), op);
}

void enqueue(Context& context, const Unpack& op) {
  const auto kernel = op.x.format == Format::kNvfp4   ? unpack_kernel<Format::kNvfp4>
                      : op.x.format == Format::kMxfp8 ? unpack_kernel<Format::kMxfp8>
                                                      : unpack_kernel<Format::kBf16>;
  context.launch(kernel, block_for_each_square(op.x), op);
}

void widen_weights(Context& context, const Matrix& from, const Matrix& to) {
  context.launch(from.format == Format::kNvfp4 ? widen_kernel<Format::kNvfp4> : widen_kernel<Format::kMxfp8>,
                 block_for_each_square(from), from, to);
  context.hold_next_launch();
}

}  // namespace halfbyte::cuda
