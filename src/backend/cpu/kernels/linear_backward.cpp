// A task is a block of d_x or of d_weight. It prepares its operands a slab of the depth at a time, so that
// the right-hand one stays in the second-level cache. Sums run over the whole depth in order, whatever the
// blocks.

#include "backend/cpu/kernels/backward_operands.h"
#include "backend/cpu/kernels/low_rank.h"
#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/row_blocks.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kMostBlockRows = 768;
constexpr Index kMostBlockTiles = kHasPairDot ? 9 : 4;  ///< CPUs that have it have a 1 MB cache or more.

/// Part `index` of `parts` near-equal ranges of [0, size), which start at multiples of `unit`.
struct Range {
  Range(Index size, Index unit, Index parts, Index index)
      : first(ceil_div(size, unit) * index / parts * unit),
        count(lesser(size, ceil_div(size, unit) * (index + 1) / parts * unit) - first) {}

  Index first;
  Index count;
};

void input_gradient(const LinearBackward& op, const RowBlock& block, const Range& inputs,
                    TileProduct* on_tiles, Scratch& scratch) {
  const Index width = padded(inputs.count);
  const Tensor d_x = columns(op.d_x, inputs.first, inputs.count).slice(block.first, block.rows);
  BackwardOperands operands(op, inputs.first, inputs.count, on_tiles, scratch);
  const Expansion expansion(op.expand, block, inputs.count, scratch);
  auto* sums = scratch.take<float>(block.rows * width);
  for (Index first = 0; first < op.weight.rows; first += operands.slab()) {
    const Index depth = lesser(operands.slab(), op.weight.rows - first);
    const Tensor d_y = columns(op.d_y, first, depth).slice(block.first, block.rows);
    operands.take_weights(block.expert, first, depth);
    for (Index top = 0; top < block.rows; top += kStripRows) {
      const Index rows = lesser(kStripRows, block.rows - top);
      const bool is_alone = depth == op.weight.rows;  // Then every strip's sums can use the same memory.
      float* own = sums + (is_alone ? 0 : top * width);
      if (first == 0 && op.add_to_x) read_rows(d_x.slice(top, rows), own, width);
      operands.multiply(d_y.slice(top, rows), own, width, first > 0 || op.add_to_x);
      if (first + depth < op.weight.rows) continue;
      expansion.add_to(own, width, top, rows, inputs.first, inputs.count);
      write_rows(d_x.slice(top, rows), own, width);
    }
  }
}

void weight_gradient(const LinearBackward& op, const RowBlock& all, const Range& outputs, const Range& inputs,
                     TileProduct* on_tiles, Scratch& scratch) {
  const Index width = padded(inputs.count);
  const Tensor d_weight = columns(op.d_weight, inputs.first, inputs.count)
                              .slice(all.expert * op.weight.rows + outputs.first, outputs.count);
  BackwardOperands operands(op, inputs.first, inputs.count, on_tiles, scratch);
  // A product writes whole panels, so a ragged block goes through a copy.
  const bool is_ragged = width != inputs.count;
  const Tensor sums =
      is_ragged ? dense(scratch.take<float>(outputs.count * width), DType::kF32, outputs.count, width)
                : d_weight;
  if (is_ragged) read_rows(d_weight, sums.row<float>(), width);

  for (Index first = all.first; first < all.first + all.rows; first += operands.slab()) {
    const Index depth = lesser(operands.slab(), all.first + all.rows - first);
    operands.take_inputs(first, depth);
    for (Index top = 0; top < outputs.count; top += kStripRows) {
      const Tensor d_y = columns(op.d_y, outputs.first + top, lesser(kStripRows, outputs.count - top));
      operands.add_transposed(d_y.slice(first, depth), sums.row<float>(top), sums.stride);
    }
  }
  if (is_ragged) write_rows(d_weight, sums.row<float>(), width);
}

void bias_gradient(Workers& workers, const LinearBackward& op) {
  const ChunkSums sums(workers.fresh_scratch(), op.d_y.rows, op.d_y.cols);
  workers.for_each(sums.chunks(), op.d_y.size() / 2, [&](Index chunk, Scratch& scratch) {
    const Tensor d_y = ChunkSums::rows_of(op.d_y, chunk);
    float* values = take_row(scratch, d_y.cols);
    float* total = sums.start(chunk);
    for (Index row = 0; row < d_y.rows; ++row) {
      read_row(d_y, row, values);
      add_scaled(total, values, 1.0F, d_y.cols);
    }
  });
  sums.add_to(op.d_bias);
}

void wide_backward(Workers& workers, const LinearBackward& op, TileProduct* on_tiles) {
  const Matrix& weight = op.weight;
  const Index rows = op.d_y.rows;
  if (rows == 0) return;
  if (op.d_bias) bias_gradient(workers, op);

  // Large blocks prepare each operand fewer times; they are cut further only to give every thread work.
  Scratch& shared = workers.fresh_scratch();
  const Index cost = rows * weight.rows * weight.cols / 8;
  const Index tiles = tiles_per_panel(weight);
  const Index input_ranges =
      greater(ceil_div(tiles, kMostBlockTiles), lesser(tiles / 3, workers.threads() / 4));
  // The tasks of d_weight come last, so only they need to be small enough to even out the threads.
  const Index tasks = lesser(workers.tasks_for(cost), 2 * workers.threads());
  const Index wanted = ceil_div(tasks, input_ranges);
  const Index block_rows = lesser(kMostBlockRows, greater(kStripRows, ceil_div(rows, ceil_div(wanted, 2))));
  const RowBlocks blocks(shared, op.offsets, weight.experts, rows, block_rows);
  const RowBlocks experts(shared, op.offsets, weight.experts, rows, rows);
  if (experts.size() == 0) return;
  const Index output_ranges =
      greater(ceil_div(weight.rows, kMostBlockRows),
              lesser(ceil_div(wanted, experts.size()), ceil_div(weight.rows, kStripRows)));

  const Index input_tasks = op.d_x ? blocks.size() * input_ranges : 0;
  const Index weight_tasks = op.d_weight ? experts.size() * output_ranges * input_ranges : 0;
  workers.for_each(input_tasks + weight_tasks, cost, [&](Index task, Scratch& scratch) {
    const Range inputs(weight.cols, kTile, input_ranges, task % input_ranges);
    if (task < input_tasks) return input_gradient(op, blocks[task / input_ranges], inputs, on_tiles, scratch);
    const Index index = (task - input_tasks) / input_ranges;
    const Range outputs(weight.rows, kStripRows / 2, output_ranges, index % output_ranges);
    weight_gradient(op, experts[index / output_ranges], outputs, inputs, on_tiles, scratch);
  });
}

template <TileProduct* kOnTiles>
void any_backward(Workers& workers, const LinearBackward& op) {
  if (op.d_weight.dtype != DType::kF32) return narrow_linear_backward(workers, any_backward<kOnTiles>, op);
  wide_backward(workers, op, kOnTiles);
}

}  // namespace

void run(Workers& workers, const LinearBackward& op) { any_backward<nullptr>(workers, op); }

#ifdef HB_HAS_PAIR_DOT
void run_on_tiles(Workers& workers, const LinearBackward& op) {
  any_backward<multiply_on_tiles>(workers, op);
}
#endif

void run_on_emulated_tiles(Workers& workers, const LinearBackward& op) {
  any_backward<multiply_on_emulated_tiles>(workers, op);
}

}  // namespace halfbyte::cpu::HB_FAMILY
