#pragma once

// The scan under the delta rule, forward and backward. A head's state is a square of independent lines, each
// of up to 128 values. Eight lanes hold two lines in registers, and a block 32 lines of one head of one span.
// Its warps stage 16 tokens' inputs in shared memory, all of its threads step through those, and the warps
// then store the outputs. No sum crosses tokens but through the state, so the tiles change no bit.

#include <algorithm>

#include "backend/cuda/context.h"
#include "backend/cuda/device/spans.cuh"

namespace halfbyte::cuda {

inline constexpr int kLineLanes = 8;
inline constexpr int kScanThreads = 128;
inline constexpr int kOwnLines = 2;
inline constexpr int kScanTile = 16;
static_assert(kScanThreads / kLineLanes * kOwnLines == kWarp && 4 * kWarp == gpu::kNarrowHeadDim);

HB_DEVICE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
HB_DEVICE float4 fma4(float4 a, float b, float4 c) {
  return {fmaf(a.x, b, c.x), fmaf(a.y, b, c.y), fmaf(a.z, b, c.z), fmaf(a.w, b, c.w)};
}
HB_DEVICE float dot4(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }

/// A warp holds a head's vector four values to a lane, with zeros beyond its `length`.
HB_DEVICE float4 load_vector(const Tensor& x, Index row, int first, int length) {
  const int col = first + 4 * lane_index();
  if (4 * lane_index() >= length) return {};
  if (x.dtype == DType::kF32) return *reinterpret_cast<const float4*>(x.row<float>(row) + col);
  const uint2 pairs = *reinterpret_cast<const uint2*>(x.row<Bf16>(row) + col);
  return {low_of(pairs.x), high_of(pairs.x), low_of(pairs.y), high_of(pairs.y)};
}

HB_DEVICE void store_vector(const Tensor& y, Index row, int first, int length, float4 values) {
  if (4 * lane_index() >= length) return;
  *reinterpret_cast<uint2*>(y.row<Bf16>(row) + first + 4 * lane_index()) = {pack_pair(values.x, values.y),
                                                                            pack_pair(values.z, values.w)};
}

HB_DEVICE float dot_in_warp(float4 a, float4 b) { return warp_reduce(dot4(a, b), Add{}); }

/// One token's gates for one value head.
struct DeltaGates {
  HB_DEVICE DeltaGates(const DeltaRule& op, Index row, int head)
      : beta(sigmoid(op.gates.row<float>(row)[head])),
        rate(expf(op.log_rate.row<float>()[head])),
        step(op.gates.row<float>(row)[op.shape.value_heads + head] + op.step_bias.row<float>()[head]),
        log_decay(-rate * (fmaxf(step, 0) + log1pf(expf(-fabsf(step))))) {}

  float beta;
  float rate;
  float step;
  float log_decay;
};

/// One token's scaled query and key for one key head. A whole warp makes it.
struct DeltaKeys {
  HB_DEVICE DeltaKeys(const DeltaRule& op, Index row, int key_head)
      : q_column(key_head * op.shape.key_dim),
        k_column(op.shape.key_width() + q_column),
        q(load_vector(op.qkv, row, q_column, op.shape.key_dim)),
        k(load_vector(op.qkv, row, k_column, op.shape.key_dim)),
        q_factor(1.0F /
                 sqrtf((dot_in_warp(q, q) + DeltaRule::kEpsilon) * static_cast<float>(op.shape.key_dim))),
        k_factor(1.0F / sqrtf(dot_in_warp(k, k) + DeltaRule::kEpsilon)) {
    q = q * q_factor;
    k = k * k_factor;
  }

  HB_DEVICE static int key_head_of(const DeltaShape& shape, int head) {
    return head / (shape.value_heads / shape.key_heads);
  }

  int q_column;
  int k_column;
  float4 q;
  float4 k;
  float q_factor;
  float k_factor;
};

/// A lane's share of a line: every eighth group of four values.
struct Line {
  static constexpr int kParts = kWarp / kLineLanes;

