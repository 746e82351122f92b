#include "backend/cuda/device/rows.cuh"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

/// Holds the down projection back until the product ahead has ended, unless the rows are so few that both
/// have room at once.
HB_DEVICE void await_gates() {
  constexpr unsigned kFewRows = 16;
  gridDim.x <= kFewRows ? await_inputs() : await_then_admit();
}

__global__ void swiglu_kernel(const __grid_constant__ SwiGlu op) {
  await_gates();
  const Index width = op.gate_up.cols / 2;
  const Bf16* row = op.gate_up.row<Bf16>(blockIdx.x);
  produce_row(op.y, op.quantized, width, [&](int /*piece*/, int col) {
    const Eight gate = Eight::load(row + col);
    const Eight up = Eight::load(row + width + col);
    return Eight::of([&](int i) { return gate[i] * sigmoid(gate[i]) * up[i]; });
  });
}

__global__ void swiglu_backward_kernel(const __grid_constant__ SwiGluBackward op) {
  await_inputs();
  const Index width = op.d_y.cols;
  const Bf16* row = op.gate_up.row<Bf16>(blockIdx.x);
  Bf16* d_row = op.d_gate_up.row<Bf16>(blockIdx.x);
  for_own_pieces(width, [&](int /*piece*/, int col) {
    const Eight gate = Eight::load(row + col);
    const Eight up = Eight::load(row + width + col);
    const Eight d_y = Eight::load(op.d_y.row<Bf16>(blockIdx.x) + col);
    const Eight open = Eight::of([&](int i) { return sigmoid(gate[i]); });
    Eight::of([&](int i) {
      return d_y[i] * up[i] * open[i] * (1 + gate[i] * (1 - open[i]));
    }).store(d_row + col);
    Eight::of([&](int i) { return d_y[i] * gate[i] * open[i]; }).store(d_row + width + col);
  });
}

/// Eight gates and their ups under a gating other than SiLU. Each is gate * open * up, where `open` is a
/// sigmoid whose argument has this `slope` in the gate.
struct Gated {
  HB_DEVICE Gated(const Gating& gating, const Bf16* row, Index width, int col) {
    const bool is_clamped = gating.kind == Gating::Kind::kClamped;
    const Eight first = Eight::load(row + (is_clamped ? 2 * col : col));
    const Eight second = Eight::load(row + (is_clamped ? 2 * col + Eight::kSize : width + col));
    HB_UNROLL
    for (int i = 0; i < Eight::kSize; ++i) {
      if (is_clamped) {
        const float raw_gate = i < 4 ? first[2 * i % 8] : second[2 * i % 8];
        const float raw_up = i < 4 ? first[2 * i % 8 + 1] : second[2 * i % 8 + 1];
        gate_is_held[i] = raw_gate > gating.limit;
        up_is_held[i] = fabsf(raw_up) > gating.limit;
        gate[i] = gate_is_held[i] ? gating.limit : raw_gate;
        up[i] = (up_is_held[i] ? copysignf(gating.limit, raw_up) : raw_up) + 1;
        open[i] = sigmoid(gate[i] * gating.alpha);
        slope[i] = gating.alpha;
      } else {
        gate[i] = first[i];
        up[i] = second[i];
        open[i] = sigmoid(gate[i] * (Gating::kGeluLinear + Gating::kGeluCubic * gate[i] * gate[i]));
        slope[i] = Gating::kGeluLinear + 3 * Gating::kGeluCubic * gate[i] * gate[i];
      }
    }
  }

  float gate[Eight::kSize];
  float up[Eight::kSize];
  float open[Eight::kSize];
  float slope[Eight::kSize];
  bool gate_is_held[Eight::kSize] = {};
  bool up_is_held[Eight::kSize] = {};
};

__global__ void __launch_bounds__(kMostRowThreads) gating_kernel(const __grid_constant__ SwiGlu op) {
  await_gates();
  const Index width = op.gate_up.cols / 2;
  produce_row(op.y, op.quantized, width, [&](int /*piece*/, int col) {
    const Gated x(op.gating, op.gate_up.row<Bf16>(blockIdx.x), width, col);
    return Eight::of([&](int i) { return x.gate[i] * x.open[i] * x.up[i]; });
  });
}

