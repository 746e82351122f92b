#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "cache/page_pool.h"
#include "core/random.h"
#include "halfbyte/settings.h"

namespace halfbyte {

class NgramIndex;

using SampleId = std::int64_t;

/// The context version of a token whose context the trainer will not reproduce.
inline constexpr Version kUncheckable = -1;

/// One sample on its way through the sampler.
struct Sequence {
  SampleId id = 0;
  RandomKey key{};  ///< The draw at a position is `key.child(position)`.
  SamplingSettings sampling{};
  Rollout rollout{};

  std::shared_ptr<NgramIndex> ngrams{};  ///< For drafts. The samples of a request share it.

  /// Samples of the same prompt, which wait for this one to compute it and then share its pages.
  std::list<Sequence> followers{};

  // The rest is a cache, which the scheduler may drop and rebuild from the tokens.
  std::vector<Page> pages{};
  Page state = -1;            ///< What it keeps besides them, after `computed` tokens; -1 for nothing.
  int fork = 0;               ///< Where it parts from a cached prefix that had no state; later ones may too.
  PrefixId latest_saved = 0;  ///< The prefix of the latest state that it left behind while decoding.
  int computed = 0;           ///< Leading tokens whose keys and values are in `pages`.
  int remembered = 0;         ///< Leading pages that have been offered to the prefix cache.
  PrefixId prefix = 0;        ///< Their tokens.
  Version context_version = 0;  ///< The oldest weights behind any of `pages`.
  int routed =
      0;  ///< Leading tokens whose routes in `pages` have been taken into the rollout, or held to it.
  bool is_rerouted = false;  ///< Whether one of those differs from the rollout's, which replay will force.

  int length() const { return static_cast<int>(rollout.tokens.size()); }
};

}  // namespace halfbyte
