#pragma once

#include "support/devices.h"

namespace halfbyte::test {

/// Random queries, keys and values, [positions, qkv_width], with scores far enough apart that each key
/// counts.
Values random_qkv(Index positions, const AttentionShape& shape, std::uint64_t seed);

std::string name_of(const AttentionShape& shape);

/// Builds a batch span by span, and attends over it with no rotation.
class AttentionCase {
 public:
  AttentionCase(Device& device, const AttentionShape& shape, DType dtype, Index slots,
                const Values& sinks = {});

  /// Each adds positions [start, start + rows) of `sequence`, and returns their first row.
  int add_packed(const Values& sequence, int start, int rows, int parent_row = -1);
  int add_paged(const Values& sequence, int start, int rows, const Indices& pages);

  /// Stores the keys and values of the spans so far, and returns their outputs. The next span starts a new
  /// batch over the same store.
  Values run(DType output = DType::kF32);

  /// The last `run`'s op.
  const Attention& op() const { return op_; }

 private:
  int add(const Values& sequence, Span span);

  Device& device_;
  AttentionShape shape_;
  Batch batch_;
  Values qkv_;
  Attention op_;
};

/// An attention output's tolerance. A GPU rounds the probabilities to BF16.
Tolerance attention_tolerance(const Device& device, DType output);

}  // namespace halfbyte::test
