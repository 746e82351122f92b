// The vocabulary is cut into chunks. One kernel sums each chunk, and a second combines them in order and
// draws.

#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/ops.h"
#include "backend/limits.h"

namespace halfbyte::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = kThreads * Eight::kSize;
constexpr int kMaxChunks = gpu::kMaxVocabulary / kChunk;
constexpr int kChunkWarps = 4;
constexpr int kDrawThreads = 1024;
static_assert(kMaxChunks <= kDrawThreads);

/// Sums of exp(z - peak), over a chunk's tokens and over those of them that may be drawn.
struct ChunkSums {
  float peak;
  float total;
  float moment;  ///< Each term times z - peak.
  float drawable_peak;
  float drawable_total;
};

HB_DEVICE float inverse_temperature(const HeadQuery& query) {
  return query.temperature == 0 ? 1.0F : 1.0F / query.temperature;
}

/// The weight of z under a peak that is -infinity when there is nothing to weigh.
HB_DEVICE float weight_of(float z, float peak) { return z == -INFINITY ? 0.0F : exp_fast(z - peak); }

/// A warp for each chunk, all of whose loads are in flight at once.
__global__ void __launch_bounds__(kChunkWarps* kWarp, 4)
    chunk_kernel(const __grid_constant__ Head op, ChunkSums* all_sums, int chunks) {
  constexpr int kPieces = kChunk / Eight::kSize / kWarp;
  await_inputs();
  const int chunk = blockIdx.y * kChunkWarps + warp_index();
  if (chunk >= chunks) return;
  const HeadQuery query = op.queries[blockIdx.x];
  const int end = min((chunk + 1) * kChunk, static_cast<int>(op.logits.cols));
  const auto col_of = [&](int piece) {
    return chunk * kChunk + (piece * kWarp + lane_index()) * Eight::kSize;
  };
  Eight z[kPieces];
  const float* row = op.logits.row<float>(blockIdx.x);
  if (end % kChunk == 0) {
    HB_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) z[piece] = Eight::load(row + col_of(piece));
  } else {
    HB_UNROLL
    for (int piece = 0; piece < kPieces; ++piece)
      z[piece] =
          Eight::of([&](int i) { return col_of(piece) + i < end ? row[col_of(piece) + i] : -INFINITY; });
  }
  const auto for_each = [&](auto f) {
    HB_UNROLL
    for (int index = 0; index < kPieces * Eight::kSize; ++index)
      f(z[index / Eight::kSize].v[index % Eight::kSize], col_of(index / Eight::kSize) + index % Eight::kSize);
  };
  const auto sum = [&] {
    ChunkSums sums{-INFINITY};
    for_each([&](float value, int /*col*/) { sums.peak = fmaxf(sums.peak, value); });
    sums.peak = warp_reduce(sums.peak, Max{});
    for_each([&](float value, int /*col*/) {
      const float weight = weight_of(value, sums.peak);
      sums.total += weight;
      sums.moment += weight > 0 ? weight * (value - sums.peak) : 0.0F;
    });
    sums.total = warp_reduce(sums.total, Add{});
    sums.moment = warp_reduce(sums.moment, Add{});
    return sums;
  };
  const float scale = inverse_temperature(query);
  for_each([&](float& value, int /*col*/) { value *= scale; });
  ChunkSums sums = sum();
  ChunkSums drawable = sums;
  if (query.target < 0 && op.drawable < end) {
    for_each([&](float& value, int col) { value = col < op.drawable ? value : -INFINITY; });
    drawable = sum();
  }
  sums.drawable_peak = drawable.peak;
  sums.drawable_total = drawable.total;
  if (lane_index() == 0) all_sums[Index{blockIdx.x} * chunks + chunk] = sums;
}

/// One block's draw from one row.
class Draw {
 public:
  HB_DEVICE Draw(const Head& op, const HeadQuery& query, const ChunkSums* sums, int chunks)
      : logits_(op.logits.row<float>(blockIdx.x)),
        drawable_(static_cast<int>(min(op.drawable, op.logits.cols))),
        scale_(inverse_temperature(query)),
        sums_(sums),
        chunks_(chunks),
        peak_(block_reduce(threadIdx.x < chunks ? sums[threadIdx.x].drawable_peak : -INFINITY, Max{},
                           -INFINITY)) {}

