#pragma once

#include <vector>

#include "model/transformer.h"

namespace halfbyte {

/// A frozen, unquantized model that runs beside a scorer, batch by batch and chunk by chunk. The loss is
/// KL(student || teacher) over the whole vocabulary, at temperature 1. Where one head has more padding rows
/// than the other, those are left out.
class Teacher {
 public:
  /// BF16, or FP32 beside a student in FP32.
  static Model model_for(ModelConfig config, const Recipe& student);

  Teacher(Backend& backend, Model model)
      : backend_(backend), model_(std::move(model)), weights_(backend, model_, false) {}

  const Model& model() const { return model_; }
  void load(WeightSource& source) { weights_.load(source); }

  /// Makes room for the student's batches and chunks.
  void reserve(Index rows, Index head_rows);
  /// It stages the batch, so the student must stage its own afterwards.
  void run(const Batch& batch);
  /// The KL at `rows`, for which the student's `head_forward` has just run.
  std::vector<float> compare(const Pass& student, const HeadBuffers& head, const Tensor& rows);
  /// In place of the student's `head_backward`. It reads `d_log_prob` as the gradient of those KLs.
  void head_backward(const BackwardPass& student, const HeadBuffers& head, const Tensor& rows);

 private:
  Backend& backend_;
  Model model_;
  Weights weights_;
  Arena arena_;
  Activations activations_;
  HeadBuffers head_;
  Tensor kls_;
  KlDivergence latest_;
};

}  // namespace halfbyte
