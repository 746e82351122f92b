#include "backend/cpu/kernels/backward_operands.h"

#include "backend/cpu/kernels/pack.h"
#include "backend/cpu/kernels/pairs.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/quantize.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kSlabWords = kHasPairDot ? 256 : 192;
constexpr Index kSlabPanelStride = (kSlabWords + 1) * kPanel;  ///< An odd number of cache lines.
constexpr Index kLeftStride = odd_stride(kSlabWords);
constexpr Index kLaterRow = 8;  ///< The hardware does not follow short rows that lie far apart.
constexpr Index kBlockScales = 128;

HB_INLINE void prefetch_row(const Tensor& halves, Index row) {
  prefetch(halves.data, row * halves.stride * 2, halves.cols * 2);
}

/// Sums come from memory, and a strip of a product cannot start without its own. This is a strip or two on.
Upcoming later_sums(const float* sums, Index rows, Index cols, Index stride) {
  constexpr Index kSize = sizeof *sums;
  return {sums + lesser(rows, 2 * kLaterRow) * stride, cols * kSize, rows, stride * kSize};
}

/// Pairs rows 2k and 2k + 1 of a BF16 tensor, as rows of kStripRows words.
void interleave_rows(Tensor from, float* to) {
  const Index whole = from.cols & -kLanes;
  for (Index row = 0; row < from.rows; row += 2, to += kStripRows) {
    prefetch_row(from, row + kLaterRow);
    prefetch_row(from, row + kLaterRow + 1);
    const std::uint16_t* first = from.row<std::uint16_t>(row);
    const bool is_alone = row + 1 == from.rows;
    const std::uint16_t* second = is_alone ? first : first + from.stride;
    const std::uint32_t mask = is_alone ? 0 : 0xFFFF;
    for (Index i = 0; i < whole; i += kLanes)
      store(to + i, as_floats(load_halves(first + i) << 16 | (load_halves(second + i) & mask)));
#pragma GCC unroll 1
    for (Index i = whole; i < from.cols; ++i) {
      const std::uint32_t pair = std::uint32_t{first[i]} << 16 | (second[i] & mask);
      __builtin_memcpy(to + i, &pair, sizeof pair);
    }
  }
}

/// Makes each column of a BF16 tensor a row of pairs, padded with zeros to `kTileDepth` values.
void transpose_in_pairs(const Tensor& from, float* to) {
  alignas(64) float pairs[kTileDepth / 2 * kStripRows];
  for (Index first = 0; first < from.rows; first += kTileDepth) {
    const Index rows = lesser(kTileDepth, from.rows - first);
    if (rows < kTileDepth || from.cols % kPanel != 0) clear(pairs, kTileDepth / 2 * kStripRows);
    interleave_rows(from.slice(first, rows), pairs);
    transpose(pairs, kStripRows, kTileDepth / 2, padded(from.cols), to + first / 2, kLeftStride);
  }
}

}  // namespace

BackwardOperands::BackwardOperands(const LinearBackward& op, Index first_input, Index inputs,
                                   TileProduct* on_tiles, Scratch& scratch)
    : op_(op),
      first_input_(first_input),
      inputs_(inputs),
      in_pairs_((kHasPairDot || on_tiles != nullptr) && op.d_y.dtype == DType::kBf16),
      on_tiles_(in_pairs_ ? on_tiles : nullptr),
      left_(scratch.take<float>(kStripRows * kLeftStride)),
      right_(scratch.take<float>(round_up(inputs, kTile) / kPanel * kSlabPanelStride)),
      rows_(scratch.take<float>(2 * padded(inputs))),
      table_(scratch.take<float>(kBlockScales * 16)) {}

Index BackwardOperands::slab() const { return in_pairs_ ? 2 * kSlabWords : kSlabWords; }

void BackwardOperands::take_tile(Index expert, Index panel, Index tile, float* to) const {
  alignas(64) float values[kTile * kPanel];
  decode_tile(op_.weight, expert, panel, tile, values);
  if (is_quantized(op_.weight.format)) {
    const float outer = outer_scale_of(op_.weight, expert, panel);
    for (Index i = 0; i < kTile * kPanel; i += kLanes)
      store(values + i, bf16_rounded(load(values + i) * outer));
  }
  for (Index input = 0; input < kTile; input += kPanel, to += kSlabPanelStride) {
    alignas(64) float square[kPanel * kPanel];
    transpose(values + input * kPanel, kPanel, kPanel, kPanel, in_pairs_ ? square : to, kPanel);
    if (in_pairs_) pair_rows(square, kPanel, to);
  }
}