  HB_DEVICE int run(const HeadQuery& query) {
    if (query.temperature == 0) return first_largest();
    if (query.top_k > 0 && query.top_k < drawable_) raise_floor(query.top_k, [](float) { return 1.0F; });
    const auto weight = [&](float z) { return weight_of(z, peak_); };
    if (query.top_p < 1) raise_floor(query.top_p * sum_from(floor_, weight), weight);
    return invert(query.uniform);
  }

 private:
  HB_DEVICE float z(int token) const { return token < drawable_ ? logits_[token] * scale_ : -INFINITY; }

  HB_DEVICE int least(int value) const {
    return block_reduce(value, [](int a, int b) { return min(a, b); }, INT_MAX);
  }

  HB_DEVICE int first_largest() const {
    const int chunk =
        least(threadIdx.x < chunks_ && sums_[threadIdx.x].drawable_peak == peak_ ? threadIdx.x : chunks_);
    int token = INT_MAX;
    for (int index = chunk * kChunk + threadIdx.x; index < (chunk + 1) * kChunk; index += kDrawThreads) {
      if (index < drawable_ && z(index) == peak_) token = min(token, index);
    }
    token = least(token);
    return token < drawable_ ? token : 0;
  }

  /// A warp's sum of `measure` over a chunk's tokens whose keys are at least `floor`.
  HB_DEVICE float sum_chunk(int chunk, std::uint32_t floor, auto measure) const {
    if (order_key(sums_[chunk].drawable_peak) < floor) return 0;
    float sum = 0;
#pragma unroll 8
    for (int token = chunk * kChunk + lane_index(); token < (chunk + 1) * kChunk; token += kWarp) {
      const float value = z(token);
      sum += token < drawable_ && order_key(value) >= floor ? measure(value) : 0.0F;
    }
    return warp_reduce(sum, Add{});
  }

  HB_DEVICE double sum_from(std::uint32_t floor, auto measure) const {
    double sum = 0;
    for (int chunk = warp_index(); chunk < chunks_; chunk += kDrawThreads / kWarp)
      sum += sum_chunk(chunk, floor, measure);
    return block_reduce(lane_index() == 0 ? sum : 0.0, Add{});
  }

  /// Finds, bit by bit, the highest floor that leaves `wanted` of `measure` at or above it.
  HB_DEVICE void raise_floor(double wanted, auto measure) {
    std::uint32_t floor = 0;
    for (std::uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      const std::uint32_t trial = floor | bit;
      if (trial <= floor_ || (trial <= order_key(peak_) && sum_from(trial, measure) >= wanted)) floor = trial;
    }
    floor_ = floor;
  }

  /// A warp finds the first of `count` masses at which their running sum passes `target`, and leaves in
  /// `target` what remains of it there. If rounding makes none pass, it takes the last that is positive.
  HB_DEVICE static int pick(const float* masses, int count, double& target) {
    int fallback = 0;
    for (int first = 0; first < count; first += kWarp) {
      const double mass = first + lane_index() < count ? masses[first + lane_index()] : 0.0;
      const double through = warp_prefix(mass);
      if (const unsigned passing = __ballot_sync(kAllLanes, mass > 0 && through > target); passing != 0) {
        target -= __shfl_sync(kAllLanes, through - mass, __ffs(passing) - 1);
        return first + __ffs(passing) - 1;
      }
      if (const unsigned positive = __ballot_sync(kAllLanes, mass > 0); positive != 0)
        fallback = first + 31 - __clz(positive);
      target -= __shfl_sync(kAllLanes, through, kWarp - 1);
    }
    target = INFINITY;
    return fallback;
  }

