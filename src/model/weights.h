#pragma once

#include <optional>
#include <vector>

#include "backend/arena.h"
#include "halfbyte/rollout.h"
#include "model/model.h"

namespace halfbyte {

/// Where master weights come from: a checkpoint, or a random start.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  /// Fills `out`, dense F32 [count * rows, cols] in the back end's memory, with experts from `first` on.
  virtual void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) = 0;
  /// Fills all of `out` and returns true, if the source holds the parameter quantized in `out`'s format.
  virtual bool read_codes(Backend& /*backend*/, const Parameter& /*parameter*/, const Matrix& /*out*/) {
    return false;
  }
};

/// Room for one expert of a quantized matrix, in the checkpoint layout.
Encoded take_encoded(Arena& arena, const Matrix& matrix);

/// How random weights spread tokens over the experts.
enum class RandomRoutes : std::uint8_t {
  kPlain,    ///< Attention makes a sequence's tokens alike, so that each sequence favours a few experts.
  kUniform,  ///< The embedding outweighs every branch, so that each token goes its own way.
  kSkewed,   ///< The same, with router rows of falling size: 16 tokens that take 8 of 128 experts hit
             ///< about 48.
};

/// Norms start at 1, biases at 0, and matrices normal with the config's `initializer_range`.
class RandomWeights : public WeightSource {
 public:
  RandomWeights(const ModelConfig& config, std::uint64_t seed, RandomRoutes routes = RandomRoutes::kPlain)
      : key_(seed), deviation_(config.initializer_range), routes_(routes) {}

  void read(Backend& backend, const Parameter& parameter, Index first, const Tensor& out) override;

 private:
  float deviation_of(const Parameter& parameter) const;

  RandomKey key_;
  float deviation_;
  RandomRoutes routes_;
};

/// Whether weights of `model` can read a parameter where weights of `base` hold it.
bool can_borrow(const Model& model, const Model& base, ParameterId id);

/// The published weights: the only ones that a forward or backward pass reads.
class Weights {
 public:
  /// With `for_backward`, it also holds the BF16 copies that some backward modes need. With `only_layer`,
  /// which may be kNoLayer, it holds no other layer's.
  Weights(Backend& backend, const Model& model, bool for_backward, std::optional<int> only_layer = {});
  /// Reads `base`'s frozen parameters in place, where their formats agree. `base` must outlive it.
  Weights(Backend& backend, const Model& model, const Weights& base);

  /// Rounds, quantizes and packs experts from `first` on. Nothing else quantizes a weight. A calibrated
  /// parameter comes with the `rounding` of those experts.
  void publish(ParameterId id, const Tensor& master, const Rounding& rounding = {}, Index first = 0);
  /// Publishes everything, a few experts at a time, so that no second copy of the model is ever held.
  /// Codes that the source has ready are taken as they are.
  void load(WeightSource& source);
  /// The same in two halves, of which an optimizer can take over the second.
  void load_frozen(WeightSource& source) { load_if(source, false); }
  void load_trainable(WeightSource& source) { load_if(source, true); }
  /// `rounding` stands in for the model's own.
  void load(WeightSource& source, ParameterId id, const RoundingSource* rounding = nullptr);
  /// Puts the source's own codes, where it has any, in place of those that an optimizer published.
  void adopt_codes(WeightSource& source);
  /// Takes the version of other weights of the same model, and the values that both hold.
  void copy_from(const Weights& other);

  /// The bytes that publishing needs beside the weights.
  static Index measure_staging(const Model& model);

  /// The parameters that lie in its own memory.
  const std::vector<ParameterId>& held() const { return held_; }
  Version version() const { return version_; }
  void set_version(Version version) { version_ = version; }
  Index bytes() const { return arena_.bytes(); }

  const Matrix& matrix(ParameterId id) const { return views_[id].forward; }
  const Matrix& backward_matrix(ParameterId id) const {
    return views_[id].plain ? views_[id].plain : views_[id].forward;
  }
  /// Absent for kAbsent.
  Tensor vector(ParameterId id) const { return id == kAbsent ? Tensor{} : views_[id].vector; }
  /// An adapter's, as [experts * rank, width] in the activations' type.
  const Tensor& factor(ParameterId id) const { return views_[id].factor; }
  /// The bytes of a parameter, in the back end's layout: those that forward reads and, if asked, all others.
  std::vector<Tensor> storage(ParameterId id, bool for_backward) const;
  const Tensor& rotary_frequencies(std::size_t index) const { return rotary_frequencies_[index]; }
  /// Widens what is published to F32, as a `WeightSource` would.
  void read(ParameterId id, Index first, const Tensor& out) const;

 private:
  struct Views {
    Tensor vector;
    Tensor factor;
    Matrix forward;
    Matrix plain;
  };

  /// One expert on its way to a form that `Pack` does not make.
  struct Staging {
    Staging() = default;
    Staging(Arena& arena, const Model& model);

    Tensor values;  ///< BF16.
    Tensor codes;
    Tensor scales;
    Tensor outer;  ///< The decode scale, and then the largest magnitude.
  };

  void pack_squares(const Tensor& master, const Matrix& to);
  void pack_columns(const Tensor& master, Format format, const Matrix& to);
  Tensor rounded_expert(const Tensor& master, const Matrix& to, Index expert);
  void allocate(bool for_backward);
  void lay_out(Arena& arena, bool for_backward);
  void load_if(WeightSource& source, bool is_trainable);
  bool adopt_codes(WeightSource& source, ParameterId id);

  Backend& backend_;
  const Model& model_;
  Arena arena_;
  Arena staging_arena_;
  Staging staging_;
  std::vector<Views> views_;
  std::vector<ParameterId> held_;
  std::vector<Tensor> rotary_frequencies_;
  Version version_ = 0;
};

}  // namespace halfbyte
