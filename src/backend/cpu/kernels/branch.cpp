// The residual stream: adding a branch to it, its norm, and their gradients.

#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/quantize.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

float weight_at(const Tensor& weights, Index token, Index slot) {
  return weights ? weights.row<float>(token)[slot] : 1.0F;
}

Index terms_of(const Branch& branch) {
  return (branch.routed ? branch.positions.cols : 0) + (branch.direct ? 1 : 0);
}

/// Forms a token's sum in `sum`, with `term` as a buffer.
void form(const Branch& branch, Index token, Index width, float* sum, float* term) {
  clear(sum, padded(width));
  for (Index slot = 0; branch.routed && slot < branch.positions.cols; ++slot) {
    read_row(branch.routed, branch.positions.row<std::int32_t>(token)[slot], term);
    add_scaled(sum, term, weight_at(branch.weights, token, slot), width);
  }
  if (branch.direct) {
    read_row(branch.direct, token, term);
    add_scaled(sum, term, weight_at(branch.direct_weight, token, 0), width);
  }
  if (branch.multiplier != 1) scale_row(sum, sum, branch.multiplier, width);
}

}  // namespace

void run(Workers& workers, const AddNorm& op) {
  const Index width = op.residual.cols;
  const Index cost = width * (2 + terms_of(op.branch)) / 2 + (op.quantized ? kQuantizeCost * width : 0);
  workers.for_ranges(op.residual.rows, cost, [&](Index first, Index end, Scratch& scratch) {
    float* weight = take_row(scratch, width);
    float* x = take_row(scratch, width);
    float* branch = take_row(scratch, width);
    float* term = take_row(scratch, width);
    RowQuantizer quantizer(op.quantized);
    read_norm(op.weight, op.weight_offset, weight);
    scale_row(weight, weight, op.gain, width);
    for (Index token = first; token < end; ++token) {
      read_row(op.residual, token, x);
      if (op.branch) {
        form(op.branch, token, width, branch, term);
        add_scaled(x, branch, 1.0F, width);
        write_row(op.sum, token, x);
        read_row(op.sum, token, x);
      }
      normalize(x, weight, width, op.epsilon);
      write_row(op.y, token, x);
      if (!op.quantized) continue;
      read_row(op.y, token, x);
      quantizer.add(token, x);
    }
    quantizer.finish();
  });
}

void run(Workers& workers, const NormBackward& op) {
  const Index width = op.sum.cols;
  const ChunkSums d_weights(workers.fresh_scratch(), op.sum.rows, width);
  workers.for_each(d_weights.chunks(), op.sum.size() * 2, [&](Index chunk, Scratch& scratch) {
    float* weight = take_row(scratch, width);
    float* x = take_row(scratch, width);
    float* d = take_row(scratch, width);
    float* d_weight = d_weights.start(chunk);
    read_norm(op.weight, op.weight_offset, weight);
    const Index first = chunk * ChunkSums::kRows;
    for (Index token = first; token < lesser(op.sum.rows, first + ChunkSums::kRows); ++token) {
      form(op.d_y, token, width, d, x);
      read_row(op.sum, token, x);
      normalize_backward(x, weight, width, op.epsilon, d, d_weight);
      read_row(op.d_sum, token, x);
      add_scaled(x, d, 1.0F, width);
      write_row(op.d_sum, token, x);
    }
  });
  d_weights.add_to(op.d_weight);
}

void run(Workers& workers, const BranchBackward& op) {
  const Branch& branch = op.branch;
  const Branch& d = op.d_branch;
  const Index width = op.d_sum.cols;
  workers.for_ranges(op.d_sum.rows, width * terms_of(branch), [&](Index first, Index end, Scratch& scratch) {
    float* d_sum = take_row(scratch, width);
    float* term = take_row(scratch, width);
    // Writes the gradient of one term's row, and returns that of its weight.
    const auto differentiate = [&](const Tensor& rows, const Tensor& d_rows, Index row, float weight) {
      read_row(rows, row, term);
      const float d_weight = dot(d_sum, term, width);
      scale_row(term, d_sum, weight, width);
      write_row(d_rows, row, term);
      return d_weight;
    };
    for (Index token = first; token < end; ++token) {
      read_row(op.d_sum, token, d_sum);
      scale_row(d_sum, d_sum, branch.multiplier, width);
      for (Index slot = 0; slot < branch.positions.cols; ++slot) {
        const Index row = branch.positions.row<std::int32_t>(token)[slot];
        d.weights.row<float>(token)[slot] =
            differentiate(branch.routed, d.routed, row, weight_at(branch.weights, token, slot));
      }
      if (!branch.direct) continue;
      const float d_weight =
          differentiate(branch.direct, d.direct, token, weight_at(branch.direct_weight, token, 0));
      if (branch.direct_weight) *d.direct_weight.row<float>(token) = d_weight;
    }
  });
}

void run(Workers& workers, const ScatterAdd& op) {
  const Index rows = op.targets.rows;
  const Index width = op.x.cols;
  workers.for_ranges(rows, width / 2, [&](Index first, Index end, Scratch& scratch) {
    float* sum = take_row(scratch, width);
    float* term = take_row(scratch, width);
    for (Index start = first; start < end; ++start) {
      const Index target = index_at(op.targets, start);
      if (start > 0 && index_at(op.targets, start - 1) == target)
        continue;  // A run belongs to its first row.
      read_row(op.y, target, sum);
      for (Index i = start; i < rows && index_at(op.targets, i) == target; ++i) {
        read_row(op.x, index_at(op.order, i), term);
        add_scaled(sum, term, op.multiplier, width);
      }
      write_row(op.y, target, sum);
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