  /// Picks a chunk, then a run of 32 tokens in it, then a token. Every warp makes the same picks.
  HB_DEVICE int invert(double uniform) const {
    __shared__ float of_chunk[kMaxChunks];
    __shared__ float of_run[kChunk / kWarp];
    __shared__ float of_token[kChunk];
    const auto weight = [&](float value) { return weight_of(value, peak_); };
    for (int chunk = warp_index(); chunk < chunks_; chunk += kDrawThreads / kWarp) {
      const ChunkSums& sums = sums_[chunk];
      of_chunk[chunk] =
          floor_ > 0 ? sum_chunk(chunk, floor_, weight) : sums.drawable_total * weight(sums.drawable_peak);
    }
    __syncthreads();
    double target =
        uniform * block_reduce(threadIdx.x < chunks_ ? double{of_chunk[threadIdx.x]} : 0.0, Add{});
    const int first = pick(of_chunk, chunks_, target) * kChunk;
    for (int index = threadIdx.x; index < kChunk; index += kDrawThreads) {
      const float value = z(first + index);
      of_token[index] = order_key(value) >= floor_ ? weight(value) : 0.0F;
      of_run[index / kWarp] = warp_reduce(of_token[index], Add{});
    }
    __syncthreads();
    if (warp_index() > 0) return 0;
    const int run = pick(of_run, kChunk / kWarp, target) * kWarp;
    return min(first + run + pick(of_token + run, kWarp, target), drawable_ - 1);
  }

  const float* logits_;
  int drawable_;
  float scale_;
  const ChunkSums* sums_;
  int chunks_;
  float peak_;
  std::uint32_t floor_ = 0;  ///< The least `order_key` that may be drawn.
};

__global__ void __launch_bounds__(kDrawThreads, 1)
    result_kernel(const __grid_constant__ Head op, const ChunkSums* all_sums, int chunks) {
  await_inputs();
  const HeadQuery query = op.queries[blockIdx.x];
  const ChunkSums* sums = all_sums + Index{blockIdx.x} * chunks;
  const ChunkSums own = threadIdx.x < chunks ? sums[threadIdx.x] : ChunkSums{-INFINITY};
  const float peak = block_reduce(own.peak, Max{}, -INFINITY);
  const float weight = weight_of(own.peak, peak);
  const float total = block_reduce(own.total * weight, Add{});
  const float moment =
      block_reduce(weight > 0 ? weight * (own.moment + own.total * (own.peak - peak)) : 0.0F, Add{});
  const int token = query.target >= 0 ? query.target : Draw(op, query, sums, chunks).run(query);
  if (threadIdx.x > 0) return;
  const float log_total = logf(total);
  const float z = op.logits.row<float>(blockIdx.x)[token] * inverse_temperature(query);
  op.results[blockIdx.x] = {token, (z - peak) - log_total, log_total - moment / total, peak, log_total};
}

__global__ void head_backward_kernel(const __grid_constant__ HeadBackward op) {
  await_inputs();
  const Index row = blockIdx.x;
  const Index col = Index{blockIdx.y} * kChunk + threadIdx.x * Eight::kSize;
  if (col >= op.logits.cols) return;
  const HeadResult result = op.results[row];
  const float scale = inverse_temperature(op.queries[row]);
  const float gain = *op.d_log_prob.row<float>(row) * scale;
  const Eight logits = Eight::load_ragged(op.logits, row, col);
  const Eight d_logits = Eight::of([&](int i) {
    const float log_prob = (logits[i] * scale - result.peak) - result.log_total;
    return -gain * (col + i == result.token ? expm1f(log_prob) : exp_fast(log_prob));
  });
  if (col + Eight::kSize <= op.logits.cols) {
    d_logits.store(op.d_logits.row<Bf16>(row) + col);
  } else {
    store_ragged(op.d_logits.row<Bf16>(row) + col, d_logits.bits(), static_cast<int>(op.logits.cols - col));
  }
}

}  // namespace

void enqueue(Context& context, const Head& op) {
  const Index chunks = ceil_div(op.logits.cols, kChunk);
  auto* sums = static_cast<ChunkSums*>(context.scratch(op.logits.rows * chunks * sizeof(ChunkSums)));
  context.launch(chunk_kernel, {dim3(op.logits.rows, ceil_div(chunks, kChunkWarps)), kChunkWarps * kWarp}, op,
                 sums, chunks);
  context.launch(result_kernel, {static_cast<unsigned>(op.logits.rows), kDrawThreads}, op, sums, chunks);
}

void enqueue(Context& context, const HeadBackward& op) {
  context.launch(head_backward_kernel, {dim3(op.logits.rows, ceil_div(op.logits.cols, kChunk)), kThreads},
                 op);
}

}  // namespace halfbyte::cuda
