#include "tools/simulator/costs.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "tools/simulator/cards.h"

namespace halfbyte::simulator {
namespace {

/// FLOPs, over those of forward. Attention's backward computes the scores again.
constexpr double kAttentionBackward = 2.5;

/// Sums over the parameter table. FLOPs are a token's, in a forward pass.
struct Totals {
  Totals(const Model& model, const Card& card, const StateLayout& state, int trainers) {
    const int shares = state.owners.empty() ? 1 : trainers;  // The first trainer's stands for each.
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      const Parameter& parameter = model.parameters[id];
      const StateBytes own = measure_state(parameter, state);
      (id != model.parameters.embedding || model.parameters.is_multiplied(id) ? gradient_bytes
                                                                              : table_gradient_bytes) +=
          static_cast<double>(own.gradient);
      (state.is_on_host(id) ? offloaded_bytes : state_bytes) +=
          state.owns(id) ? static_cast<double>(own.bulk * shares) : 0;
      if (!parameter.is_vector()) add_matrix(model, id, card);
    }
  }

  void add_matrix(const Model& model, ParameterId id, const Card& card) {
    const Parameter& parameter = model.parameters[id];
    const Format format = model.precision.format(id);
    const Matrix matrix{format, parameter.experts, parameter.rows, parameter.cols};
    const auto bytes =
        static_cast<double>(parameter.role == Role::kAdapter ? parameter.size() * size_of(DType::kBf16)
                                                             : matrix.experts * matrix.expert_bytes());
    if (parameter.is_trainable) {
      weights += static_cast<double>(parameter.size());
      quantized_weights += is_quantized(format) ? static_cast<double>(parameter.size()) : 0;
      weight_bytes += bytes;
    }
    if (!model.parameters.is_multiplied(id) && parameter.role != Role::kAdapter) return;

    const bool is_routed = parameter.experts > 1;
    (is_routed ? expert_bytes : dense_bytes) += bytes;
    const double flops = 2 * static_cast<double>(parameter.rows * parameter.cols) * parameter.active_experts;
    if (is_routed) miss = 1 - parameter.share_read(1);
    if (parameter.layer < 0) head_flops += flops;
    // Backward multiplies for the input's gradient and, unless it is frozen, for the weight's.
    (parameter.layer < 0 ? head_backward_flops : layer_backward_flops) +=
        flops * (parameter.is_trainable ? 2 : 1);
    if (parameter.layer < 0) return;
    layer_flops_as_bf16 += flops / (model.precision.quantizes_input(id) ? card.gain(format) : 1);
  }

  double weights = 0;  ///< Those that train, as for the next two.
  double quantized_weights = 0;
  double weight_bytes = 0;
  double dense_bytes = 0;  ///< What every step reads.
  double expert_bytes = 0;
  double miss = 0;  ///< The chance that a token leaves out a given expert.
  double head_flops = 0;
  double head_backward_flops = 0;
  double layer_backward_flops = 0;
  double layer_flops_as_bf16 = 0;  ///< The BF16 FLOPs that would take as long.
  double gradient_bytes = 0;
  double table_gradient_bytes = 0;  ///< The embedding's, of which a micro-batch touches only a few rows.
  double state_bytes = 0;
  double offloaded_bytes = 0;
};

}  // namespace

