#include "cache/page_pool.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/random.h"

namespace halfbyte {

PagePool::PagePool(int pages) : pages_(pages), empty_(pages) { std::iota(empty_.rbegin(), empty_.rend(), 0); }

Page PagePool::acquire() {
  ensure(available() > 0, "no KV page is free");
  if (empty_.empty()) forget(idle_.front());
  const Page page = empty_.back();
  empty_.pop_back();
  pages_[page].holders = 1;
  return page;
}

void PagePool::share(Page page) {
  State& state = pages_[page];
  if (state.holders++ == 0) idle_.erase(state.idle_place);
}

void PagePool::release(Page page) {
  State& state = pages_[page];
  ensure(state.holders > 0, "KV page ", page, " was released twice");
  if (--state.holders > 0) return;
  if (state.key != nullptr) {
    state.idle_place = idle_.insert(idle_.end(), page);
  } else {
    empty_.push_back(page);
  }
}

std::optional<PagePool::Hit> PagePool::find(PrefixId before, PageTokens tokens) const {
  const auto found = cache_.find(make_key(before, tokens));
  return found == cache_.end() ? std::nullopt : std::optional(found->second);
}

PrefixId PagePool::remember(Page page, PrefixId before, PageTokens tokens) {
  const auto [entry, is_new] = cache_.try_emplace(make_key(before, tokens), Hit{page, ++last_prefix_});
  if (is_new) pages_[page].key = &entry->first;
  return entry->second.prefix;
}

void PagePool::forget(Page page) {
  State& state = pages_[page];
  cache_.erase(cache_.find(*state.key));
  state.key = nullptr;
  if (state.holders > 0) return;
  idle_.erase(state.idle_place);
  empty_.push_back(page);
}

void PagePool::forget_all() {
  for (const auto& [key, hit] : cache_) pages_[hit.page].key = nullptr;
  cache_.clear();
  empty_.insert(empty_.end(), idle_.begin(), idle_.end());
  idle_.clear();
}

PagePool::Key PagePool::make_key(PrefixId before, PageTokens tokens) {
  Key key{before, {}};
  std::ranges::copy(tokens, key.tokens.begin());
  return key;
}

std::size_t PagePool::KeyHash::operator()(const Key& key) const {
  RandomKey hash(key.before);
  for (const Token token : key.tokens) hash = hash.child(token);
  return hash.bits();
}

}  // namespace halfbyte
