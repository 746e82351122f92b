#pragma once

// Where low-rank adapters go, and how they start. LoRA is by Hu et al.

#include <vector>

#include "model/weights.h"

namespace halfbyte {

/// One for each module that `settings` names. Routed experts have one for gate and up together, as in PEFT.
std::vector<AdapterSpec> new_adapters(const ModelConfig& config, const LoraSettings& settings);

/// Adapters that change nothing yet: B is zero, and A has the variance that PEFT gives it.
class NewAdapters : public WeightSource {
 public:
  NewAdapters(const ParameterTable& table, std::uint64_t seed) : table_(table), key_(seed) {}

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override;

 private:
  const ParameterTable& table_;
  RandomKey key_;
};

/// A base from one source, and its adapters from another.
class AdaptedWeights : public WeightSource {
 public:
  AdaptedWeights(std::unique_ptr<WeightSource> base, std::unique_ptr<WeightSource> adapters)
      : base_(std::move(base)), adapters_(std::move(adapters)) {}

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override {
    (parameter.role == Role::kAdapter ? adapters_ : base_)->read(backend, parameter, first, out);
  }

  bool read_codes(Backend& backend, const Parameter& parameter, const Matrix& out) override {
    return base_->read_codes(backend, parameter, out);
  }

 private:
  std::unique_ptr<WeightSource> base_;
  std::unique_ptr<WeightSource> adapters_;
};

}  // namespace halfbyte
