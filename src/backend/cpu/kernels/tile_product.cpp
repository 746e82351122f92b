// A product of BF16 pairs on AMX. Tiles 0 to 3 hold a 32 x 32 block of sums, 4 and 5 the left operand, and 6
// and 7 the right one. A strip of the left stays in the first-level cache while the right streams by.

#include "backend/cpu/kernels/product.h"
#include "backend/cpu/simd/amx.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kBlockSide = 2 * kTileSide;

/// Calls `f.operator()<tile>(offset in c)` for each tile of sums.
template <bool kIsWide>
HB_INLINE void for_each_sum_tile(Index stride, const auto& f) {
  f.template operator()<0>(0);
  f.template operator()<2>(kTileSide * stride);
  if constexpr (kIsWide) {
    f.template operator()<1>(kTileSide);
    f.template operator()<3>(kTileSide * stride + kTileSide);
  }
}

/// The 32 rows from `row` on, and the 32 or 16 columns from `col` on, whose sums lie at `c`.
template <bool kIsWide, typename Tiles>
HB_INLINE void multiply_block(Tiles& tiles, const Product& p, Index row, Index col, float* c,
                              Index c_stride) {
  for_each_sum_tile<kIsWide>(c_stride, [&]<int kTile>(Index offset) {
    p.resume ? tiles.template load<kTile>(c + offset, c_stride) : tiles.template zero<kTile>();
  });
  const float* a = p.a + row * p.a_stride;
  const auto* b = static_cast<const std::uint32_t*>(p.b) + col / kPanel * p.b_panel_stride;
  // The next block's sums may be as far away as main memory, so each step asks for a few of their rows.
  const bool ends_strip = col + kBlockSide >= p.cols;
  Index next = ends_strip ? (row + kBlockSide) * p.c_stride : row * p.c_stride + col + kBlockSide;
  const Index steps = ceil_div(p.depth, 2 * kTileSide);
  const Index rows_each = ceil_div(kBlockSide, steps);
  for (Index step = 0; step < steps; ++step, a += kTileSide, b += kTileSide * p.b_stride) {
    tiles.template stream<6>(b, p.b_stride);
    tiles.template load<4>(a, p.a_stride);
    tiles.template add_product<0, 4, 6>();
    tiles.template load<5>(a + kTileSide * p.a_stride, p.a_stride);
    tiles.template add_product<2, 5, 6>();
    if constexpr (kIsWide) {
      tiles.template stream<7>(b + p.b_panel_stride, p.b_stride);
      tiles.template add_product<1, 4, 7>();
      tiles.template add_product<3, 5, 7>();
    }
    for (Index i = 0; i < rows_each; ++i, next += p.c_stride) prefetch(p.c, 4 * next, 4 * kBlockSide);
  }
  for_each_sum_tile<kIsWide>(
      c_stride, [&]<int kTile>(Index offset) { tiles.template store<kTile>(c + offset, c_stride); });
}

void copy_sums(const float* from, Index from_stride, Index rows, Index cols, float* to, Index to_stride) {
  for (Index row = 0; row < rows; ++row) {
    for (Index col = 0; col < cols; col += kLanes)
      store(to + row * to_stride + col, load(from + row * from_stride + col));
  }
}

/// A tile is always whole, so the sums of a last, short strip go through a copy.
template <typename Tiles>
void multiply_blocks(const Product& p) {
  Tiles tiles;
  alignas(64) float spare[kBlockSide * kBlockSide];
  for (Index row = 0; row < p.rows; row += kBlockSide) {
    const Index rows = lesser(kBlockSide, p.rows - row);
    const bool is_short = rows < kBlockSide;
    if (is_short) __builtin_memset(spare, 0, sizeof spare);
    for (Index col = 0; col < p.cols; col += kBlockSide) {
      const Index cols = lesser(kBlockSide, p.cols - col);
      float* own = p.c + row * p.c_stride + col;
      float* c = is_short ? spare : own;
      const Index stride = is_short ? kBlockSide : p.c_stride;
      if (is_short && p.resume) copy_sums(own, p.c_stride, rows, cols, c, stride);
      cols == kBlockSide ? multiply_block<true>(tiles, p, row, col, c, stride)
                         : multiply_block<false>(tiles, p, row, col, c, stride);
      if (is_short) copy_sums(c, stride, rows, cols, own, p.c_stride);
    }
  }
}

}  // namespace

#ifdef HB_HAS_PAIR_DOT
void multiply_on_tiles(const Product& product) { multiply_blocks<AmxTiles>(product); }
#endif

void multiply_on_emulated_tiles(const Product& product) { multiply_blocks<EmulatedTiles>(product); }

}  // namespace halfbyte::cpu::HB_FAMILY
