// Between row-major weights and the tiles of layout.h.

#include "backend/cpu/kernels/pack.h"

#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/quantize.h"
#include "backend/cpu/kernels/tile_values.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kTileValues = kTile * kPanel;
/// Products go down the panels, at most this many at a time, so the same tile that far on is wanted soon.
constexpr Index kPanelsAhead = 4;

/// The rows of a row-major [experts * rows, cols] tensor that make up a panel, counted over all experts.
Tensor panel_rows(const Tensor& tensor, const Matrix& matrix, Index panel) {
  const Index top = lesser(panel % matrix.scale_rows() * kPanel, matrix.rows);
  return tensor.slice(panel / matrix.scale_rows() * matrix.rows + top, lesser(kPanel, matrix.rows - top));
}

Tensor tile_columns(const Tensor& rows, Index tile) {
  return columns(rows, tile * kTile, lesser(kTile, rows.cols - tile * kTile));
}

// Each `encode` takes [kTile inputs, 16 outputs].

void encode(const float* values, Bf16Tile& tile) {
  for (Index pair = 0; pair < kTile / 2; ++pair, values += 2 * kPanel) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      store(&tile.pairs[pair][lane],
            bf16_bits(load(values + lane)) << 16 | bf16_bits(load(values + kPanel + lane)));
    }
  }
}

void encode(const float* values, Mxfp8Tile& tile) {
  for (Index first = 0; first < kTile; first += mxfp8::kBlock) {
    float amax[kPanel] = {};
    std::uint32_t scales[kPanel];
    for (Index i = first; i < first + mxfp8::kBlock; ++i) {
      for_lanes([&](Index lane) { amax[lane] = at_least(magnitude(values[i * kPanel + lane]), amax[lane]); });
    }
    for_lanes([&](Index lane) {
      scales[lane] = mxfp8::scale_byte(amax[lane]);
      tile.scales[first / mxfp8::kBlock][lane] = static_cast<std::uint8_t>(scales[lane]);
    });
    for (Index i = first; i < first + mxfp8::kBlock; ++i) {
      for_lanes([&](Index lane) {
        tile.elements[i][lane] =
            static_cast<std::uint8_t>(mxfp8::encode(values[i * kPanel + lane], scales[lane]));
      });
    }
  }
}

void encode(const float* values, const OuterLanes& outer, const FourOverSix& options, Nvfp4Tile& tile) {
  for (Index block = 0; block < Nvfp4Tile::kBlocks; ++block) {
    encode_nvfp4(values + block * nvfp4::kBlock * kPanel, outer, options, tile.codes[block],
                 tile.scales[block]);
  }
}

void decode(const Fp32Tile& tile, float* to) { __builtin_memcpy(to, &tile, sizeof tile); }

void decode(const Bf16Tile& tile, float* to) {
  for (Index pair = 0; pair < kTile / 2; ++pair, to += 2 * kPanel) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      const auto pairs = load<Words>(&tile.pairs[pair][lane]);
      store(to + lane, as_floats(pairs & 0xFFFF0000U));
      store(to + kPanel + lane, as_floats(pairs << 16));
    }
  }
}

template <typename Values>
HB_INLINE void decode_quantized(const typename Values::Tile& tile, float* to) {
  for (Index first = 0; first < kTile; first += Values::kInputs) {
    for (Index lane = 0; lane < kPanel; lane += kLanes) {
      const Values values(tile, first, lane);
#pragma GCC unroll 8
      for (Index i = 0; i < Values::kInputs; ++i) store(to + (first + i) * kPanel + lane, values(i));
    }
  }
}

void decode(const Mxfp8Tile& tile, float* to) { decode_quantized<Mxfp8Values>(tile, to); }
void decode(const Nvfp4Tile& tile, float* to) { decode_quantized<Nvfp4Values>(tile, to); }

/// Each expert's outer scale. Rounding is monotonic, so the largest rounded weight is the largest, rounded.
const nvfp4::OuterScale* expert_scales(Workers& workers, const Pack& op) {
  const Index panels = op.y.scale_rows();
  Scratch& scratch = workers.fresh_scratch();
  auto* amax = scratch.take<float>(op.y.experts * panels);
  workers.for_ranges(op.y.experts * panels, kPanel * op.y.cols / 2, [&](Index first, Index end, Scratch&) {
    for (Index panel = first; panel < end; ++panel) amax[panel] = amax_of(panel_rows(op.x, op.y, panel));
  });
  auto* scales = scratch.take<nvfp4::OuterScale>(op.y.experts);
  for (Index expert = 0; expert < op.y.experts; ++expert) {
    const float largest = amax_of(dense(amax + expert * panels, DType::kF32, 1, panels));
    scales[expert] = nvfp4::outer_scale(round_to_bf16(largest), op.four_over_six);
  }
  return scales;
}