#ifdef HB_HAS_PAIR_DOT
/// From pairs of inputs to pairs of outputs. Each 64 bits hold a 2 x 2 square, so those are transposed within
/// themselves and then among each other.
void BackwardOperands::transpose_tile(Index expert, Index panel, Index tile, float* to) const {
  using Squares = std::uint64_t __attribute__((vector_size(64)));
  const Bf16Tile& own = panel_of<Bf16Tile>(op_.weight, expert, panel)[tile];
  prefetch(&own, tiles_per_panel(op_.weight) * Index{sizeof own}, sizeof own);
  for (Index first = 0; first < kTile / 2; first += 8, to += kSlabPanelStride) {
    Squares rows[8];
#pragma GCC unroll 8
    for (Index i = 0; i < 8; ++i) {
      const auto squares = load<Squares>(own.pairs[first + i]);
      rows[i] = (squares & 0xFFFF0000U) | squares >> 48 | squares << 48 | (squares & 0xFFFF00000000U);
    }
#pragma GCC unroll 3
    for (int round = 0; round < 3; ++round) {
      Squares mixed[8];
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) {
        mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
        mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
      }
#pragma GCC unroll 8
      for (Index i = 0; i < 8; ++i) rows[i] = mixed[i];
    }
#pragma GCC unroll 8
    for (Index i = 0; i < 8; ++i) store(to + i * kPanel, __builtin_bit_cast(Floats, rows[i]));
  }
}

/// An expert may have few rows to repay decoding its weights. One output's block becomes a vector by a single
/// look-up, already scaled and rounded, and with no transposition.
void BackwardOperands::look_up_tile(Index expert, Index panel, Index tile, float* to) {
  if (const float outer = outer_scale_of(op_.weight, expert, panel); outer != table_scale_) {
    table_scale_ = outer;
    Floats codes{};
    for (std::uint32_t code = 0; code < 16; ++code) codes[code] = decode_e2m1(code);
    for (std::uint32_t scale = 0; scale < kBlockScales; ++scale)
      store(table_ + scale * 16, bf16_rounded(codes * decode_e4m3(scale) * outer));
  }
  Words shifts{};
  for (int i = 0; i < kLanes; ++i) shifts[i] = Nvfp4Tile::shift(i);
  const Nvfp4Tile& own = panel_of<Nvfp4Tile>(op_.weight, expert, panel)[tile];
  prefetch(&own, 4 * tiles_per_panel(op_.weight) * Index{sizeof own}, sizeof own);
  const float* table = table_;
  for (Index block = 0; block < Nvfp4Tile::kBlocks; ++block, to += kSlabPanelStride) {
    const auto decode = [&](Index output) {
      const Words codes =
          lanes_before(8, 0) ? splat(own.codes[block][0][output]) : splat(own.codes[block][1][output]);
      const auto values = load<Words>(table + own.scales[block][output] % kBlockScales * 16);
      return as_floats(select_words(values, codes >> shifts));
    };
#pragma GCC unroll 8
    for (Index output = 0; output < kPanel; output += 2)
      store(to + output / 2 * kPanel, as_floats(pair_of(decode(output), decode(output + 1))));
  }
}
#endif

void BackwardOperands::take_weights(Index expert, Index first, Index depth) {
  if (on_tiles_) depth = round_up(depth, kTileDepth);  // A matrix's own padding is zeros.
  for (Index output = 0; output < depth; output += kPanel) {
    for (Index input = 0; input < inputs_; input += kTile) {
      float* to = right_ + input / kPanel * kSlabPanelStride + (in_pairs_ ? output / 2 : output) * kPanel;
      const Index panel = (first + output) / kPanel;
      const Index tile = (first_input_ + input) / kTile;
      if constexpr (kHasPairDot) {
        if (op_.weight.format == Format::kBf16) {
          transpose_tile(expert, panel, tile, to);
          continue;
        }
        if (op_.weight.format == Format::kNvfp4) {
          look_up_tile(expert, panel, tile, to);
          continue;
        }
      }
      take_tile(expert, panel, tile, to);
    }
  }
}

