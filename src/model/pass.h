#pragma once

#include <functional>
#include <span>

#include "model/activations.h"
#include "model/weights.h"

namespace halfbyte {

/// Which rows of its input a linear reads, and which expert each row goes to. The default is a dense product.
struct RowMap {
  Tensor source{};
  Tensor offsets{};
};

/// Sees the plain input of the linear with this weight, and returns the plain input to use.
using InputFilter = std::function<Tensor(ParameterId weight, const Tensor& x)>;

/// One batch on its way through the model, and the two ops whose form the precision plan decides.
struct Pass {
  Backend& backend;
  const Model& model;
  const Weights& weights;
  const Activations& activations;
  StagedBatch batch;
  const InputFilter* filter = nullptr;  ///< Optional: for calibration, and for imitating other engines.
  bool has_drafts = false;              ///< Whether any span has drafted rows.
  bool is_recomputing = false;          ///< Then only what backward reads and has not kept is computed.

  Index tokens() const { return batch.tokens.rows; }

  /// Cuts an input to `rows` and `cols`, leaving its quantized form out unless one of `readers` wants it.
  LinearInput fit(const LinearInput& input, Index rows, Index cols,
                  std::initializer_list<LinearIds> readers) const;

  /// Runs an op that can quantize its own output, and quantizes afterwards where that cannot be fused.
  template <typename Op>
  void produce(Op op, const LinearInput& output) const {
    const bool fused = output.quantized.quantizer.scope == Scope::kRow;
    op.y = output.plain;
    if (fused) op.quantized = output.quantized;
    backend.run(op);
    if (!fused) quantize(output);
  }

  void quantize(const LinearInput& input) const;
  /// sum = residual + branch; output = norm(sum). `reader` is the weight that multiplies it next.
  void add_norm(const Tensor& residual, const Branch& branch, const Tensor& sum, ParameterId weight,
                const LinearInput& output, ParameterId reader = kAbsent) const;
  void linear(const LinearIds& ids, const LinearInput& x, const Tensor& y, const RowMap& map = {}) const;
  /// What a dense block adds to the residual stream: its `output`, through `norm` if there is one.
  Branch branch(const LayerSpec& layer, const Tensor& output, ParameterId norm) const;
};

/// A pass on its way back.
struct BackwardPass : Pass {
  std::span<const Tensor> parameter_gradients;  ///< By ParameterId.
  const LayerGradients& d;
  Tensor d_residual;     ///< The gradient of the residual stream, which each block adds to.
  Tensor d_normed;       ///< The gradient of the latest norm's output.
  RandomKey rounding{};  ///< For gradients that accumulate in BF16 or INT8.
  /// Optional, by ParameterId: where a weight's gradient is summed instead.
  std::span<const Int8Gradient> int8_sums{};

  Tensor gradient(ParameterId id) const { return id == kAbsent ? Tensor{} : parameter_gradients[id]; }

  /// The gradient of a dense block's output.
  Tensor d_branch(const LayerSpec& layer, const Tensor& output = {}, ParameterId norm = kAbsent) const;
  /// Adds to `d_residual`, or to `d_sum` if that is given.
  void norm_backward(Branch d_y, const Tensor& sum, ParameterId weight, const Tensor& d_sum = {}) const;
  void linear_backward(const LinearIds& ids, const LinearInput& x, const Tensor& d_y, const Tensor& d_x,
                       const RowMap& map = {}, bool add_to_x = false) const;
};

/// The top left corner of a buffer that is sized for the largest of its uses.
inline Tensor corner(Tensor tensor, Index rows, Index cols) {
  tensor.rows = rows;
  tensor.cols = cols;
  return tensor;
}

}  // namespace halfbyte
