#include "sampler/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/check.h"

namespace halfbyte {
namespace {

PagePool::PageTokens tokens_of_page(const Sequence& sequence, Index page) {
  return PagePool::PageTokens(sequence.rollout.tokens.data() + page * kPageTokens, kPageTokens);
}

int pages_for(const Sequence& sequence) { return ceil_div(sequence.length(), kPageTokens); }

/// The most of its tokens that a hit can spare: the last is always computed, for its logits.
int last_boundary(const Sequence& sequence) { return (sequence.length() - 1) / kPageTokens * kPageTokens; }

/// Those whose prompt is being computed. Each will then want a state of its own.
Index running_followers(const std::list<Sequence>& running) {
  Index count = 0;
  for (const Sequence& sequence : running) count += std::ssize(sequence.followers);
  return count;
}

/// A state's prefix says all that there is to say of it.
constexpr std::array<Token, kPageTokens> kNoTokens{};

}  // namespace

void Scheduler::reset(const Limits& limits) {
  while (!running_.empty()) preempt_youngest();
  limits_ = limits;
  pool_ = PagePool(limits.pages);
  states_ = PagePool(limits.states);
}

void Scheduler::set_version(Version version, bool recompute) {
  while (recompute && !running_.empty()) preempt_youngest();
  pool_.forget_all();
  states_.forget_all();
  version_ = version;
}

void Scheduler::add(Sequence sequence) {
  ensure(std::ssize(sequence.followers) <= kMaxFollowers, "a sequence has too many followers");
  active_ += 1 + static_cast<int>(sequence.followers.size());
  waiting_.push_back(std::move(sequence));
}

void Scheduler::add_first(Sequence sequence) {
  while (!admit(sequence)) {
    ensure(!running_.empty(), "a sequence is longer than the KV cache");
    preempt_youngest();
  }
  active_ += 1 + static_cast<int>(sequence.followers.size());
  running_.push_front(std::move(sequence));
}

void Scheduler::cancel(SampleId id) {
  for (std::list<Sequence>* queue : {&running_, &waiting_}) {
    for (auto sequence = queue->begin(); sequence != queue->end(); ++sequence) {
      active_ -=
          static_cast<int>(sequence->followers.remove_if([&](const Sequence& s) { return s.id == id; }));
      if (sequence->id != id) continue;
      --active_;
      if (sequence->followers.empty()) {
        release_pages(*sequence);
        queue->erase(sequence);
      } else {  // Nothing has been drawn yet, so a follower can take its place.
        sequence->id = sequence->followers.front().id;
        sequence->key = sequence->followers.front().key;
        sequence->sampling = sequence->followers.front().sampling;
        sequence->followers.pop_front();
      }
      return;
    }
  }
}

const Schedule& Scheduler::schedule() {
  schedule_.copies.clear();
  schedule_.state_copies.clear();
  schedule_.batch.clear();
  schedule_.drawing.clear();
  placed_.clear();
  auto next = running_.begin();
  for (; next != running_.end() && has_room(); ++next) {
    while (!make_writable(*next) || !make_state_writable(*next)) {
      const bool is_youngest = std::next(next) == running_.end();
      preempt_youngest();
      ++counters_.preemptions;
      if (is_youngest) return schedule_;
    }
    place(next);
  }
  while (next == running_.end() && !waiting_.empty() && has_room() && admit(waiting_.front())) {
    running_.splice(running_.end(), waiting_, waiting_.begin());
    ensure(make_state_writable(running_.back()), "a sequence was admitted without room for its state");
    place(std::prev(running_.end()));
  }
  return schedule_;
}

bool Scheduler::has_room() const {
  const Batch& batch = schedule_.batch;
  return std::ssize(batch.tokens) < limits_.rows &&
         std::max(std::ssize(batch.spans), std::ssize(batch.head_rows)) < limits_.sequences;
}

/// Gives the sequence a page of its own for its next position.
bool Scheduler::make_writable(Sequence& sequence) {
  const int index = sequence.computed / kPageTokens;
  const bool is_missing = index == std::ssize(sequence.pages);
  if (!is_missing && pool_.holders(sequence.pages[index]) == 1) return true;
  if (pool_.available() == 0) return false;
  const Page page = pool_.acquire();
  if (is_missing) {
    sequence.pages.push_back(page);
  } else {
    schedule_.copies.push_back({sequence.pages[index], page, sequence.computed % kPageTokens});
    pool_.release(std::exchange(sequence.pages[index], page));
  }
  return true;
}

/// Gives the sequence a state that no other holds or can find.
bool Scheduler::make_state_writable(Sequence& sequence) {
  const Page held = sequence.state;
  if (held < 0 || (states_.holders(held) == 1 && !states_.is_remembered(held))) return true;
  if (states_.available() == 0) {
    if (states_.holders(held) > 1) return false;
    states_.forget(held);
    return true;
  }
  sequence.state = states_.acquire();
  schedule_.state_copies.push_back({held, sequence.state});
  states_.release(held);
  return true;
}

/// Shares the longest cached prefix that the sequence can go on from. Returns the state at its end, or -1.
Page Scheduler::share_prefix(Sequence& sequence) {
  std::vector<PagePool::Hit> hits;
  while (limits_.prefix_cache && std::ssize(hits) * kPageTokens < last_boundary(sequence)) {
    const auto hit =
        pool_.find(hits.empty() ? 0 : hits.back().prefix, tokens_of_page(sequence, std::ssize(hits)));
    if (!hit) break;
    hits.push_back(*hit);
  }
  sequence.fork = static_cast<int>(hits.size()) * kPageTokens;
  std::optional<PagePool::Hit> state;
  while (limits_.states > 0 && !hits.empty() && !(state = states_.find(hits.back().prefix, kNoTokens)))
    hits.pop_back();
  for (const PagePool::Hit& hit : hits) {
    pool_.share(hit.page);
    sequence.pages.push_back(hit.page);
    sequence.prefix = hit.prefix;
    ++sequence.remembered;
  }
  return state ? state->page : -1;
}

/// Gives a waiting sequence pages for all its tokens, if that leaves the others some room to grow.
bool Scheduler::admit(Sequence& sequence) {
  const Index followers = running_.empty() ? 0 : std::ssize(sequence.followers);
  if (limits_.states > 0 && states_.available() <= followers + running_followers(running_)) return false;
  sequence.context_version = version_;
  const Page state = share_prefix(sequence);
  if (pool_.available() < pages_for(sequence) - sequence.remembered + std::ssize(running_) / 4 + followers) {
    release_pages(sequence);
    return false;
  }
  while (std::ssize(sequence.pages) < pages_for(sequence)) sequence.pages.push_back(pool_.acquire());
  if (state >= 0) states_.share(state);
  if (limits_.states > 0) sequence.state = state >= 0 ? state : states_.acquire();
  sequence.computed = sequence.remembered * kPageTokens;
  counters_.cached_tokens += sequence.computed;
  return true;
}

/// How far the sequence may get in one step. It stops where it is to leave a state behind.
int Scheduler::end_of_span(const Sequence& sequence) const {
  int end = sequence.length();
  if (limits_.span_rows > 0) end = std::min(end, sequence.computed + limits_.span_rows);
  if (limits_.states == 0 || !limits_.prefix_cache) return end;
  for (const int stop : {sequence.fork, last_boundary(sequence)}) {
    if (stop > sequence.computed) end = std::min(end, stop);
  }
  return end;
}

void Scheduler::place(Place sequence) {
  Batch& batch = schedule_.batch;
  const int first_row = static_cast<int>(batch.tokens.size());
  const int rows = std::min(end_of_span(*sequence) - sequence->computed, limits_.rows - first_row);
  const auto tokens = sequence->rollout.tokens.begin() + sequence->computed;
  batch.spans.push_back(
      {first_row, rows, sequence->computed, static_cast<int>(batch.pages.size()), -1, sequence->state});
  batch.tokens.insert(batch.tokens.end(), tokens, tokens + rows);
  batch.pages.insert(batch.pages.end(), sequence->pages.begin(), sequence->pages.end());
  for (int page = 0; limits_.ring_pages > 0 && page < std::ssize(sequence->pages); ++page)
    batch.window_pages.push_back(sequence->state * limits_.ring_pages + page % limits_.ring_pages);
  placed_.push_back(sequence);
  if (sequence->computed + rows < sequence->length()) return;
  schedule_.drawing.push_back(&*sequence);
  for (Sequence& follower : sequence->followers) schedule_.drawing.push_back(&follower);
  batch.head_rows.resize(schedule_.drawing.size(), first_row + rows - 1);
}

void Scheduler::add_drafts(std::span<const Tokens> drafts) {
  Batch& batch = schedule_.batch;
  batch.tokens.clear();
  schedule_.drawing.clear();
  for (std::size_t index = 0; index < drafts.size(); ++index) {
    Sequence& sequence = *placed_[index];
    const Tokens& draft = drafts[index];
    ensure(std::ssize(draft) <= draft_room(sequence), "a draft runs past its page");
    batch.spans[index].first_row = static_cast<int>(batch.tokens.size());
    batch.spans[index].drafted = static_cast<int>(draft.size());
    batch.spans[index].rows += batch.spans[index].drafted;
    batch.tokens.push_back(sequence.rollout.tokens.back());
    batch.tokens.insert(batch.tokens.end(), draft.begin(), draft.end());
    schedule_.drawing.resize(batch.tokens.size(), &sequence);
    counters_.drafted_tokens += std::ssize(draft);
  }
  batch.head_rows.resize(batch.tokens.size());
  std::iota(batch.head_rows.begin(), batch.head_rows.end(), 0);
}

void Scheduler::accept_draft(Sequence& sequence) {
  ++sequence.computed;
  ++counters_.accepted_tokens;
  remember_pages(sequence);
}

void Scheduler::advance() {
  for (std::size_t span = 0; span < placed_.size(); ++span) {
    Sequence& sequence = *placed_[span];
    sequence.computed = std::min(sequence.computed + schedule_.batch.spans[span].rows, sequence.length());
    remember_pages(sequence);
    if (sequence.computed < sequence.length()) continue;
    for (Sequence& follower : sequence.followers) {
      follower.pages = sequence.pages;
      follower.computed = sequence.computed;
      follower.remembered = sequence.remembered;
      follower.prefix = sequence.prefix;
      follower.context_version = sequence.context_version;
      for (const Page page : follower.pages) pool_.share(page);
      follower.state = sequence.state;
      if (follower.state >= 0) states_.share(follower.state);
    }
    running_.splice(std::next(placed_[span]), sequence.followers);
  }
  placed_.clear();
}

void Scheduler::remember_pages(Sequence& sequence) {
  if (!limits_.prefix_cache || sequence.context_version != version_) return;
  for (; sequence.remembered < sequence.computed / kPageTokens; ++sequence.remembered) {
    sequence.prefix = pool_.remember(sequence.pages[sequence.remembered], sequence.prefix,
                                     tokens_of_page(sequence, sequence.remembered));
  }
  if (sequence.state >= 0 && sequence.computed % kPageTokens == 0) remember_state(sequence);
}

void Scheduler::remember_state(Sequence& sequence) {
  if (sequence.computed < sequence.length()) {
    if (sequence.computed != sequence.fork && sequence.computed != last_boundary(sequence)) return;
  } else {
    const auto earlier = states_.find(std::exchange(sequence.latest_saved, 0), kNoTokens);
    if (earlier) states_.forget(earlier->page);
    if (!states_.has_empty() || states_.find(sequence.prefix, kNoTokens)) return;
    sequence.latest_saved = sequence.prefix;
  }
  states_.remember(sequence.state, sequence.prefix, kNoTokens);
}

void Scheduler::retire(const Sequence& sequence) {
  const auto place = std::ranges::find(running_, sequence.id, &Sequence::id);
  release_pages(*place);
  running_.erase(place);
  --active_;
}

void Scheduler::release_pages(Sequence& sequence) {
  // Last page first, so that the cache evicts a prefix from its end.
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pool_.release(sequence.pages.back());
  if (sequence.state >= 0) states_.release(std::exchange(sequence.state, -1));
  sequence.latest_saved = 0;
  sequence.computed = 0;
  sequence.remembered = 0;
  sequence.prefix = 0;
  sequence.routed = 0;
  sequence.is_rerouted = false;
}

void Scheduler::preempt_youngest() {
  release_pages(running_.back());
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
}

}  // namespace halfbyte
