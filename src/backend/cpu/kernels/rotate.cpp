#include "backend/cpu/kernels/ops.h"

namespace halfbyte::cpu::HB_FAMILY {
namespace {

/// Turns each pair of a head by its angle: forward for a `direction` of 1, and back for -1.
HB_INLINE void turn(float* head, const float* factors, Index half, float direction) {
#pragma GCC ivdep
  for (Index i = 0; i < half; ++i) {
    const float cosine = factors[i];
    const float sine = factors[half + i] * direction;
    const float low = head[i];
    const float high = head[half + i];
    head[i] = low * cosine - high * sine;
    head[half + i] = high * cosine + low * sine;
  }
}

/// Writes one head's key or value, which it may change, to its slot.
void store_head(const KvStore& kv, const Tensor& slots, Index slot, float* x) {
  for (Index first = 0; kv.is_int8 && first < kv.head_dim; first += int8::kBlock) {
    float* block = x + first;
    std::uint32_t largest = 0;  // Magnitudes are ordered as their bits are, with NaN last.
    for (int i = 0; i < int8::kBlock; ++i)
      largest = static_cast<std::uint32_t>(greater(largest, to_bits(magnitude(block[i]))));
    const std::uint32_t scale = int8::scale_byte(from_bits(largest));
    if (kv.dtype == DType::kU8) {
      for (int i = 0; i < int8::kBlock; ++i)
        slots.row<std::int8_t>(slot)[first + i] = static_cast<std::int8_t>(int8::encode(block[i], scale));
      slots.row<std::uint8_t>(slot)[kv.head_dim + first / int8::kBlock] = static_cast<std::uint8_t>(scale);
    } else {
      for (int i = 0; i < int8::kBlock; ++i) block[i] = int8::decode(int8::encode(block[i], scale), scale);
    }
  }
  if (kv.dtype != DType::kU8) write_row(slots, slot, x);
}

/// The query and key norms' weights, as padded rows.
struct HeadNorms {
  HeadNorms(const RotateAndStore& op, Scratch& scratch)
      : query(take_row(scratch, op.batch.shape.head_dim)), key(take_row(scratch, op.batch.shape.head_dim)) {
    if (!op.query_norm) return;
    read_norm(op.query_norm, op.norm_offset, query);
    read_norm(op.key_norm, op.norm_offset, key);
  }

  float* query;
  float* key;
};

}  // namespace

void run(Workers& workers, const RotateAndStore& op) {
  const AttentionShape& shape = op.batch.shape;
  const Index dim = shape.head_dim;
  workers.for_ranges(op.qkv.rows, shape.qkv_width(), [&](Index first, Index end, Scratch& scratch) {
    const HeadNorms norms(op, scratch);
    float* x = take_row(scratch, dim);
    for (Index token = first; token < end; ++token) {
      const auto read_rotated = [&](Index head, const float* norm) {
        read_row(columns(op.qkv, op.column_of(static_cast<int>(head)), dim), token, x);
        if (op.query_norm) normalize(x, norm, dim, op.epsilon);
        turn(x, op.rotary.row<float>(token), op.rotary.cols / 2, 1.0F);
      };
      for (Index head = 0; head < shape.heads; ++head) {
        read_rotated(head, norms.query);
        write_row(columns(op.queries, head * dim, dim), token, x);
      }
      const Index slot = index_at(op.batch.slots, token);
      for (Index head = 0; head < shape.kv_heads; ++head) {
        read_rotated(shape.heads + head, norms.key);
        store_head(op.kv, head_of(op.kv, op.kv.keys, head), slot, x);
        read_row(columns(op.qkv, op.column_of(shape.heads + shape.kv_heads) + head * dim, dim), token, x);
        store_head(op.kv, head_of(op.kv, op.kv.values, head), slot, x);
      }
    }
  });
}

void run(Workers& workers, const RotateBackward& op) {
  const RotateAndStore& forward = op.forward;
  const AttentionShape& shape = forward.batch.shape;
  const Index dim = shape.head_dim;
  const Tensor& result = forward.has_gates ? op.d_gated : op.d_qkv;
  const int heads = shape.heads + (forward.has_gates ? 2 : 1) * shape.kv_heads;  // In place, values stay.
  Scratch& shared = workers.fresh_scratch();
  const ChunkSums d_query_norms(shared, op.d_qkv.rows, dim);
  const ChunkSums d_key_norms(shared, op.d_qkv.rows, dim);
  workers.for_each(d_query_norms.chunks(), op.d_qkv.size(), [&](Index chunk, Scratch& scratch) {
    const HeadNorms norms(forward, scratch);
    float* x = take_row(scratch, dim);
    float* d = take_row(scratch, dim);
    float* d_query_norm = d_query_norms.start(chunk);
    float* d_key_norm = d_key_norms.start(chunk);
    const Index first = chunk * ChunkSums::kRows;
    for (Index token = first; token < lesser(op.d_qkv.rows, first + ChunkSums::kRows); ++token) {
      for (int head = 0; head < heads; ++head) {
        const bool is_value = head >= shape.heads + shape.kv_heads;
        read_row(columns(op.d_qkv, head * dim, dim), token, d);
        if (!is_value) turn(d, forward.rotary.row<float>(token), forward.rotary.cols / 2, -1.0F);
        if (forward.query_norm && !is_value) {
          const bool is_query = head < shape.heads;
          read_row(columns(forward.qkv, forward.column_of(head), dim), token, x);
          normalize_backward(x, is_query ? norms.query : norms.key, dim, forward.epsilon, d,
                             is_query ? d_query_norm : d_key_norm);
        }
        write_row(columns(result, forward.column_of(head), dim), token, d);
      }
    }
  });
  d_query_norms.add_to(op.d_query_norm);
  d_key_norms.add_to(op.d_key_norm);
}

}  // namespace halfbyte::cpu::HB_FAMILY
