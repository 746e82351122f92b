#include "backend/cpu/kernels/low_rank.h"

#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/product.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

constexpr Index kShrinkRows = 64;

void shrink(const Shrink& op, const LowRank::Factor& factor, const RowBlock& block, Scratch& scratch) {
  const Index rank = factor.thin.cols;
  const Index width = factor.weight.cols;
  auto* weights = scratch.take<float>(rank * padded(width));
  float* x = take_row(scratch, width);
  float* thin = take_row(scratch, rank);
  clear(thin, padded(rank));
  read_rows(factor.weight.slice(block.expert * rank, rank), weights, padded(width));
  for (Index row = block.first; row < block.first + block.rows; ++row) {
    read_row(columns(op.x, factor.first, width), index_at(op.source, row), x);
    for (Index i = 0; i < rank; ++i) thin[i] = dot(x, weights + i * padded(width), width) * factor.multiplier;
    write_row(factor.thin, row, thin);
  }
}

}  // namespace

Expansion::Expansion(const LowRank& factors, const RowBlock& block, Index most_cols, Scratch& scratch)
    : factors_(factors), expert_(block.expert) {
  if (factors.count == 0) return;
  Index most_rank = 0;
  for (int index = 0; index < factors.count; ++index) {
    const Tensor thin = factors.factors[index].thin.slice(block.first, block.rows);
    thin_[index] = scratch.take<float>(thin.rows * padded(thin.cols));
    read_rows(thin, thin_[index], padded(thin.cols));
    most_rank = greater(most_rank, thin.cols);
  }
  weights_ = scratch.take<float>(most_rank * padded(most_cols));
  row_ = take_row(scratch, most_cols);
}

void Expansion::add_to(float* sums, Index stride, Index top, Index rows, Index first, Index cols) const {
  for (int index = 0; index < factors_.count; ++index) {
    const LowRank::Factor& factor = factors_.factors[index];
    const Index rank = factor.thin.cols;
    const Index start = greater(first, factor.first);
    const Index count = lesser(first + cols, factor.first + factor.weight.cols) - start;
    if (count <= 0) continue;
    clear(weights_, rank * padded(cols));
    for (Index i = 0; i < rank; ++i) {
      read_row(columns(factor.weight, start - factor.first, count), expert_ * rank + i, row_);
      __builtin_memcpy(weights_ + i * padded(cols) + start - first, row_, count * sizeof(float));
    }
    multiply({.rows = rows,
              .cols = padded(cols),
              .depth = rank,
              .a = thin_[index] + top * padded(rank),
              .a_stride = padded(rank),
              .b = weights_,
              .b_stride = padded(cols),
              .c = sums,
              .c_stride = stride,
              .resume = true});
  }
}

void run(Workers& workers, const Shrink& op) {
  const LowRank& factors = op.factors;
  const Index rows = factors.factors[0].thin.rows;
  const RowBlocks blocks(workers.fresh_scratch(), op.offsets, op.offsets ? op.offsets.rows - 1 : 1, rows,
                         kShrinkRows);
  Index cost = 0;
  for (const LowRank::Factor& factor : factors) cost += rows * factor.thin.cols * factor.weight.cols / 4;
  workers.for_each(blocks.size() * factors.count, cost, [&](Index task, Scratch& scratch) {
    shrink(op, factors.factors[task % factors.count], blocks[task / factors.count], scratch);
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