void BackwardOperands::read_input(Index row, float* to, Index panel_stride) const {
  const Index source = index_at(op_.source, row);
  if (op_.quantized)
    return read_quantized_row(op_.quantized, source, first_input_, inputs_, to, panel_stride);
  read_row(columns(op_.x, first_input_, inputs_), source, to, panel_stride);
}

void BackwardOperands::take_inputs(Index first, Index depth) {
  const Index width = padded(inputs_);
  const Tensor x = columns(op_.quantized ? op_.quantized.values : op_.x, first_input_, inputs_);
  for (Index k = 0; k < depth; ++k) {
    if (k + kLaterRow < depth && x.dtype != DType::kF32)
      prefetch_row(x, index_at(op_.source, first + k + kLaterRow));
    if (!in_pairs_) {
      read_input(first + k, right_ + k * kPanel, kSlabPanelStride);
      continue;
    }
    read_input(first + k, rows_ + k % 2 * width, kPanel);
    if (k % 2 == 0 && k + 1 < depth) continue;
    if (k % 2 == 0) clear(rows_ + width, width);
    float* to = right_ + k / 2 * kPanel;
    for (Index i = 0; i < width; i += kPanel, to += kSlabPanelStride) {
      for (Index lane = 0; lane < kPanel; lane += kLanes)
        store(to + lane, as_floats(pair_of(load(rows_ + i + lane), load(rows_ + width + i + lane))));
    }
  }
  if (!on_tiles_) return;
  const Index pairs = ceil_div(depth, 2);
  for (Index panel = 0; panel < width / kPanel; ++panel)
    clear(right_ + panel * kSlabPanelStride + pairs * kPanel, (padded(pairs) - pairs) * kPanel);
}

void BackwardOperands::multiply(const Tensor& d_y, float* sums, Index stride, bool resume) {
  const Product product{.rows = d_y.rows,
                        .cols = padded(inputs_),
                        .depth = in_pairs_ ? round_up(d_y.cols, 2) : d_y.cols,
                        .a = left_,
                        .a_stride = kLeftStride,
                        .b = right_,
                        .b_panel_stride = kSlabPanelStride,
                        .c = sums,
                        .c_stride = stride,
                        .resume = resume,
                        .next = resume ? later_sums(sums, d_y.rows, padded(inputs_), stride) : Upcoming{}};
  if (!in_pairs_) {
    read_rows(d_y, left_, kLeftStride);
    return HB_FAMILY::multiply(product);
  }
  for (Index row = 0; row < d_y.rows; ++row) {
    prefetch_row(d_y, row + kLaterRow);
    if (on_tiles_) clear(left_ + row * kLeftStride + padded(ceil_div(d_y.cols, 2)) - kPanel, kPanel);
    pair_neighbours(d_y.row<std::uint16_t>(row), d_y.cols, left_ + row * kLeftStride);
  }
  on_tiles_ ? on_tiles_(product) : multiply_pairs(product);
}

void BackwardOperands::add_transposed(const Tensor& d_y, float* sums, Index stride) {
  Product product{.rows = d_y.cols,
                  .cols = padded(inputs_),
                  .depth = in_pairs_ ? round_up(d_y.rows, 2) : d_y.rows,
                  .a = left_,
                  .a_stride = 1,
                  .a_step = kStripRows,
                  .b = right_,
                  .b_panel_stride = kSlabPanelStride,
                  .c = sums,
                  .c_stride = stride,
                  .resume = true,
                  .next = later_sums(sums, d_y.cols, padded(inputs_), stride)};
  if (on_tiles_) {
    transpose_in_pairs(d_y, left_);
    product.a_stride = kLeftStride;
    product.a_step = 1;
    return on_tiles_(product);
  }
  in_pairs_ ? interleave_rows(d_y, left_) : read_rows(d_y, left_, kStripRows);
  in_pairs_ ? multiply_pairs(product) : HB_FAMILY::multiply(product);
}

}  // namespace halfbyte::cpu::HB_FAMILY
