#pragma once

// Where low-rank adapters go, and how they start. LoRA is by Hu et al.

#include <vector>

#include "core/thread_pool.h"
#include "model/weights.h"

namespace halfbyte {

inline constexpr int kMostRank = 1024;

/// The one of which `factor` is A or B.
const Adapter& adapter_with(const ParameterTable& table, const Parameter& factor);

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

/// A base with its adapters added in, as a whole model.
class MergedWeights : public WeightSource {
 public:
  /// `factors` are those of `adapted`.
  MergedWeights(std::unique_ptr<const Model> adapted, std::unique_ptr<WeightSource> base,
                std::unique_ptr<WeightSource> factors);

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override;
  bool read_codes(Backend& backend, const Parameter& parameter, const Matrix& out) override;

 private:
  std::span<const Adapter> adapters_of(const Parameter& parameter) const;
  /// As a forward pass would read them.
  std::vector<float> read_factor(Backend& backend, ParameterId id, Index first, Index count);

  std::unique_ptr<const Model> adapted_;
  std::unique_ptr<WeightSource> base_;
  std::unique_ptr<WeightSource> factors_;
  ThreadPool threads_;
};

}  // namespace halfbyte
