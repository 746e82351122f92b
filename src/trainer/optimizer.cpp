#include "trainer/optimizer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

namespace halfbyte {
namespace {

constexpr Index kPieceElements = Index{1} << 24;

/// Room for FP32 values on their way into or out of 24 bits.
Tensor take_piece(Backend& backend, Arena& arena, Index rows, Index cols) {
  Tensor piece;
  arena.build(
      backend, [&](Arena& from) { piece = from.take("piece", DType::kF32, rows, cols); },
      "converting master weights", "free some memory");
  return piece;
}

}  // namespace

double scheduled_rate(const OptimizerSettings& settings, int step, int steps) {
  if (step < settings.warmup_steps) return settings.lr * (step + 1) / settings.warmup_steps;
  if (settings.decay == Decay::kNone) return settings.lr;
  const double progress = std::min(
      1.0, static_cast<double>(step - settings.warmup_steps) / std::max(1, steps - settings.warmup_steps));
  const double remaining =
      settings.decay == Decay::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return settings.lr * std::lerp(settings.final_lr_fraction, 1.0, remaining);
}

Optimizer::Optimizer(Backend& backend, const Model& model, Weights& weights,
                     const OptimizerSettings& settings, StateLayout layout, WeightSource& source,
                     Collective* peers, PhaseMemory* shared)
    : backend_(backend),
      model_(model),
      weights_(weights),
      settings_(settings),
      layout_(std::move(layout)),
      peers_(peers),
      shared_(shared) {
  constexpr const char* kMend = "close other programs, or set engine.device_memory_gib";
  const auto take_gradients = [&](Arena& arena) {
    gradients_ = Gradients(arena, model.parameters.all, layout_);
  };
  if (shared != nullptr) {
    gradient_arena_.place(shared->for_gradients(), take_gradients);
  } else {
    gradient_arena_.build(backend, take_gradients, "the gradients", kMend);
    backend.zero(gradient_arena_.data(), gradient_arena_.bytes());
  }
  Arena::build_pair(
      backend, device_, host_, [&](Arena& device, Arena& host) { lay_out(device, host); },
      "master weights and optimizer state", kMend);
  backend.zero(device_.data(), device_.bytes());
  for (ParameterId id = 0; id < model.parameters.size(); ++id) {
    gradients_.int8_sums[id].factors = states_[id].factors;
    if (holds(id)) load(id, source);
  }
  publish_all();
}

void Optimizer::lay_out(Arena& device, Arena& host) {
  states_.clear();
  for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
    const Parameter& parameter = model_.parameters[id];
    states_.emplace_back(device, layout_.is_on_host(id) ? host : device, parameter, layout_.kind,
                         layout_.leanness_of(parameter), layout_.owns(id));
  }
  sums_of_squares_ = device.take("sums_of_squares", DType::kF64, peers_ ? peers_->rank().count : 1, 1);
}

void Optimizer::load(ParameterId id, WeightSource& source) {
  const Parameter& parameter = model_.parameters[id];
  const Floats& master = states_[id].master;
  if (parameter.is_calibrated) model_.config.rounding->read(backend_, parameter, 0, states_[id].rounding);
  if (!master.low) return source.read(backend_, parameter, 0, master.values);
  const Index at_once =
      std::clamp<Index>(kPieceElements / (parameter.rows * parameter.cols), 1, parameter.experts);
  Arena arena;
  const Tensor piece = take_piece(backend_, arena, at_once * parameter.rows, parameter.cols);
  for (Index first = 0; first < parameter.experts; first += at_once) {
    const Index rows = std::min(at_once, parameter.experts - first) * parameter.rows;
    source.read(backend_, parameter, first, piece.top(rows));
    backend_.run(Convert{{piece.top(rows)}, master.slice(first * parameter.rows, rows)});
  }
}

void Optimizer::stream_masters(ParameterId id, const std::function<void(const Tensor&)>& sink) {
  if (const Parameter& parameter = model_.parameters[id]; !parameter.is_trainable) {
    Arena arena;
    const Tensor piece = take_piece(backend_, arena, parameter.rows, parameter.cols);
    for (Index expert = 0; expert < parameter.experts; ++expert) {
      weights_.read(id, expert, piece);
      sink(piece);
    }
    return;
  }
  const Floats& master = states_[id].master;
  if (!master.low && !peers_) return sink(master.values);
  const Tensor& whole = gradients_.tensors[id];
  Arena arena;
  const Tensor room =
      take_piece(backend_, arena, std::clamp<Index>(kPieceElements / whole.cols, 1, whole.rows), whole.cols);
  for (Index first = 0; first < whole.rows; first += room.rows) {
    const Tensor piece = room.top(std::min(room.rows, whole.rows - first));
    if (master.low) {
      backend_.run(Convert{master.slice(first, piece.rows), {piece}});
    } else if (master.values) {
      backend_.copy(piece.data, master.values.row<float>(first), piece.bytes());
    }
    if (peers_) peers_->broadcast(backend_, std::array{Owned{piece, layout_.owners[id]}});
    sink(piece);
  }
}

std::vector<Arena::Buffer> Optimizer::state() const {
  std::vector<Arena::Buffer> buffers;
  for (const ParameterState& state : states_) {
    std::ranges::copy(state.saved_masters, std::back_inserter(buffers));
    std::ranges::copy(state.saved_moments, std::back_inserter(buffers));
  }
  std::ranges::sort(buffers, {}, &Arena::Buffer::name);
  return buffers;
}

void Optimizer::show_gradient(ParameterId id, const std::function<void(const Tensor&)>& sink) {
  if (shared_ != nullptr) shared_->start_training();
  const Tensor& gradient = gradients_.tensors[id];
  const Int8Gradient& sum = gradients_.int8_sums[id];
  if (sum) backend_.run(WidenInt8{sum, gradient});
  sink(gradient);
  if (sum) backend_.zero(gradient.data, gradient.bytes());
}

