#pragma once

// The scan under the delta rule, forward and backward. A block has 32 lines of one head of one span. Four
// warps stage a tile of tokens' inputs in shared memory, four step through those, and the first four then
// store the outputs. For long spans they are different warps, a tile apart. No sum crosses tokens but through
// the state, so the tiles change no bit.

#include <algorithm>

#include "backend/cuda/context.h"
#include "backend/cuda/device/delta_lines.cuh"
#include "backend/cuda/device/ring.cuh"
#include "backend/cuda/device/spans.cuh"

namespace halfbyte::cuda {

inline constexpr int kScanThreads = 128;
inline constexpr int kScanWarps = kScanThreads / kWarp;
static_assert(kScanThreads / kLineLanes * kOwnLines == kWarp && 4 * kWarp == gpu::kNarrowHeadDim);

/// Two inputs, or the terms of two outputs, for each of a lane's lines.
struct TwoValues {
  float2 first;
  float2 second;
};

/// A tile of tokens in shared memory.
template <int Vectors, int Tokens>
struct ScanTile {
  /// Neighbouring lanes add their terms here, and the warp that stores an output adds the rest: a step that
  /// waited for whole sums would take twice as long.
  HB_DEVICE void keep_outputs(int token, const TwoValues& terms) {
    const bool is_odd = threadIdx.x % 2 == 1;
    const auto in_pair = [&](float2 own) {
      return (is_odd ? own.y : own.x) + __shfl_xor_sync(kAllLanes, is_odd ? own.x : own.y, 1);
    };
    outputs[token][threadIdx.x % kLineLanes / 2][threadIdx.x / kLineLanes * kOwnLines + (is_odd ? 1 : 0)] = {
        in_pair(terms.first), in_pair(terms.second)};
  }

  /// Of this lane's line.
  HB_DEVICE float2 total_outputs(int token) const {
    const auto of = [&](int pair) { return outputs[token][pair][lane_index()]; };
    return {(of(0).x + of(1).x) + (of(2).x + of(3).x), (of(0).y + of(1).y) + (of(2).y + of(3).y)};
  }

  float4 vectors[Tokens][Vectors][kWarp];
  float2 outputs[Tokens][kLineLanes / 2][kWarp + 4];  // Padded against bank conflicts.
  float inputs[Tokens][2][kWarp];
  float2 gates[Tokens];
};

/// Which spans a launch runs, and where packed ones hand a state on: a parent to its children when the scan
/// goes forth, and they to it when it goes back.
struct ScanRound {
  const Directory* directory;
  int first_span;
  bool runs_children;
  int blocks;     ///< For each span.
  float* handed;  ///< [the round's spans, state_floats].
};

/// A `Rule` has:
/// - `forward()`, its `DeltaRule`; `kGoesBack`; and `kHasKeyLines`, if a line belongs to a key;
/// - `fetch(row, head, line)`, for a warp: only loads, and returns a `Fetched`;
/// - `stage(shape, fetched, beta, vectors)`: fills the `kVectors` that all lines share, and returns the
///   inputs of this lane's line;
/// - `step(lines, vectors, inputs, beta, decay)`, which advances them and returns the terms of their outputs;
/// - `store(row, head, line, outputs)`.
template <typename Rule, bool IsLong>
class Scan {
 public:
  /// A decode step needs its registers for many blocks' states.
  static constexpr int kOwnTokens = IsLong ? 4 : 1;
  static constexpr int kTokens = kOwnTokens * kScanWarps;
  static constexpr int kSets = IsLong ? 2 : 1;  ///< Of warps, and of tiles.
  using Tile = ScanTile<Rule::kVectors, kTokens>;
  static_assert(kSets * sizeof(Tile) <= kPortableSharedBytes);

  HB_DEVICE Scan(const Rule& rule, const Span& span, int block)
      : rule_(rule),
        op_(rule.forward()),
        span_(span),
        lines_(Rule::kHasKeyLines ? op_.shape.key_dim : op_.shape.value_dim),
        length_(Rule::kHasKeyLines ? op_.shape.value_dim : op_.shape.key_dim),
        head_(block / ceil_div(lines_, kWarp)),
        first_line_(block % ceil_div(lines_, kWarp) * kWarp),
        kept_(span.rows - span.drafted),
        kept_tiles_(ceil_div(kept_, kTokens)),
        tiles_(kept_tiles_ + ceil_div(span.drafted, kTokens)) {}

  /// Calls `f(line, its place in a whole state, its length)`.
  HB_DEVICE void for_own_lines(Lines& state, float* whole, auto f) const {
    HB_UNROLL
    for (int own = 0; own < kOwnLines; ++own) {
      const int line = first_line_ + first_own() + own;
      if (line < lines_) f(state.own[own], whole + (head_ * lines_ + line) * length_, length_);
    }
  }

  HB_DEVICE void save(Lines& state, float* whole) const {
    for_own_lines(state, whole, [](const Line& line, float* at, int length) { line.store(at, length); });
  }

