#include "backend/cpu/staging.h"

#include <algorithm>

#include "core/check.h"

namespace halfbyte::cpu {
namespace {

Tensor column(std::vector<std::int32_t>& values) {
  return dense(values.data(), DType::kI32, std::ssize(values), 1);
}

}  // namespace

StagedBatch Staging::stage(const Batch& batch, const AttentionShape& shape) {
  batch_ = batch;
  positions_.clear();
  slots_.clear();
  pieces_.clear();
  families_.clear();
  Index pairs = 0;
  const int most = shape.kv_heads > 0 ? piece_tokens(shape) : 1;
  for (std::int32_t index = 0; index < std::ssize(batch.spans); ++index) {
    const Span& span = batch.spans[index];
    ensure(span.first_row == std::ssize(positions_), "stage: span ", index,
           " does not follow the one before");
    if (span.parent_row < 0) families_.push_back(index);
    for (std::int32_t position = span.start; position < span.start + span.rows; ++position) {
      positions_.push_back(position);
      slots_.push_back(slot_of(span, batch.pages.data(), position));
      pairs += position + 1 - shape.first_seen(position);
    }
    for (std::int32_t offset = 0; offset < span.rows; offset += most) {
      pieces_.push_back({index, offset, std::min(most, span.rows - offset)});
    }
  }
  ensure(positions_.size() == batch.tokens.size(), "stage: the spans cover ", positions_.size(), " of ",
         batch.tokens.size(), " rows");
  families_.push_back(static_cast<std::int32_t>(batch.spans.size()));
  schedule_ = {.spans = batch_.spans.data(),
               .pages = batch_.pages.data(),
               .pieces = pieces_.data(),
               .piece_count = std::ssize(pieces_),
               .families = families_.data(),
               .family_count = std::ssize(families_) - 1,
               .pairs = pairs};
  return {shape,          column(batch_.tokens),    column(positions_),
          column(slots_), column(batch_.head_rows), &schedule_};
}

}  // namespace halfbyte::cpu
