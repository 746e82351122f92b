// A task is a block of one expert's rows times a range of its outputs, 64 at a time, over all the inputs.

#include "backend/cpu/kernels/low_rank.h"
#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/pack.h"
#include "backend/cpu/kernels/pairs.h"
#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/quantize.h"
#include "backend/cpu/kernels/row_blocks.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kLinearRows = 96;
constexpr Index kGroupPanels = kGroup / kPanel;
constexpr Index kProductsPerCycle = (kHasPairDot ? 4 : 2) * kLanes;
constexpr Index kBytesPerCycle = 8;

class LinearTask {
 public:
  LinearTask(const Linear& op, const RowBlock& block, Scratch& scratch)
      : op_(op),
        weight_(op.weight),
        block_(block),
        expansion_(op.expand, block, kGroup, scratch),
        sums_(scratch.take<float>(block.rows * kGroup)) {
    if (op.quantized && weight_.format == Format::kNvfp4) {
      gather_codes(scratch);
    } else {
      gather_floats(scratch);
    }
  }

  void run(Index group, bool has_next) const {
    const Index panel = group * kGroupPanels;
    if (codes_ != nullptr) {
      multiply_nvfp4(codes_, block_.rows, tiles_per_panel(weight_),
                     panel_of<Nvfp4Tile>(weight_, block_.expert, panel), sums_, has_next);
    } else {
      multiply_floats(panel, has_next);
    }
    write_outputs(panel);
  }

 private:
  Index source(Index row) const { return index_at(op_.source, block_.first + row); }

  bool decodes_in_registers() const {
    return is_quantized(weight_.format) && block_.rows <= kMostDecodingRows;
  }

  void gather_codes(Scratch& scratch) {
    const Index blocks = weight_.cols / nvfp4::kBlock;
    const Index all_blocks = tiles_per_panel(weight_) * Nvfp4Tile::kBlocks;
    codes_ = scratch.take<ActivationBlock>(all_blocks * block_.rows);
    for (Index i = blocks * block_.rows; i < all_blocks * block_.rows; ++i) codes_[i] = {};
    const Index rows = block_.rows;
    for (Index row = 0; row < rows; ++row) {
      const ActivationBlock* from = blocks_of(op_.quantized, source(row));
      ActivationBlock* to = codes_ + row;
      for (Index block = 0; block < blocks; ++block, to += rows) *to = from[block];
    }
  }

  void gather_floats(Scratch& scratch) {
    const bool in_pairs = kHasPairDot && weight_.format != Format::kFp32 && !decodes_in_registers();
    const Tensor x = op_.quantized ? decoded_mxfp8(op_.quantized) : op_.x;
    stride_ = odd_stride(in_pairs ? ceil_div(weight_.cols, 2) : weight_.cols);
    floats_ = scratch.take<float>(block_.rows * stride_);
    for (Index row = 0; row < block_.rows; ++row) {
      if (in_pairs) {
        pair_neighbours(x.row<std::uint16_t>(source(row)), x.cols, floats_ + row * stride_);
      } else {
        read_row(x, source(row), floats_ + row * stride_);
      }
    }
    if (is_quantized(weight_.format)) decoded_ = scratch.take<float>(kGroup * kTile);
  }