  HB_DEVICE static int place(int part) {
    return part * kLineLanes + static_cast<int>(threadIdx.x) % kLineLanes;
  }

  HB_DEVICE void add_from(const float* line, int length) {
    HB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (4 * place(part) < length)
        parts[part] = fma4(reinterpret_cast<const float4*>(line)[place(part)], 1, parts[part]);
    }
  }

  HB_DEVICE void load(const float* line, int length) {
    HB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (4 * place(part) < length) parts[part] = reinterpret_cast<const float4*>(line)[place(part)];
    }
  }

  HB_DEVICE void store(float* line, int length) const {
    HB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      if (4 * place(part) < length) reinterpret_cast<float4*>(line)[place(part)] = parts[part];
    }
  }

  HB_DEVICE void scale(float factor) {
    HB_UNROLL
    for (float4& part : parts) part = part * factor;
  }

  HB_DEVICE void add(const Line& other, float weight) {
    HB_UNROLL
    for (int part = 0; part < kParts; ++part) parts[part] = fma4(other.parts[part], weight, parts[part]);
  }

  HB_DEVICE float dot(const Line& other) const {
    const auto of = [&](int part) { return dot4(parts[part], other.parts[part]); };
    return warp_reduce<kLineLanes>((of(0) + of(1)) + (of(2) + of(3)), Add{});
  }

  float4 parts[kParts] = {};
};

/// Which spans a launch runs, and where packed ones hand a state on: a parent to its children when the scan
/// goes forth, and they to it when it goes back.
struct ScanRound {
  const Directory* directory;
  int first_span;
  bool runs_children;
  float* handed;  ///< [the round's spans, state_floats].
};