  /// The warps that step. Unless the span `IsLong`, they stage and store too.
  HB_DEVICE void advance(Lines& state) const {
#pragma unroll 1
    for (int tile = 0; tile < tiles_; ++tile) {
      if constexpr (!IsLong) stage(tile, fetch(tile));
      sync();
      step(tile, state);
      if (span_.page_table >= 0 && tile + 1 == kept_tiles_) save(state, op_.states.row<float>(span_.state));
      if constexpr (!IsLong) {
        sync();
        store(tile);
      }
    }
    if constexpr (IsLong) sync();
  }

  /// The other warps of a long span.
  HB_DEVICE void serve() const {
    Fetched fetched = fetch(0);
#pragma unroll 1
    for (int tile = 0; tile <= tiles_; ++tile) {
      stage(tile, fetched);
      fetched = fetch(tile + 1);
      sync();
      if (tile > 0) store(tile - 1);
    }
  }

 private:
  struct Fetched {
    float2 gates;  ///< Each lane has one token's.
    typename Rule::Fetched tokens[kOwnTokens];
  };

  HB_DEVICE static void sync() { asm volatile("bar.sync 1, %0;" ::"n"(kSets * kScanThreads) : "memory"); }
  HB_DEVICE static Tile& room_of(int tile) { return at<Tile>(shared_base() + tile % kSets * sizeof(Tile)); }
  HB_DEVICE static int first_own() { return threadIdx.x / kLineLanes * kOwnLines; }
  HB_DEVICE static int first_token() { return warp_index() % kScanWarps * kOwnTokens; }

  /// A tile ends where drafts begin, since the state is saved there.
  HB_DEVICE int start_of(int tile) const {
    return tile < kept_tiles_ ? tile * kTokens : kept_ + (tile - kept_tiles_) * kTokens;
  }
  HB_DEVICE int size_of(int tile) const {
    return min(kTokens, (tile < kept_tiles_ ? kept_ : span_.rows) - start_of(tile));
  }
  HB_DEVICE int row_of(int tile, int token) const {
    const int offset = min(start_of(tile) + token, span_.rows - 1);
    return span_.first_row + (Rule::kGoesBack ? span_.rows - 1 - offset : offset);
  }

  HB_DEVICE Fetched fetch(int tile) const {
    Fetched fetched{};
    if (!IsLong && first_token() >= size_of(tile)) return fetched;
    fetched.gates = DeltaGates::load(op_, row_of(tile, first_token() + lane_index() % kOwnTokens), head_);
    HB_UNROLL
    for (int own = 0; own < kOwnTokens; ++own) {
      fetched.tokens[own] =
          rule_.fetch(row_of(tile, first_token() + own), head_, min(first_line_ + lane_index(), lines_ - 1));
    }
    return fetched;
  }

  HB_DEVICE void stage(int tile, const Fetched& fetched) const {
    if (!IsLong && first_token() >= size_of(tile)) return;
    Tile& room = room_of(tile);
    const DeltaGates gates(op_, fetched.gates, head_);
    float4 vectors[kOwnTokens][Rule::kVectors];
    float2 inputs[kOwnTokens];
    HB_UNROLL
    for (int own = 0; own < kOwnTokens; ++own)
      inputs[own] =
          Rule::stage(op_.shape, fetched.tokens[own], __shfl_sync(kAllLanes, gates.beta, own), vectors[own]);
    HB_UNROLL
    for (int own = 0; own < kOwnTokens; ++own) {
      room.inputs[first_token() + own][0][lane_index()] = inputs[own].x;
      room.inputs[first_token() + own][1][lane_index()] = inputs[own].y;
      HB_UNROLL
      for (int vector = 0; vector < Rule::kVectors; ++vector)
        room.vectors[first_token() + own][vector][lane_index()] = vectors[own][vector];
    }
    room.gates[first_token() + lane_index() % kOwnTokens] = {gates.beta, expf(gates.log_decay)};
  }

  struct Staged {
    HB_DEVICE Staged(const Tile& room, int token)
        : inputs{reinterpret_cast<const float2&>(room.inputs[token][0][first_own()]),
                 reinterpret_cast<const float2&>(room.inputs[token][1][first_own()])},
          gates(room.gates[token]) {
      HB_UNROLL
      for (int index = 0; index < Rule::kVectors * Line::kParts; ++index) {
        vectors[index / Line::kParts].parts[index % Line::kParts] =
            room.vectors[token][index / Line::kParts][Line::place(index % Line::kParts)];
      }
    }

    TwoValues inputs;
    float2 gates;
    Line vectors[Rule::kVectors];
  };

