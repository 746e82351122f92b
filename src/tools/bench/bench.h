#pragma once

// The measurements behind `halfbyte bench`. Each checks its answer before it times anything, and throws if
// that is wrong. Tokens, lengths and rewards are synthetic.

#include <vector>

#include "engine/engine.h"
#include "halfbyte/loop.h"

namespace halfbyte::bench {

/// Bytes read plus bytes written each second, by a large copy within the device.
double copy_bandwidth(Backend& backend);

struct ExpertsResult {
  Metrics figures;
  std::vector<std::vector<std::int32_t>> offsets;  ///< Each layer's `Dispatch::offsets`, for a peer to use.
};

/// One MoE layer, and its two expert products alone. It runs each of the engine's layers in turn, so that no
/// weights stay in a cache.
ExpertsResult experts(Engine& engine, int tokens);

/// Decode steps of `batch` distinct sequences near `context` tokens, with scheduling and sampling.
Metrics decode(Engine& engine, int batch, int context, int steps);

/// Publishes every parameter from BF16 values that are on the device. The weights are lost.
Metrics publish(Engine& engine);

/// Forward and backward over `sequences` distinct ones of `length` tokens, all of them in the loss.
Metrics train(Engine& engine, int sequences, int length);

/// Dense BF16 tensors on the host. The experts share the rows evenly.
struct BackwardOperands {
  Format format = Format::kBf16;  ///< Of the weights and of x.
  Index experts = 1;
  Tensor x{};
  Tensor weights{};
  Tensor d_y{};
};

struct BackwardResult {
  double seconds = 0;
  std::vector<std::uint16_t> d_x;
  std::vector<float> d_weight;
};

/// One `LinearBackward`. Its caller has the peer, and so checks the answer.
BackwardResult backward_products(Engine& engine, const BackwardOperands& in);

/// Response lengths are log-normal, and capped by the engine's `max_tokens`.
struct Load {
  int prompt_tokens = 0;
  double median_length = 0;
  double sigma = 0;
};

/// The whole RL loop, under the engine's settings. Returns each step's metrics.
std::vector<Metrics> loop(Engine& engine, const Load& load, int steps);

/// The rates and means of those steps but the first `skipped`, and the checks of all.
Metrics summarize_loop(const std::vector<Metrics>& steps, int skipped);

}  // namespace halfbyte::bench
