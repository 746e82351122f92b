#include "support/attention_case.h"

namespace halfbyte::test {

Values random_qkv(Index positions, const AttentionShape& shape, std::uint64_t seed) {
  Values qkv = normal(positions, shape.qkv_width(), seed);
  qkv.paste(0, 0, qkv.columns(0, shape.query_width()) * 2);
  return qkv;
}

std::string name_of(const AttentionShape& shape) {
  return concat("heads ", shape.heads, "/", shape.kv_heads, " of ", shape.head_dim, ", window ",
                shape.window);
}

AttentionCase::AttentionCase(Device& device, const AttentionShape& shape, DType dtype, Index slots,
                             const Values& sinks)
    : device_(device),
      shape_(shape),
      qkv_(0, shape.qkv_width()),
      op_{.kv = device.kv_store(dtype, slots, shape),
          .sinks = sinks.rows > 0 ? device.table(DType::kF32, sinks) : Tensor{}} {}

int AttentionCase::add_packed(const Values& sequence, int start, int rows, int parent_row) {
  return add(sequence, {.rows = rows, .start = start, .parent_row = parent_row});
}

int AttentionCase::add_paged(const Values& sequence, int start, int rows, const Indices& pages) {
  const auto table = static_cast<std::int32_t>(batch_.pages.size());
  batch_.pages.insert(batch_.pages.end(), pages.begin(), pages.begin() + ceil_div(start + rows, kPageTokens));
  return add(sequence, {.rows = rows, .start = start, .page_table = table});
}

int AttentionCase::add(const Values& sequence, Span span) {
  span.first_row = static_cast<std::int32_t>(qkv_.rows);
  qkv_.rows += span.rows;
  qkv_.data.resize(qkv_.rows * qkv_.cols);
  qkv_.paste(span.first_row, 0, sequence.slice(span.start, span.rows));
  batch_.tokens.resize(qkv_.rows);
  batch_.spans.push_back(span);
  return span.first_row;
}

Values AttentionCase::run(DType output) {
  const Index rows = qkv_.rows;
  Values rotary(rows, shape_.head_dim);
  rotary.paste(0, 0, Values(rows, shape_.head_dim / 2, 1));
  op_.batch = device_.backend().stage(batch_, shape_).for_layer(shape_);
  op_.queries = device_.activation(op_.kv.dtype, rows, shape_.query_width());
  op_.y = device_.activation(output, rows, shape_.query_width());
  op_.log_sum = batch_.pages.empty() ? device_.table(DType::kF32, rows, shape_.heads) : Tensor{};
  device_.run(RotateAndStore{.batch = op_.batch,
                             .qkv = device_.activation(op_.kv.dtype, qkv_),
                             .rotary = device_.activation(DType::kF32, rotary),
                             .queries = op_.queries,
                             .kv = op_.kv});
  device_.run(op_);
  batch_.clear();
  qkv_ = Values(0, qkv_.cols);
  return device_.read(op_.y);
}

Tolerance attention_tolerance(const Device& device, DType output) {
  return stored_as(output, device.is_gpu() ? 2e-2 : 5e-5);
}

}  // namespace halfbyte::test