/// A `Rule` has:
/// - `forward()`, its `DeltaRule`; `kGoesBack`; and `kHasKeyLines`, if a line is one key's and not one
/// value's;
/// - `stage(row, head, line, beta, vectors)`, for a warp: fills `kVectors` vectors that all lines share, and
///   returns the inputs of this lane's line;
/// - `step(line, vectors, inputs, beta, decay)`, which advances a line and returns its outputs;
/// - `store(row, head, line, outputs)`.
template <typename Rule>
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(const __grid_constant__ Rule rule, ScanRound round) {
  __shared__ float4 vectors[kScanTile][Rule::kVectors][kWarp];
  __shared__ float2 inputs[kScanTile][kWarp];
  __shared__ float2 outputs[kScanTile][kWarp];
  __shared__ float2 gates[kScanTile];
  const Directory plan = *round.directory;
  await_inputs();
  const int index = round.first_span + blockIdx.x;
  if (index >= plan.span_count) return;
  const Span span = plan.spans[index];
  const bool is_paged = span.page_table >= 0;
  if ((span.parent_row >= 0) != round.runs_children || (is_paged && span.state < 0)) return;

  const DeltaRule& op = rule.forward();
  const int lines = Rule::kHasKeyLines ? op.shape.key_dim : op.shape.value_dim;
  const int length = Rule::kHasKeyLines ? op.shape.value_dim : op.shape.key_dim;
  const int head = blockIdx.y / ceil_div(lines, kWarp);
  const int first_line = blockIdx.y % ceil_div(lines, kWarp) * kWarp;
  const int first_own = threadIdx.x / kLineLanes * kOwnLines;
  const auto handed = [&](int by) {
    return round.handed + Index{by - round.first_span} * op.shape.state_floats();
  };
  Line state[kOwnLines];
  const auto for_own_lines = [&](float* whole, auto f) {
    HB_UNROLL
    for (int own = 0; own < kOwnLines; ++own) {
      const int line = first_line + first_own + own;
      if (line < lines) f(state[own], whole + (head * lines + line) * length);
    }
  };
  const auto save = [&](float* whole) {
    for_own_lines(whole, [&](const Line& line, float* at) { line.store(at, length); });
  };

  const int family_end = is_paged ? index + 1 : end_of_family(plan, index);
  if constexpr (Rule::kGoesBack) {
    for (int child = index + 1; child < family_end; ++child)
      for_own_lines(handed(child), [&](Line& line, const float* at) { line.add_from(at, length); });
  } else if (span.start > 0) {
    for_own_lines(is_paged ? op.states.row<float>(span.state) : handed(span_at(plan, span.parent_row)),
                  [&](Line& line, const float* at) { line.load(at, length); });
  }

  const int lane_line = first_line + lane_index();
  for (int first = 0; first < span.rows; first += kScanTile) {
    const int count = min(kScanTile, span.rows - first);
    const auto row_of = [&](int token) {
      return span.first_row + (Rule::kGoesBack ? span.rows - 1 - first - token : first + token);
    };
#pragma unroll 2
    for (int token = warp_index(); token < count; token += kScanThreads / kWarp) {
      const DeltaGates own(op, row_of(token), head);
      float4 staged[Rule::kVectors];
      inputs[token][lane_index()] =
          rule.stage(row_of(token), head, min(lane_line, lines - 1), own.beta, staged);
      HB_UNROLL
      for (int vector = 0; vector < Rule::kVectors; ++vector)
        vectors[token][vector][lane_index()] = staged[vector];
      if (lane_index() == 0) gates[token] = {own.beta, expf(own.log_decay)};
    }
    __syncthreads();
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      Line shared[Rule::kVectors];
      HB_UNROLL
      for (int vector = 0; vector < Rule::kVectors; ++vector) {
        HB_UNROLL
        for (int part = 0; part < Line::kParts; ++part)
          shared[vector].parts[part] = vectors[token][vector][Line::place(part)];
      }
      float2 results[kOwnLines];
      HB_UNROLL
      for (int own = 0; own < kOwnLines; ++own)
        results[own] =
            Rule::step(state[own], shared, inputs[token][first_own + own], gates[token].x, gates[token].y);
      HB_UNROLL
      for (int own = 0; own < kOwnLines; ++own) {
        if (threadIdx.x % kLineLanes == 0) outputs[token][first_own + own] = results[own];
      }
      if (is_paged && first + token + 1 == span.rows - span.drafted) save(op.states.row<float>(span.state));
    }
    __syncthreads();
    for (int token = warp_index(); token < count && lane_line < lines; token += kScanThreads / kWarp)
      rule.store(row_of(token), head, lane_line, outputs[token][lane_index()]);
  }
  if (Rule::kGoesBack ? span.parent_row >= 0 : family_end > index + 1) save(handed(index));
}

/// Runs a rule over every span: packed ones a few families at a time, which bounds the states handed on.
template <typename Rule>
void scan(Context& context, const Rule& rule, const DeltaRule& op) {
  constexpr int kRoundSpans = 64;
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const std::span<const Span> spans = schedule.spans;
  const int blocks =
      op.shape.value_heads * ceil_div(Rule::kHasKeyLines ? op.shape.key_dim : op.shape.value_dim, kWarp);
  const auto launch = [&](Index count, const ScanRound& round) {
    context.launch(scan_kernel<Rule>, {dim3(count, blocks), kScanThreads}, rule, round);
  };
  if (std::ranges::all_of(spans, [](const Span& span) { return span.parent_row < 0; })) {
    // A replayed step has as many rows, but perhaps not as many spans.
    return launch(schedule.prefill.empty() ? op.qkv.rows : std::ssize(spans),
                  {schedule.directory, 0, false, nullptr});
  }
  for (int first = 0, end = 0; first < std::ssize(spans); first = end) {
    while (end < std::ssize(spans) && (end - first < kRoundSpans || spans[end].parent_row >= 0)) ++end;
    auto* handed = static_cast<float*>(context.scratch(Index{4} * (end - first) * op.shape.state_floats()));
    for (const bool is_second : {false, true})
      launch(end - first, {schedule.directory, first, is_second != Rule::kGoesBack, handed});
  }
}

}  // namespace halfbyte::cuda
