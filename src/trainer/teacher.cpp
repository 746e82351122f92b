#include "trainer/teacher.h"

#include <algorithm>

#include "core/check.h"

namespace halfbyte {

Model Teacher::model_for(ModelConfig config, const Recipe& student) {
  return {std::move(config), Recipe::named(student.format == Format::kFp32 ? "fp32" : "bf16")};
}

void Teacher::reserve(Index rows, Index head_rows) {
  if (kls_ && rows <= activations_.sizes.rows && head_rows <= kls_.rows) return;
  kls_ = {};
  Tensor kls;
  const auto layout = [&](Arena& arena) {
    activations_ = Activations(arena, model_, {.rows = rows});
    head_ = HeadBuffers(arena, model_, head_rows, false);
    kls = arena.take("head.kl", DType::kF32, head_rows, 1);
  };
  arena_.build(backend_, layout, concat("the teacher's batch of ", rows, " tokens"),
               "lower the length limit or engine.micro_batch_tokens");
  kls_ = kls;
}

void Teacher::run(const Batch& batch) {
  model_.config.check_tokens(batch.tokens, "the teacher's input");
  forward({backend_, model_, weights_, activations_, backend_.stage(batch, model_.config.attention_shape())});
}

std::vector<float> Teacher::compare(const Pass& student, const HeadBuffers& head, const Tensor& rows) {
  const std::vector<HeadQuery> queries(rows.rows, {.target = 0});  // Only the normalizers are wanted.
  upload<HeadQuery>(backend_, head_.queries, queries);
  head_forward({backend_, model_, weights_, activations_, student.batch}, head_, rows,
               model_.config.vocabulary);
  const Index shared = std::min(head.logits.cols, head_.logits.cols);
  latest_ = {corner(head.logits, rows.rows, shared), head.results, corner(head_.logits, rows.rows, shared),
             head_.results, kls_.top(rows.rows)};
  backend_.run(latest_);
  std::vector<float> kls(rows.rows);
  download<float>(backend_, kls, kls_.data);
  return kls;
}

void Teacher::head_backward(const BackwardPass& student, const HeadBuffers& head, const Tensor& rows) {
  const Tensor d_logits = head.d_logits.top(rows.rows);
  const Index shared = latest_.p_logits.cols;
  if (shared < d_logits.cols) backend_.zero(d_logits.data, d_logits.bytes());
  backend_.run(
      KlBackward{latest_, head.d_log_prob.top(d_logits.rows), corner(d_logits, d_logits.rows, shared)});
  head_logits_backward(student, head, rows);
}

}  // namespace halfbyte