  /// A long span reads each token's inputs a step ahead, and keeps its outputs a step late.
  HB_DEVICE void step(int tile, Lines& state) const {
    Tile& room = room_of(tile);
    const auto run = [&](const Staged& own) {
      return Rule::step(state, own.vectors, own.inputs, own.gates.x, own.gates.y);
    };
    const int count = size_of(tile);
    if constexpr (IsLong) {
      Staged next(room, 0);
      TwoValues terms{};
      // Any longer, and the loop would outgrow the instruction cache.
#pragma unroll 2
      for (int token = 0; token < count; ++token) {
        const Staged own = next;
        next = Staged(room, min(token + 1, kTokens - 1));
        room.keep_outputs(max(token - 1, 0), terms);
        terms = run(own);
      }
      room.keep_outputs(count - 1, terms);
    } else {
#pragma unroll 1
      for (int token = 0; token < count; ++token) room.keep_outputs(token, run(Staged(room, token)));
    }
  }

  HB_DEVICE void store(int tile) const {
    const int line = first_line_ + lane_index();
    HB_UNROLL
    for (int own = 0; own < kOwnTokens; ++own) {
      const int token = first_token() + own;
      const float2 outputs = room_of(tile).total_outputs(token);
      if (token < size_of(tile) && line < lines_) rule_.store(row_of(tile, token), head_, line, outputs);
    }
  }

  const Rule& rule_;
  const DeltaRule& op_;
  Span span_;
  int lines_;
  int length_;
  int head_;
  int first_line_;
  int kept_;
  int kept_tiles_;
  int tiles_;
};

template <typename Rule, bool IsLong>
__global__ void __launch_bounds__((IsLong ? 2 : 1) * kScanThreads, IsLong ? 1 : 5)
    scan_kernel(const __grid_constant__ Rule rule, ScanRound round) {
  const Directory plan = *round.directory;
  await_inputs();
  const int index = round.first_span + blockIdx.x / round.blocks;
  if (index >= plan.span_count) return;
  const Span span = plan.spans[index];
  const bool is_paged = span.page_table >= 0;
  if ((span.parent_row >= 0) != round.runs_children || (is_paged && span.state < 0)) return;
  const Scan<Rule, IsLong> scan(rule, span, blockIdx.x % round.blocks);
  if (IsLong && __shfl_sync(kAllLanes, warp_index(), 0) >= kScanWarps) return scan.serve();

  const DeltaRule& op = rule.forward();
  const auto handed = [&](int by) {
    return round.handed + Index{by - round.first_span} * op.shape.state_floats();
  };
  const int family_end = is_paged ? index + 1 : end_of_family(plan, index);
  Lines state;
  if constexpr (Rule::kGoesBack) {
    for (int child = index + 1; child < family_end; ++child)
      scan.for_own_lines(state, handed(child),
                         [](Line& line, const float* at, int length) { line.add_from(at, length); });
  } else if (span.start > 0) {
    scan.for_own_lines(state,
                       is_paged ? op.states.row<float>(span.state) : handed(span_at(plan, span.parent_row)),
                       [](Line& line, const float* at, int length) { line.load(at, length); });
  }
  scan.advance(state);
  if (Rule::kGoesBack ? span.parent_row >= 0 : family_end > index + 1) scan.save(state, handed(index));
}

template <typename Rule, bool IsLong>
void launch_scan(Context& context, const Rule& rule, Index spans, const ScanRound& round) {
  using T = Scan<Rule, IsLong>;
  constexpr int kSharedBytes = T::kSets * sizeof(typename T::Tile);
  context.launch(scan_kernel<Rule, IsLong>,
                 {static_cast<unsigned>(spans * round.blocks), T::kSets * kScanThreads,
                  IsLong ? context.to_be_alone(kSharedBytes) : kSharedBytes},
                 rule, round);
}

/// Runs a rule over every span: packed ones a few families at a time, which bounds the states handed on.
template <typename Rule>
void scan(Context& context, const Rule& rule, const DeltaRule& op) {
  constexpr int kRoundSpans = 64;
  const AttentionSchedule& schedule = schedule_of(op.batch);
  const std::span<const Span> spans = schedule.spans;
  const int blocks =
      op.shape.value_heads * ceil_div(Rule::kHasKeyLines ? op.shape.key_dim : op.shape.value_dim, kWarp);
  // Only forward has decode steps. A replayed one has as many rows, but perhaps not as many spans.
  if constexpr (!Rule::kGoesBack && !Rule::kHasKeyLines) {
    if (schedule.prefill.empty())
      return launch_scan<Rule, false>(context, rule, op.qkv.rows,
                                      {schedule.directory, 0, false, blocks, nullptr});
  }
  if (std::ranges::all_of(spans, [](const Span& span) { return span.parent_row < 0; }))
    return launch_scan<Rule, true>(context, rule, std::ssize(spans),
                                   {schedule.directory, 0, false, blocks, nullptr});
  for (int first = 0, end = 0; first < std::ssize(spans); first = end) {
    while (end < std::ssize(spans) && (end - first < kRoundSpans || spans[end].parent_row >= 0)) ++end;
    auto* handed = static_cast<float*>(context.scratch(Index{4} * (end - first) * op.shape.state_floats()));
    for (const bool is_second : {false, true})
      launch_scan<Rule, true>(context, rule, end - first,
                              {schedule.directory, first, is_second != Rule::kGoesBack, blocks, handed});
  }
}

}  // namespace halfbyte::cuda