void Optimizer::zero_gradient(ParameterId id) {
  for (const Tensor& tensor :
       {gradients_.tensors[id], gradients_.int8_sums[id].codes, gradients_.int8_sums[id].scales}) {
    if (tensor) backend_.zero(tensor.data, tensor.bytes());
  }
}

void Optimizer::sum_gradients() {
  if (!peers_) return;
  std::vector<Owned> gradients;
  for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
    if (gradients_.tensors[id]) gradients.push_back({gradients_.tensors[id], layout_.owners[id]});
  }
  peers_->reduce(backend_, gradients);
}

/// Every rank adds the same numbers in the same order, so all of them clip, or skip, alike.
double Optimizer::gradient_norm() {
  backend_.zero(sums_of_squares_.data, sums_of_squares_.bytes());
  for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
    if (!holds(id)) continue;
    show_gradient(id, [&](const Tensor& gradient) {
      backend_.run(SumSquares{gradient, sums_of_squares_.slice(layout_.rank, 1)});
    });
  }
  if (peers_) {
    std::vector<Owned> rows;
    for (int rank = 0; rank < sums_of_squares_.rows; ++rank)
      rows.push_back({sums_of_squares_.slice(rank, 1), rank});
    peers_->broadcast(backend_, rows);
  }
  std::vector<double> sums(sums_of_squares_.rows);
  download<double>(backend_, sums, sums_of_squares_.data);
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0));
}

double Optimizer::step(double learning_rate) {
  if (shared_ != nullptr) {
    shared_->start_training();
    shared_->set_has_gradient(false);
  }
  sum_gradients();
  const double norm = gradient_norm();
  if (!std::isfinite(norm)) {
    for (ParameterId id = 0; id < model_.parameters.size(); ++id) zero_gradient(id);
    return norm;
  }
  ++updates_;
  const auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(static_cast<float>(beta), static_cast<double>(updates_))));
  };
  const bool clips = settings_.clip_norm > 0 && norm > settings_.clip_norm;
  UpdateRule rule{.gradient_scale = clips ? static_cast<float>(settings_.clip_norm / norm) : 1.0F,
                  .learning_rate = static_cast<float>(learning_rate),
                  .beta1 = static_cast<float>(settings_.beta1),
                  .beta2 = static_cast<float>(settings_.beta2),
                  .epsilon = static_cast<float>(settings_.epsilon),
                  .first_correction = correction(settings_.beta1),
                  .second_correction = correction(settings_.beta2)};
  for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
    const bool decays = !model_.parameters[id].is_vector() && !is_quantized(model_.precision.format(id));
    rule.weight_decay = decays ? static_cast<float>(settings_.weight_decay) : 0.0F;
    if (holds(id)) {
      update(id, rule);
    } else {
      zero_gradient(id);
    }
  }
  share(weights_);
  return norm;
}

bool Optimizer::is_plain(ParameterId id) const {
  return !layout_.is_on_host(id) && layout_.leanness_of(model_.parameters[id]) == Leanness{};
}

void Optimizer::update(ParameterId id, const UpdateRule& rule) {
  const ParameterState& state = states_[id];
  const Tensor& gradient = gradients_.tensors[id];
  if (is_plain(id)) {
    backend_.run(Update{rule, state.master.values, gradient, state.first_moment, state.second_moment});
    weights_.publish(id, state.master.values, state.rounding);
    return;
  }
  if (const Int8Gradient& sum = gradients_.int8_sums[id]) backend_.run(WidenInt8{sum, gradient});
  if (state.factors.rows) backend_.run(UpdateFactors{rule, gradient, state.factors});
  backend_.run(LeanUpdate{rule, RandomKey(updates_).child(id), state.master, gradient, state.first_moment,
                          state.first_scales, state.second_moment, state.factors});
  weights_.publish(id, gradient, state.rounding);
  zero_gradient(id);
}

void Optimizer::publish_to(Weights& weights) {
  if (shared_ != nullptr) shared_->start_training();
  for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
    const ParameterState& state = states_[id];
    if (!holds(id)) continue;
    if (is_plain(id)) {
      weights.publish(id, state.master.values, state.rounding);
      continue;
    }
    backend_.run(Convert{state.master, {gradients_.tensors[id]}});
    weights.publish(id, gradients_.tensors[id], state.rounding);
    backend_.zero(gradients_.tensors[id].data, gradients_.tensors[id].bytes());
  }
  share(weights);
}

/// So each weight is quantized once, by its owner, and the others get its very bytes.
void Optimizer::share(const Weights& weights) {
  if (!peers_) return;
  std::vector<Owned> published;
  for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
    if (!model_.parameters[id].is_trainable) continue;
    for (const Tensor& tensor : weights.storage(id, true)) published.push_back({tensor, layout_.owners[id]});
  }
  peers_->broadcast(backend_, published);
}

/// The factors' means are not saved. Factors that take in nothing get them back, bit for bit.
void Optimizer::set_updates(Index updates) {
  updates_ = updates;
  if (shared_ != nullptr) shared_->start_training();
  for (ParameterId id = 0; id < model_.parameters.size(); ++id) {
    if (gradients_.int8_sums[id])
      backend_.run(UpdateFactors{{.beta2 = 1}, gradients_.tensors[id], states_[id].factors});
  }
}

void Optimizer::restart() {
  if (updates_ == 0) return;
  for (const ParameterState& state : states_) {
    for (const auto& [name, tensor] : state.saved_moments) backend_.zero(tensor.data, tensor.bytes());
  }
  set_updates(0);
}

}  // namespace halfbyte
