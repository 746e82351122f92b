#pragma once

// What a sequence keeps between steps. Everything that sizes, lays out or prices the KV cache asks this.

#include <string>
#include <vector>

#include "backend/arena.h"

namespace halfbyte {

struct LayerCacheSpec {
  Index token_bytes() const { return Index{2} * kv_heads * store(true).row_bytes(); }

  /// Room for `slots` tokens, in whole pages. The trainer's, which are not `paged`, are always activations.
  KvStore take(Arena& arena, const std::string& name, Index slots, bool is_paged) const {
    KvStore kv = store(is_paged);
    kv.slots = round_up(slots, kPageTokens);
    const Index cols = kv_heads * kv.row_bytes() / size_of(kv.dtype);
    kv.keys = arena.take(name + ".keys", kv.dtype, kv.slots, cols).data;
    kv.values = arena.take(name + ".values", kv.dtype, kv.slots, cols).data;
    return kv;
  }

  KvStore store(bool is_paged) const {
    return {.dtype = is_paged && is_int8 ? DType::kU8 : dtype,
            .heads = kv_heads,
            .head_dim = head_dim,
            .is_int8 = is_int8};
  }

  DType dtype = DType::kBf16;  ///< The activations'.
  int kv_heads = 0;
  int head_dim = 0;
  bool is_int8 = false;
};

struct CacheSpec {
  Index token_bytes() const {
    Index bytes = 0;
    for (const LayerCacheSpec& layer : layers) bytes += layer.token_bytes();
    return bytes;
  }

  std::vector<LayerCacheSpec> layers;
};

}  // namespace halfbyte