void pack_panel(const Pack& op, Index panel, const nvfp4::OuterScale* scales) {
  const Matrix& y = op.y;
  OuterLanes outer;
  if (y.format == Format::kNvfp4) {
    for (Index lane = 0; lane < kPanel; ++lane) outer.set(lane, scales[panel / y.scale_rows()]);
    y.outer[panel] = published_scale(outer[0]);
  }
  const Tensor rows = panel_rows(op.x, y, panel);
  for (Index tile = 0; tile < tiles_per_panel(y); ++tile) {
    alignas(64) float by_row[kTileValues];
    alignas(64) float values[kTileValues];
    const Tensor part = tile_columns(rows, tile);
    if (part.size() < kTileValues) clear(by_row, kTileValues);
    for (Index row = 0; row < part.rows; ++row) {
      prefetch(part.slice(row, 1).data, 2 * kTile * size_of(part.dtype), kTile * size_of(part.dtype));
      read_row(part, row, by_row + row * kTile);
    }
    transpose(by_row, kTile, kPanel, kTile, values, kPanel);
    if (is_quantized(y.format)) round_row(DType::kBf16, values, kTileValues);
    switch (y.format) {
      case Format::kFp32:
        __builtin_memcpy(&panel_of<Fp32Tile>(y, 0, panel)[tile], values, sizeof values);
        break;
      case Format::kBf16:
        encode(values, panel_of<Bf16Tile>(y, 0, panel)[tile]);
        break;
      case Format::kMxfp8:
        encode(values, panel_of<Mxfp8Tile>(y, 0, panel)[tile]);
        break;
      case Format::kNvfp4:
        encode(values, outer, op.four_over_six, panel_of<Nvfp4Tile>(y, 0, panel)[tile]);
        break;
    }
  }
}

}  // namespace

void decode_tile(const Matrix& matrix, Index expert, Index panel, Index tile, float* to) {
  const auto decode_as = [&]<typename Tile>(const Tile* tiles) {
    prefetch(tiles + tile, tiles_per_panel(matrix) * kPanelsAhead * Index{sizeof(Tile)}, sizeof(Tile));
    decode(tiles[tile], to);
  };
  switch (matrix.format) {
    case Format::kFp32:
      return decode_as(panel_of<Fp32Tile>(matrix, expert, panel));
    case Format::kBf16:
      return decode_as(panel_of<Bf16Tile>(matrix, expert, panel));
    case Format::kMxfp8:
      return decode_as(panel_of<Mxfp8Tile>(matrix, expert, panel));
    case Format::kNvfp4:
      return decode_as(panel_of<Nvfp4Tile>(matrix, expert, panel));
  }
}

void run(Workers& workers, const Pack& op) {
  const nvfp4::OuterScale* scales = op.y.format == Format::kNvfp4 ? expert_scales(workers, op) : nullptr;
  const Index cost = kPanel * op.y.cols * (is_quantized(op.y.format) ? kQuantizeCost : 1);
  workers.for_ranges(op.y.experts * op.y.scale_rows(), cost, [&](Index first, Index end, Scratch&) {
    for (Index panel = first; panel < end; ++panel) pack_panel(op, panel, scales);
  });
}

void run(Workers& workers, const Unpack& op) {
  workers.for_ranges(op.x.experts * op.x.scale_rows(), kPanel * op.x.cols,
                     [&](Index first, Index end, Scratch&) {
                       alignas(64) float values[kTileValues];
                       alignas(64) float by_row[kTileValues];
                       for (Index panel = first; panel < end; ++panel) {
                         const Tensor rows = panel_rows(op.y, op.x, panel);
                         for (Index tile = 0; tile < tiles_per_panel(op.x); ++tile) {
                           decode_tile(op.x, 0, panel, tile, values);
                           scale_row(values, values, outer_scale_of(op.x, 0, panel), kTileValues);
                           transpose(values, kPanel, kTile, kPanel, by_row, kTile);
                           write_rows(tile_columns(rows, tile), by_row, kTile);
                         }
                       }
                     });
}

}  // namespace halfbyte::cpu::HB_FAMILY
