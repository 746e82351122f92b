#pragma once

#include <cstdint>
#include <vector>

#include "backend/batch.h"

namespace halfbyte::cpu {

/// What `StagedBatch::schedule` points to.
struct AttentionSchedule {
  /// Consecutive rows of one span, whose queries read the keys together.
  struct Piece {
    std::int32_t span;
    std::int32_t offset;
    std::int32_t rows;
  };

  const Span* spans = nullptr;
  const std::int32_t* pages = nullptr;
  const Piece* pieces = nullptr;
  Index piece_count = 0;
  /// Family f is spans [families[f], families[f + 1]): one with no parent, then its children.
  const std::int32_t* families = nullptr;
  Index family_count = 0;
  Index pairs = 0;  ///< Of a query and a key that it sees, for one head.
};

HB_INLINE const AttentionSchedule& schedule_of(const StagedBatch& batch) {
  return *static_cast<const AttentionSchedule*>(batch.schedule);
}

/// The tokens in a piece: enough to repay fetching the keys, and few enough that their scores stay in cache.
HB_INLINE int piece_tokens(const AttentionShape& shape) {
  const int tokens = 96 / (shape.heads / shape.kv_heads);
  return tokens < 1 ? 1 : tokens > 32 ? 32 : tokens;
}

/// Owns the memory behind the latest `StagedBatch`.
class Staging {
 public:
  StagedBatch stage(const Batch& batch, const AttentionShape& shape);

 private:
  Batch batch_;
  std::vector<std::int32_t> positions_;
  std::vector<std::int32_t> slots_;
  std::vector<AttentionSchedule::Piece> pieces_;
  std::vector<std::int32_t> families_;
  AttentionSchedule schedule_;
};

}  // namespace halfbyte::cpu
