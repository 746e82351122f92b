#pragma once

// What a sequence keeps between steps. Everything that sizes, lays out or prices the KV cache asks this.

#include <string>
#include <vector>

#include "backend/arena.h"

namespace halfbyte {

struct LayerCacheSpec {
  Index token_bytes() const { return 2 * size_of(dtype) * kv_heads * head_dim; }

  /// Room for `slots` tokens, in whole pages.
  KvStore take(Arena& arena, const std::string& name, Index slots) const {
    const Index padded = round_up(slots, kPageTokens);
    const auto part = [&](const char* suffix) {
      return arena.take(name + suffix, dtype, padded, Index{kv_heads} * head_dim).data;
    };
    return {part(".keys"), part(".values"), dtype, padded, kv_heads, head_dim};
  }

  DType dtype = DType::kBf16;
  int kv_heads = 0;
  int head_dim = 0;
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