__global__ void __launch_bounds__(kMostRowThreads)
    gating_backward_kernel(const __grid_constant__ SwiGluBackward op) {
  await_inputs();
  const Index width = op.d_y.cols;
  Bf16* d_row = op.d_gate_up.row<Bf16>(blockIdx.x);
  for_own_pieces(width, [&](int /*piece*/, int col) {
    const Gated x(op.gating, op.gate_up.row<Bf16>(blockIdx.x), width, col);
    const Eight d_y = Eight::load(op.d_y.row<Bf16>(blockIdx.x) + col);
    const Eight d_gate = Eight::of([&](int i) {
      return x.gate_is_held[i]
                 ? 0
                 : d_y[i] * x.open[i] * x.up[i] * (1 + x.gate[i] * x.slope[i] * (1 - x.open[i]));
    });
    const Eight d_up = Eight::of([&](int i) { return x.up_is_held[i] ? 0 : d_y[i] * x.open[i] * x.gate[i]; });
    if (op.gating.kind != Gating::Kind::kClamped) {
      d_gate.store(d_row + col);
      return d_up.store(d_row + width + col);
    }
    HB_UNROLL
    for (int half = 0; half < 2; ++half) {
      Eight::of([&](int i) {
        return i % 2 == 0 ? d_gate[4 * half + i / 2] : d_up[4 * half + i / 2];
      }).store(d_row + 2 * col + half * Eight::kSize);
    }
  });
}

/// A block for each row.
__global__ void expert_bias_kernel(const __grid_constant__ AddExpertBias op) {
  await_inputs();
  int expert = 0;
  for (int end = static_cast<int>(op.offsets.rows) - 1; end - expert > 1;) {
    const int middle = (expert + end) / 2;
    (*op.offsets.row<int>(middle) <= static_cast<int>(blockIdx.x) ? expert : end) = middle;
  }
  Bf16* row = op.y.row<Bf16>(blockIdx.x);
  for_own_pieces(op.y.cols, [&](int /*piece*/, int col) {
    const Eight y = Eight::load(row + col);
    const Eight bias = Eight::load(op.bias.row<float>() + expert * op.y.cols + col);
    Eight::of([&](int i) { return y[i] + bias[i]; }).store(row + col);
  });
}

/// A thread for each column of each expert.
__global__ void expert_bias_backward_kernel(const __grid_constant__ ExpertBiasBackward op) {
  await_inputs();
  const Index col = thread_in_grid();
  if (col >= op.d_y.cols) return;
  const int end = *op.offsets.row<int>(blockIdx.y + 1);
  float sum = 0;
#pragma unroll 8
  for (int row = *op.offsets.row<int>(blockIdx.y); row < end; ++row)
    sum += bf16_to_float(op.d_y.row<Bf16>(row)[col]);
  op.d_bias.row<float>()[blockIdx.y * op.d_y.cols + col] += sum;
}

__global__ void quantize_rows_kernel(const __grid_constant__ QuantizeRows op, const float* shared_amax) {
  await_inputs();
  produce_row(
      {}, op.y, op.x.cols,
      [&](int /*piece*/, int col) { return Eight::load(op.x.row<Bf16>(blockIdx.x) + col); },
      shared_amax == nullptr ? 0.0F : *shared_amax);
}

}  // namespace

void enqueue(Context& context, const SwiGlu& op) {
  context.launch(op.gating.kind == Gating::Kind::kSilu ? swiglu_kernel : gating_kernel,
                 shared_row_grid(context, op.gate_up.rows, op.gate_up.cols / 2), op);
}

void enqueue(Context& context, const SwiGluBackward& op) {
  context.launch(op.gating.kind == Gating::Kind::kSilu ? swiglu_backward_kernel : gating_backward_kernel,
                 row_grid(op.d_y.rows, op.d_y.cols), op);
}

void enqueue(Context& context, const AddExpertBias& op) {
  context.launch(expert_bias_kernel, row_grid(op.y.rows, op.y.cols), op);
}

void enqueue(Context& context, const ExpertBiasBackward& op) {
  constexpr int kThreads = 128;
  context.launch(expert_bias_backward_kernel,
                 {dim3(ceil_div(op.d_y.cols, kThreads), op.offsets.rows - 1), kThreads}, op);
}

void enqueue(Context& context, const QuantizeRows& op) {
  float* amax = nullptr;
  if (op.y.quantizer.format == Format::kNvfp4 && op.y.quantizer.scope == Scope::kTensor && op.x.rows > 0) {
    amax = static_cast<float*>(context.scratch(sizeof(float)));
    find_amax(context, op.x, op.x.rows, amax);
  }
  context.launch(quantize_rows_kernel, shared_row_grid(context, op.x.rows, op.x.cols), op, amax);
}

}  // namespace halfbyte::cuda
