#include "backend/cuda/device/read_ahead.cuh"
#include "backend/cuda/gemm/product.h"
#include "backend/cuda/ops.h"

namespace halfbyte::cuda {
namespace {

constexpr int kTokensPerBlock = 4;

/// Lane s gets the expert of slot s. A lane holds the keys of every 32nd expert, and 0 for one that is taken.
template <int PerLane>
HB_DEVICE int choose_experts(const float* logits, int experts, int top_k) {
  std::uint32_t keys[PerLane];
  HB_UNROLL
  for (int index = 0; index < PerLane; ++index) {
    const int expert = index * kWarp + lane_index();
    keys[index] = expert < experts ? order_key(logits[expert]) : 0;
  }
  int own = 0;
#pragma unroll 1
  for (int slot = 0; slot < top_k; ++slot) {
    std::uint32_t best = 0;
    HB_UNROLL
    for (const std::uint32_t key : keys) best = max(best, key);
    best = __reduce_max_sync(kAllLanes, best);
    int expert = experts;
    HB_UNROLL
    for (int index = PerLane - 1; index >= 0; --index)
      expert = keys[index] == best ? index * kWarp + lane_index() : expert;
    expert = __reduce_min_sync(kAllLanes, expert);
    HB_UNROLL
    for (int index = 0; index < PerLane; ++index)
      keys[index] = expert == index * kWarp + lane_index() ? 0 : keys[index];
    if (slot == lane_index()) own = expert;
  }
  return own;
}

struct Normalizer {
  HB_DEVICE float probability(float logit) const { return exp_fast(logit - peak) / total; }

