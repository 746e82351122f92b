#include "backend/cpu/kernels/ops.h"
#include "backend/cpu/kernels/quantize.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

/// Moves one row's gates and ups between a tensor and two padded rows.
class GatesAndUps {
 public:
  GatesAndUps(const Gating& gating, Index width, Scratch& scratch)
      : gate(take_row(scratch, width)),
        up(take_row(scratch, width)),
        width_(width),
        pairs_(gating.kind == Gating::Kind::kClamped ? take_row(scratch, 2 * width) : nullptr) {}

  void read(const Tensor& tensor, Index row) const {
    if (pairs_ == nullptr) {
      read_row(columns(tensor, 0, width_), row, gate);
      return read_row(columns(tensor, width_, width_), row, up);
    }
    read_row(tensor, row, pairs_);
    for (Index i = 0; i < padded(width_); ++i) {
      gate[i] = i < width_ ? pairs_[2 * i] : 0;
      up[i] = i < width_ ? pairs_[2 * i + 1] : 0;
    }
  }

  void write(const Tensor& tensor, Index row) const {
    if (pairs_ == nullptr) {
      write_row(columns(tensor, 0, width_), row, gate);
      return write_row(columns(tensor, width_, width_), row, up);
    }
    for (Index i = 0; i < 2 * width_; ++i) pairs_[i] = (i % 2 == 0 ? gate : up)[i / 2];
    write_row(tensor, row, pairs_);
  }

  float* gate;
  float* up;

 private:
  Index width_;
  float* pairs_;
};

/// Every gating is gate * open * up, where `open` is a sigmoid whose argument has this `slope` in the gate.
struct Gated {
  HB_INLINE Gated(const Gating& gating, Floats raw_gate, Floats raw_up)
      : gate(raw_gate), up(raw_up), slope(splat(1.0F)) {
    Floats argument = gate;
    if (gating.kind == Gating::Kind::kGelu) {
      argument = gate * (Gating::kGeluLinear + Gating::kGeluCubic * gate * gate);
      slope = Gating::kGeluLinear + 3 * Gating::kGeluCubic * gate * gate;
    } else if (gating.kind == Gating::Kind::kClamped) {
      const Floats limit = splat(gating.limit);
      gate = gate > limit ? limit : gate;
      up = (up > limit ? limit : up < -limit ? -limit : up) + 1.0F;
      argument = gate * gating.alpha;
      slope = splat(gating.alpha);
    }
    open = sigmoid(argument);
  }

  Floats gate;
  Floats up;
  Floats slope;
  Floats open;
};

}  // namespace

void run(Workers& workers, const SwiGlu& op) {
  const Index width = op.gate_up.cols / 2;
  const Index cost = width * (2 + (op.quantized ? kQuantizeCost : 0));
  workers.for_ranges(op.gate_up.rows, cost, [&](Index first, Index end, Scratch& scratch) {
    const Gating gating = op.gating;
    const GatesAndUps x(gating, width, scratch);
    float* y = x.up;
    RowQuantizer quantizer(op.quantized);
    for (Index row = first; row < end; ++row) {
      x.read(op.gate_up, row);
      for (Index i = 0; i < width; i += kLanes) {
        const Gated at(gating, load(x.gate + i), load(x.up + i));
        store(y + i, at.gate * at.open * at.up);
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
    const Gating gating = op.gating;
    const GatesAndUps x(gating, width, scratch);
    float* d_y = take_row(scratch, width);
    const float limit = gating.kind == Gating::Kind::kClamped ? gating.limit : kInfinity;
    for (Index row = first; row < end; ++row) {
      x.read(op.gate_up, row);
      read_row(op.d_y, row, d_y);
      for (Index i = 0; i < width; i += kLanes) {
        const Floats gate = load(x.gate + i);
        const Floats up = load(x.up + i);
        const Gated at(gating, gate, up);
        const Floats d = load(d_y + i) * at.open;
        store(x.gate + i,
              gate > limit ? Floats{} : d * at.up * (1.0F + at.gate * at.slope * (1.0F - at.open)));
        store(x.up + i, magnitudes(up) > limit ? Floats{} : d * at.gate);
      }
      x.write(op.d_gate_up, row);
    }
  });
}

void run(Workers& workers, const AddExpertBias& op) {
  const Index width = op.y.cols;
  workers.for_each(op.offsets.rows - 1, op.y.size(), [&](Index expert, Scratch& scratch) {
    float* bias = take_row(scratch, width);
    float* y = take_row(scratch, width);
    read_row(columns(op.bias, expert * width, width), 0, bias);
    for (Index row = index_at(op.offsets, expert); row < index_at(op.offsets, expert + 1); ++row) {
      read_row(op.y, row, y);
      add_scaled(y, bias, 1.0F, width);
      write_row(op.y, row, y);
    }
  });
}

void run(Workers& workers, const ExpertBiasBackward& op) {
  const Index width = op.d_y.cols;
  workers.for_each(op.offsets.rows - 1, op.d_y.size(), [&](Index expert, Scratch& scratch) {
    const Tensor d_bias = columns(op.d_bias, expert * width, width);
    float* sum = take_row(scratch, width);
    float* d_y = take_row(scratch, width);
    read_row(d_bias, 0, sum);
    for (Index row = index_at(op.offsets, expert); row < index_at(op.offsets, expert + 1); ++row) {
      read_row(op.d_y, row, d_y);
      add_scaled(sum, d_y, 1.0F, width);
    }
    write_row(d_bias, 0, sum);
  });
}

}  // namespace halfbyte::cpu::HB_FAMILY
