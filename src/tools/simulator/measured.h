#pragma once

// Every measurement that the simulator rests on. docs/simulator.md gives the commands that repeat them.

namespace halfbyte::simulator {

/// What the engine achieves on a card. Sizes are in bytes and times in seconds.
struct Rates {
  double copy;     ///< Of a large copy, reads and writes together. Weights are read as fast.
  double kv;       ///< At which decode attention reads the cache.
  double stream;   ///< Of the optimizer's passes.
  double forward;  ///< FLOP/s of the products, and of attention, in each direction.
  double backward;
  double attention_forward;
  double attention_backward;
  double quantize;     ///< Weights published each second, beyond the time that their bytes take.
  double offload;      ///< Over the host link, in both directions at once.
  double row_traffic;  ///< Norms, routing and so on: bytes a pass, token, layer and hidden unit.
  double layer_delay;  ///< What a layer costs in a sampler's step beyond its bytes and FLOPs.
  double host_delay;   ///< The host's part of a sampler's step.
};

/// `halfbyte bench rollout` and `halfbyte bench train`, on an H100 80GB in Qwen3-30B-A3B's shape.
inline constexpr Rates kH100Rates{.copy = 3.01e12,
                                  .kv = 2.73e12,
                                  .stream = 2.7e12,
                                  .forward = 600e12,
                                  .backward = 450e12,
                                  .attention_forward = 430e12,
                                  .attention_backward = 400e12,
                                  .quantize = 340e9,
                                  .offload = 35e9,
                                  .row_traffic = 135,
                                  .layer_delay = 24e-6,
                                  .host_delay = 0.12e-3};

/// What quantization does to a model. A KL is from BF16, in nats a token.
struct Errors {
  double plain_kl;          ///< NVFP4 in every MLP.
  double four_over_six_kl;  ///< The same with 4/6...
  double last_kept_kl;      ///< ...and with the last 15% of layers in BF16.
  double mxfp8_kl;          ///< With those layers in BF16.
};

/// `halfbyte audit`, on Granite-3.1-1B-A400M-Instruct.
inline constexpr Errors kAudited{
    .plain_kl = 0.086, .four_over_six_kl = 0.074, .last_kept_kl = 0.066, .mxfp8_kl = 0.010};

/// The KLs of `--recipe auto`'s three candidates, on the same model.
struct Candidates {
  double plain_kl = 0.060;
  double calibrated_kl = 0.049;
  double calibrated_a16_kl = 0.011;
};

/// The mean training reward that a run loses.
struct Losses {
  double per_kl;
  double per_kl_backward;  ///< More, where the backward pass is not the dequantized one.
  double per_staleness;    ///< For each step of mean staleness.
};

/// By bench/stability/fit.py, from that model's runs on GSM8K.
inline constexpr Losses kLosses{.per_kl = 1.39, .per_kl_backward = 0.058, .per_staleness = 0.0181};

}  // namespace halfbyte::simulator