  float peak;
  float total;
};

HB_DEVICE Normalizer over_all(const float* logits, int experts) {
  float peak = -INFINITY;
#pragma unroll 4
  for (int expert = lane_index(); expert < experts; expert += kWarp) peak = fmaxf(peak, logits[expert]);
  peak = warp_reduce(peak, Max{});
  float total = 0;
#pragma unroll 4
  for (int expert = lane_index(); expert < experts; expert += kWarp) total += exp_fast(logits[expert] - peak);
  return {peak, warp_reduce(total, Add{})};
}

/// By one warp. Lane s returns the expert of slot s.
template <int PerLane>
HB_DEVICE int route_token(const Route& op, Index token) {
  const float* logits = op.logits.row<float>(token);
  const int top_k = static_cast<int>(op.chosen.cols);
  const bool has_slot = lane_index() < top_k;
  const bool is_forced = op.forced && *op.forced.row<int>(token) >= 0;
  const int expert = is_forced ? op.forced.row<int>(token)[has_slot ? lane_index() : 0]
                               : choose_experts<PerLane>(logits, op.experts, top_k);
  const float logit = has_slot ? logits[expert] : -INFINITY;
  Normalizer normalizer;
  if (op.renormalize) {
    normalizer.peak = warp_reduce(logit, Max{});
    normalizer.total = warp_reduce(exp_fast(logit - normalizer.peak), Add{});
  } else {
    normalizer = over_all(logits, op.experts);
  }
  if (!has_slot) return expert;
  op.chosen.row<int>(token)[lane_index()] = expert;
  op.weights.row<float>(token)[lane_index()] = normalizer.probability(logit);
  if (op.shared_weight && lane_index() == 0)
    *op.shared_weight.row<float>(token) = sigmoid(logits[op.experts]);
  return expert;
}

template <int PerLane>
__global__ void choose_kernel(const __grid_constant__ Route op, ReadAhead ahead) {
  if (ahead.has_block()) return ahead.run();
  await_inputs();
  if (const Index token = thread_in_grid() / kWarp; token < op.logits.rows) route_token<PerLane>(op, token);
}

/// One block both chooses and sorts, for as many tokens as a word has bits. None takes an expert twice.
template <int PerLane>
__global__ void __launch_bounds__(kWarp* kWarp)
    route_few_kernel(const __grid_constant__ Route op, ReadAhead ahead) {
  if (ahead.has_block()) return ahead.run();
  __shared__ unsigned tokens_of[PerLane * kWarp];
  __shared__ int offsets[PerLane * kWarp];
  for (int expert = threadIdx.x; expert < PerLane * kWarp; expert += blockDim.x) tokens_of[expert] = 0;
  __syncthreads();
  await_then_admit();
  const int token = warp_index();
  const bool has_slot = lane_index() < op.chosen.cols;
  const int own = route_token<PerLane>(op, token);
  if (has_slot) atomicOr(&tokens_of[own], 1U << token);
  __syncthreads();
  if (token == 0) {
    const int first = lane_index() * PerLane;
    int rows = 0;
    HB_UNROLL
    for (int index = 0; index < PerLane; ++index) rows += __popc(tokens_of[first + index]);
    rows = warp_prefix(rows) - rows;
    HB_UNROLL
    for (int expert = first; expert < first + PerLane; ++expert) {
      offsets[expert] = rows;
      rows += __popc(tokens_of[expert]);
      if (expert < op.experts) op.dispatch.offsets.row<int>()[expert + 1] = rows;
    }
    *op.dispatch.offsets.row<int>() = 0;
  }
  __syncthreads();
  if (!has_slot) return;
  const int row = offsets[own] + __popc(tokens_of[own] & ((1U << token) - 1));
  op.dispatch.tokens.row<int>()[row] = token;
  op.dispatch.positions.row<int>(token)[lane_index()] = row;
}

/// A block for each expert. Its warps take consecutive runs of the choices, which keeps the sort stable.
__global__ void sort_kernel(const __grid_constant__ Route op) {
  __shared__ int lower_in[kWarp];
  __shared__ int equal_in[kWarp];
  await_then_admit();
  const int expert = blockIdx.x;
  const int warps = blockDim.x / kWarp;
  const int* chosen = op.chosen.row<int>();
  const int count = static_cast<int>(op.chosen.size());
  const int run = round_up(ceil_div(count, warps), kWarp);
  const int first = warp_index() * run + lane_index();
  const auto choice = [&](int index) { return index < count ? chosen[index] : op.experts; };
  int lower = 0;
  int equal = 0;
#pragma unroll 4
  for (int index = first; index < first + run; index += kWarp) {
    lower += choice(index) < expert ? 1 : 0;
    equal += choice(index) == expert ? 1 : 0;
  }
  lower_in[warp_index()] = __reduce_add_sync(kAllLanes, lower);
  equal_in[warp_index()] = __reduce_add_sync(kAllLanes, equal);
  __syncthreads();
  const int offset = __reduce_add_sync(kAllLanes, lane_index() < warps ? lower_in[lane_index()] : 0);
  int next = offset + __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? equal_in[lane_index()] : 0);
  if (threadIdx.x == 0) {
    op.dispatch.offsets.row<int>()[expert] = offset;
    if (expert == 0) op.dispatch.offsets.row<int>()[op.experts] = count;
  }
#pragma unroll 4
  for (int index = first; index < first + run; index += kWarp) {
    const bool is_own = choice(index) == expert;
    const unsigned owners = __ballot_sync(kAllLanes, is_own);
    if (is_own) {
      const int row = next + __popc(owners & ((1U << lane_index()) - 1));
      op.dispatch.tokens.row<int>()[row] = index / static_cast<int>(op.chosen.cols);
      op.dispatch.positions.row<int>()[index] = row;
    }
    next += __popc(owners);
  }
}

/// A warp for each token.
__global__ void route_backward_kernel(const __grid_constant__ RouteBackward op) {
  await_inputs();
  const Route& route = op.forward;
  const Index token = thread_in_grid() / kWarp;
  if (token >= route.logits.rows) return;
  const float* logits = route.logits.row<float>(token);
  Bf16* d_logits = op.d_logits.row<Bf16>(token);
  const bool has_slot = lane_index() < route.chosen.cols;
  const float weight = has_slot ? route.weights.row<float>(token)[lane_index()] : 0.0F;
  const float d_weight = has_slot ? op.d_weights.row<float>(token)[lane_index()] : 0.0F;
  const float mean = warp_reduce(weight * d_weight, Add{});
  const Normalizer normalizer = over_all(logits, route.experts);
  for (int expert = lane_index(); expert < route.experts; expert += kWarp) {
    d_logits[expert] = narrow(route.renormalize ? 0.0F : -mean * normalizer.probability(logits[expert]));
  }
  __syncwarp();
  if (has_slot) d_logits[route.chosen.row<int>(token)[lane_index()]] = narrow(weight * (d_weight - mean));
  if (route.shared_weight && lane_index() == 0) {
    const float open = *route.shared_weight.row<float>(token);
    d_logits[route.experts] = narrow(*op.d_shared_weight.row<float>(token) * open * (1 - open));
  }
}

Grid warp_for_each(Index tokens) {
  return {static_cast<unsigned>(ceil_div(tokens, kTokensPerBlock)), kTokensPerBlock * kWarp};
}

}  // namespace

void enqueue(Context& context, const Route& op) {
  context.settle_offsets(nullptr);
  const bool is_few = op.logits.rows > 0 && op.logits.rows <= kWarp && !op.forced;
  Grid grid = is_few ? Grid{1, static_cast<int>(op.logits.rows) * kWarp} : warp_for_each(op.logits.rows);
  const bool hits_most_experts = op.chosen.size() >= op.experts;
  const ReadAhead ahead(context, hits_most_experts ? op.upcoming : Matrix{}, grid);
  if (is_few) {
    return context.launch(
        op.experts <= 4 * kWarp ? route_few_kernel<4> : route_few_kernel<kMaxExperts / kWarp>, grid, op,
        ahead);
  }
  context.launch(op.experts <= 4 * kWarp ? choose_kernel<4> : choose_kernel<kMaxExperts / kWarp>, grid, op,
                 ahead);
  context.launch(sort_kernel, {static_cast<unsigned>(op.experts), op.chosen.size() <= 512 ? 256 : 1024}, op);
}

void enqueue(Context& context, const RouteBackward& op) {
  context.launch(route_backward_kernel, warp_for_each(op.forward.logits.rows), op);
}

}  // namespace halfbyte::cuda
