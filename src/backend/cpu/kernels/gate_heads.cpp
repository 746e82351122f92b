#include "backend/cpu/kernels/ops.h"

namespace halfbyte::cpu::HB_FAMILY {

void run(Workers& workers, const GateHeads& op) {
  const Index dim = op.head_dim;
  workers.for_ranges(op.x.rows, 3 * op.x.cols, [&](Index first, Index end, Scratch& scratch) {
    float* norm = take_row(scratch, dim);
    float* x = take_row(scratch, dim);
    float* gates = take_row(scratch, dim);
    if (op.norm) read_row(op.norm, 0, norm);
    for (Index token = first; token < end; ++token) {
      for (Index head = 0; head < op.x.cols / dim; ++head) {
        read_row(columns(op.x, head * dim, dim), token, x);
        read_row(columns(op.gate, head * op.gate_stride, dim), token, gates);
        if (op.norm) normalize(x, norm, dim, op.epsilon);
        for (Index i = 0; i < dim; i += kLanes) {
          const Floats gate = load(gates + i);
          store(x + i, load(x + i) * (op.norm ? gate * sigmoid(gate) : sigmoid(gate)));
        }
        write_row(columns(op.y, head * dim, dim), token, x);
      }
    }
  });
}

void run(Workers& workers, const GateHeadsBackward& op) {
  const GateHeads& forward = op.forward;
  const Index dim = forward.head_dim;
  const ChunkSums d_norms(workers.fresh_scratch(), op.d_y.rows, dim);
  workers.for_each(d_norms.chunks(), 6 * op.d_y.size(), [&](Index chunk, Scratch& scratch) {
    float* norm = take_row(scratch, dim);
    float* x = take_row(scratch, dim);
    float* normed = take_row(scratch, dim);
    float* gates = take_row(scratch, dim);
    float* d = take_row(scratch, dim);
    float* d_norm = d_norms.start(chunk);
    if (forward.norm) read_row(forward.norm, 0, norm);
    const Index first = chunk * ChunkSums::kRows;
    for (Index token = first; token < lesser(op.d_y.rows, first + ChunkSums::kRows); ++token) {
      for (Index head = 0; head < op.d_y.cols / dim; ++head) {
        read_row(columns(forward.x, head * dim, dim), token, x);
        read_row(columns(forward.gate, head * forward.gate_stride, dim), token, gates);
        read_row(columns(op.d_y, head * dim, dim), token, d);
        scale_row(normed, x, 1.0F, dim);
        if (forward.norm) normalize(normed, norm, dim, forward.epsilon);
        for (Index i = 0; i < dim; i += kLanes) {
          const Floats gate = load(gates + i);
          const Floats open = sigmoid(gate);
          store(gates + i,
                load(d + i) * load(normed + i) * (forward.norm ? silu_slope(gate) : open * (1.0F - open)));
          store(d + i, load(d + i) * (forward.norm ? gate * open : open));
        }
        if (forward.norm) normalize_backward(x, norm, dim, forward.epsilon, d, d_norm);
        write_row(columns(op.d_y, head * dim, dim), token, d);
        write_row(columns(op.d_gate, head * forward.gate_stride, dim), token, gates);
      }
    }
  });
  d_norms.add_to(op.d_norm);
}

}  // namespace halfbyte::cpu::HB_FAMILY