Costs::Costs(const Scenario& scenario, const Model& model, const Placement& placement)
    : prompt_tokens_(scenario.setup.prompt_tokens),
      prefill_tokens_(placement.prefill_tokens),
      micro_batch_tokens_(placement.micro_batch_tokens),
      trainers_(scenario.setup.trainers) {
  const ModelConfig& config = model.config;
  const Card& card = Card::named(scenario.setup.card);
  const Rates rates = card.rates();
  const Totals totals(model, card, placement.state, trainers_);
  const double layers = config.depth();
  const double row_traffic = layers * config.hidden * rates.row_traffic / rates.copy;
  // A window's costs stop growing with the context. They are taken as linear up to the middle of a response.
  const double context = scenario.setup.prompt_tokens + scenario.settings.sampling.max_tokens / 2.0;
  const double pair_flops = 4 * config.attention_work(context) / context;
  const double state_traffic = model.cache.traffic(0);
  const double forward_head = totals.head_flops / rates.forward;

  miss_ = totals.miss;
  read_dense_ = rates.host_delay + layers * rates.layer_delay + totals.dense_bytes / rates.copy;
  read_experts_ = totals.expert_bytes / rates.copy;
  forward_row_ = totals.layer_flops_as_bf16 / rates.forward + row_traffic;
  forward_pair_ = pair_flops / rates.attention_forward;
  context_token_ = (model.cache.traffic(context) - state_traffic) / context / rates.kv;
  for (int batch = 0; batch <= scenario.settings.engine.max_sequences; ++batch) {
    decode_.push_back(read_weights(batch) + batch * (forward_row_ + forward_head + state_traffic / rates.kv));
  }

  // Later updates of a batch need its old log-probs, and a KL term needs the reference's.
  const Algorithm& algorithm = scenario.settings.algorithm;
  const double updates = algorithm.updates_per_batch;
  const double scorings = 1 + (updates - 1) / updates + (algorithm.kl_beta > 0 || algorithm.log_kl ? 1 : 0);
  const auto share_below = [&](Keep keep) {
    const auto is_below = [&](int layer) {
      return placement.activations.keep_of(layer, config.depth()) < keep;
    };
    return static_cast<double>(std::ranges::count_if(std::views::iota(0, config.depth()), is_below)) / layers;
  };
  const double recomputed = share_below(Keep::kOutputs);
  const double rebuilt = share_below(Keep::kEverything) - recomputed;
  train_row_ = (scorings + recomputed) * forward_row_ + totals.layer_backward_flops / rates.backward +
               (1 + rebuilt) * row_traffic;
  train_target_ = scorings * forward_head + totals.head_backward_flops / rates.backward;
  train_pair_ = (scorings + share_below(Keep::kAttention)) * forward_pair_ +
                kAttentionBackward * pair_flops / rates.attention_backward;

  const double link = scenario.setup.link_gbps > 0 ? scenario.setup.link_gbps * 1e9 : card.link;
  const double remote = (1 - 1.0 / trainers_) / link;  // For each byte that the trainers share out.
  const double summing = totals.gradient_bytes * remote;
  micro_batch_ = 2 * totals.gradient_bytes / rates.copy + (placement.shards_gradients ? summing : 0) +
                 2 * static_cast<double>(placement.sharded_weight_bytes) * remote;

  // The gradient is read for its norm, read again and zeroed. Publishing reads BF16 values.
  const double streamed = 3 * (totals.gradient_bytes + totals.table_gradient_bytes) + 2 * totals.state_bytes +
                          2 * totals.weights + totals.weight_bytes;
  const double alone = streamed / rates.stream + totals.offloaded_bytes / rates.offload +
                       totals.quantized_weights / rates.quantize;
  update_ = updates *
            (alone / trainers_ + totals.weight_bytes * remote + (placement.shards_gradients ? 0 : summing));
  if (!scenario.takes_turns()) {
    sync_ = totals.weight_bytes * (1 / link + 1 / rates.offload);  // They arrive in host memory.
  } else if (scenario.settings.rl.sync_every > 1) {
    sync_ = 2 * totals.weight_bytes / rates.copy;
  }
}

double Costs::read_weights(double rows) const {
  return read_dense_ + read_experts_ * (1 - std::pow(miss_, rows));
}

double Costs::prefill(int batch, double rows, double pairs) const {
  const double steps = std::ceil(rows / prefill_tokens_);
  return steps * read_weights(batch + rows / steps) - read_weights(batch) + rows * forward_row_ +
         pairs * forward_pair_;
}

double Costs::gradient(std::span<const int> lengths, int group) const {
  const double prompt = prompt_tokens_;
  double seconds = 0;
  double micro_batches = 0;
  double room = 0;
  for (int index = 0; index < std::ssize(lengths); ++index) {
    const double length = lengths[index];
    // As in `pack`: a group's prompt is computed once in each micro-batch that the group reaches into.
    const bool has_prompt = index % group == 0 || length - 1 > room;
    const double rows = length - 1 + (has_prompt ? prompt : 0);
    if (rows > room) {
      ++micro_batches;
      room = micro_batch_tokens_;
    }
    room -= rows;
    const double pairs = length * (prompt + length / 2) + (has_prompt ? prompt * prompt / 2 : 0);
    seconds += rows * train_row_ + length * train_target_ + pairs * train_pair_;
  }
  const double rounds = std::ceil(micro_batches / trainers_);
  return rounds * (seconds / micro_batches + micro_batch_);
}

}  // namespace halfbyte::simulator
