#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/batch.h"
#include "halfbyte/rollout.h"

namespace halfbyte {

using Page = std::int32_t;

/// Names the whole run of tokens from a sequence's start to a page's end; 0 is the empty run.
using PrefixId = std::uint64_t;

/// Counts the holders of each KV page, and remembers full pages by their tokens. It never touches a tensor.
/// A page that nobody holds keeps its contents until its room is needed, the least recently used going first.
/// A second one does the same for states, each of which it remembers by a whole prefix.
class PagePool {
 public:
  using PageTokens = std::span<const Token, kPageTokens>;

  struct Hit {
    Page page;
    PrefixId prefix;
  };

  explicit PagePool(int pages = 0);

  int size() const { return static_cast<int>(pages_.size()); }
  int available() const { return static_cast<int>(empty_.size() + idle_.size()); }
  bool has_empty() const { return !empty_.empty(); }
  bool is_remembered(Page page) const { return pages_[page].key != nullptr; }
  int holders(Page page) const { return pages_[page].holders; }

  /// Needs `available() > 0`.
  Page acquire();
  void share(Page page);
  void release(Page page);

  std::optional<Hit> find(PrefixId before, PageTokens tokens) const;
  /// Offers a full page to later `find`s, and returns the prefix that ends with it.
  PrefixId remember(Page page, PrefixId before, PageTokens tokens);
  /// A remembered page will not be found again.
  void forget(Page page);
  /// For new weights: nothing computed so far may be found again.
  void forget_all();

 private:
  struct Key {
    PrefixId before;
    std::array<Token, kPageTokens> tokens;

    bool operator==(const Key&) const = default;
  };

  struct KeyHash {
    std::size_t operator()(const Key& key) const;
  };

  struct State {
    int holders = 0;
    const Key* key = nullptr;  ///< Its entry in `cache_`, if it has one.
    std::list<Page>::iterator idle_place;
  };

  static Key make_key(PrefixId before, PageTokens tokens);

  std::vector<State> pages_;
  std::vector<Page> empty_;
  std::list<Page> idle_;  ///< Remembered but not held, oldest first.
  std::unordered_map<Key, Hit, KeyHash> cache_;
  PrefixId last_prefix_ = 0;
};

}  // namespace halfbyte