  void multiply_floats(Index panel, bool has_next) const {
    Product product{.rows = block_.rows,
                    .cols = padded(lesser(kGroup, weight_.rows - panel * kPanel)),
                    .depth = weight_.cols,
                    .a = floats_,
                    .a_stride = stride_,
                    .b_panel_stride = tiles_per_panel(weight_) * kTile * kPanel,
                    .c = sums_,
                    .c_stride = kGroup};
    if (weight_.format == Format::kFp32) {
      product.b = panel_of<Fp32Tile>(weight_, block_.expert, panel);
      return multiply(product);
    }
    const FlushedSubnormals flushed;
    if (weight_.format == Format::kBf16) {
      product.b = panel_of<Bf16Tile>(weight_, block_.expert, panel);
      if (has_next) {
        product.next = {panel_of<Bf16Tile>(weight_, block_.expert, panel + kGroupPanels),
                        kGroupPanels * tiles_per_panel(weight_) * Index{sizeof(Bf16Tile)}};
      }
      product.b_panel_stride /= 2;
      product.depth = round_up(weight_.cols, 2);
      return multiply_pairs(product);
    }
    if (decodes_in_registers())
      return multiply_decoding(
          {block_.rows, floats_, stride_, &weight_, block_.expert, panel, sums_, has_next});
    product.b = decoded_;
    product.b_panel_stride = kTile * kPanel;
    for (Index tile = 0; tile < tiles_per_panel(weight_); ++tile, product.resume = true) {
      for (Index i = 0; i < product.cols / kPanel; ++i) {
        float* values = decoded_ + i * kTile * kPanel;
        decode_tile(weight_, block_.expert, panel + i, tile, values);
        if (kHasPairDot) pair_rows(values, kTile, values);
      }
      product.depth = lesser(kTile, weight_.cols - tile * kTile);
      kHasPairDot ? multiply_pairs(product) : multiply(product);
      product.a += kHasPairDot ? kTile / 2 : kTile;
    }
  }

  void write_outputs(Index panel) const {
    const Index first = panel * kPanel;
    const Index count = lesser(kGroup, weight_.rows - first);
    if (weight_.format == Format::kNvfp4) apply_outer_scales(panel);
    expansion_.add_to(sums_, kGroup, 0, block_.rows, first, count);
    if (op_.bias) {
      alignas(64) float bias[kGroup];
      read_row(columns(op_.bias, first, count), 0, bias);
      for (Index row = 0; row < block_.rows; ++row) add_scaled(sums_ + row * kGroup, bias, 1.0F, count);
    }
    write_rows(columns(op_.y, first, count).slice(block_.first, block_.rows), sums_, kGroup);
  }

  void apply_outer_scales(Index panel) const {
    Floats panel_scales[kGroupPanels];
    for (Index i = 0; i < kGroupPanels; ++i)
      panel_scales[i] = splat(outer_scale_of(weight_, block_.expert, panel + i));
    float* sums = sums_;
    for (Index row = 0; row < block_.rows; ++row, sums += kGroup) {
      const float row_scale = op_.quantized ? *op_.quantized.outer.row<float>(source(row)) : 1.0F;
#pragma GCC unroll 16
      for (Index i = 0; i < kGroup; i += kLanes)
        store(sums + i, load(sums + i) * (panel_scales[i / kPanel] * row_scale));
    }
  }

  const Linear& op_;
  const Matrix& weight_;
  RowBlock block_;
  Expansion expansion_;
  float* sums_;                       ///< [rows, kGroup].
  ActivationBlock* codes_ = nullptr;  ///< [blocks, rows], for W4A4.
  float* floats_ = nullptr;  ///< [rows, inputs], otherwise: in pairs where `multiply_pairs` wants them.
  Index stride_ = 0;
  float* decoded_ = nullptr;  ///< One tile of each panel in the group.
};

}  // namespace

void run(Workers& workers, const Linear& op) {
  const RowBlocks blocks(workers.fresh_scratch(), op.offsets, op.weight.experts, op.y.rows, kLinearRows);
  if (blocks.size() == 0) return;
  const Index groups = ceil_div(op.weight.rows, kGroup);
  const Index cost = op.y.rows * op.weight.rows * op.weight.cols / kProductsPerCycle +
                     blocks.size() * op.weight.expert_bytes() / kBytesPerCycle;
  const Index ranges = lesser(groups, ceil_div(workers.tasks_for(cost), blocks.size()));
  workers.for_each(blocks.size() * ranges, cost, [&](Index index, Scratch& scratch) {
    const LinearTask task(op, blocks[index / ranges], scratch);
    const Index range = index % ranges;
    const Index end = groups * (range + 1) / ranges;
    for (Index group = groups * range / ranges; group < end; ++group) task.run(group, group + 1 < end);
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
