#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/quantize.h"

namespace halfbyte::cpu::HB_FAMILY {

void run(Workers& workers, const SwiGlu& op) {
  const Index width = op.gate_up.cols / 2;
  const Index cost = width * (2 + (op.quantized ? kQuantizeCost : 0));
  workers.for_ranges(op.gate_up.rows, cost, [&](Index first, Index end, Scratch& scratch) {
    float* gate = take_row(scratch, width);
    float* y = take_row(scratch, width);
    RowQuantizer quantizer(op.quantized);
    for (Index row = first; row < end; ++row) {
      read_row(columns(op.gate_up, 0, width), row, gate);
      read_row(columns(op.gate_up, width, width), row, y);
      for (Index i = 0; i < width; i += kLanes) {
        const Floats x = load(gate + i);
        store(y + i, x * sigmoid(x) * load(y + i));
      }
      if (op.y) write_row(op.y, row, y);
      if (!op.quantized) continue;
      round_row(op.gate_up.dtype, y, width);
      quantizer.add(row, y);
    }
    quantizer.finish();
  });
}

void run(Workers& workers, const SwiGluBackward& op) {
  const Index width = op.d_y.cols;
  workers.for_ranges(op.d_y.rows, 3 * width, [&](Index first, Index end, Scratch& scratch) {
    float* gate = take_row(scratch, width);
    float* up = take_row(scratch, width);
    float* d_y = take_row(scratch, width);
    for (Index row = first; row < end; ++row) {
      read_row(columns(op.gate_up, 0, width), row, gate);
      read_row(columns(op.gate_up, width, width), row, up);
      read_row(op.d_y, row, d_y);
      for (Index i = 0; i < width; i += kLanes) {
        const Floats x = load(gate + i);
        const Floats open = sigmoid(x);
        const Floats d = load(d_y + i) * open;
        store(gate + i, d * load(up + i) * (1.0F + x * (1.0F - open)));
        store(up + i, d * x);
      }
      write_row(columns(op.d_gate_up, 0, width), row, gate);
      write_row(columns(op.d_gate_up, width, width), row, up);
    }
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
