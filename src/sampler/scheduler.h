#pragma once

#include <algorithm>
#include <list>
#include <vector>

#include "sampler/sequence.h"

namespace halfbyte {

struct StateCopy {
  Page from;
  Page to;
};

/// One step's work.
struct Schedule {
  std::vector<PageCopy> copies;         ///< To be made first, in order.
  std::vector<StateCopy> state_copies;  ///< Likewise.
  Batch batch;
  std::vector<Sequence*> drawing;  ///< The sequence that draws from each of the batch's head rows.

  /// Whether each row draws a token: nothing is being prefilled.
  bool is_decode() const {
    return batch.head_rows.size() == batch.tokens.size() &&
           std::ranges::adjacent_find(batch.head_rows) == batch.head_rows.end();
  }
};

/// Decides what each step computes, oldest sequence first, and who holds which pages. It never touches a
/// tensor. When pages run out the youngest sequence gives up its own, so the oldest always finishes.
///
/// If the model has states, a running sequence also holds one, which is shared and copied as a page is. A
/// prefix hit then needs the state at its end, so states are left behind at the last page boundary of a
/// prompt, where a prompt parts from earlier ones, and (while some are unused) at a response's latest
/// boundary.
class Scheduler {
 public:
  static constexpr int kMaxFollowers = 63;

  struct Limits {
    int pages = 0;
    int sequences = 0;  ///< In one step. A step has at most `sequences + kMaxFollowers` head rows.
    int rows = 0;
    bool prefix_cache = true;
    int states = 0;
    int ring_pages = 0;  ///< As in `CacheLayout`, as is the next.
    int span_rows = 0;
  };

  struct Counters {
    Index preemptions = 0;
    Index cached_tokens = 0;  ///< Tokens that a prefix hit spared.
    Index drafted_tokens = 0;
    Index accepted_tokens = 0;
  };

  /// Drops every page: running sequences will rebuild theirs.
  void reset(const Limits& limits);
  /// New weights. Running sequences keep their pages, as mixed ones, unless told to `recompute` them.
  void set_version(Version version, bool recompute);

  void add(Sequence sequence);
  /// Runs it from the next step on, ahead of all others.
  void add_first(Sequence sequence);
  void cancel(SampleId id);

  const Schedule& schedule();
  /// How long a scheduled sequence's draft may be. It stays within the page that the sequence holds already.
  static int draft_room(const Sequence& sequence) {
    return kPageTokens - 1 - sequence.computed % kPageTokens;
  }
  /// Adds a row to a decode step for each drafted token. There is a draft, which may be empty, for each span.
  void add_drafts(std::span<const Tokens> drafts);
  /// After the step has run: counts its rows as computed, but for drafted ones, and lets followers go their
  /// own way.
  void advance();
  /// Counts one more row as computed, whose drafted token the sequence has just drawn.
  void accept_draft(Sequence& sequence);
  /// Takes a sequence that has drawn its last token out of the running.
  void retire(const Sequence& sequence);

  int active() const { return active_; }  ///< Running or waiting, followers included.
  const Limits& limits() const { return limits_; }
  const Counters& counters() const { return counters_; }
  const PagePool& pool() const { return pool_; }
  const PagePool& states() const { return states_; }

 private:
  using Place = std::list<Sequence>::iterator;

  bool has_room() const;
  bool make_writable(Sequence& sequence);
  bool make_state_writable(Sequence& sequence);
  bool admit(Sequence& sequence);
  Page share_prefix(Sequence& sequence);
  int end_of_span(const Sequence& sequence) const;
  void remember_state(Sequence& sequence);
  void place(Place sequence);
  void remember_pages(Sequence& sequence);
  void release_pages(Sequence& sequence);
  void preempt_youngest();

  Limits limits_;
  PagePool pool_;
  PagePool states_;
  Version version_ = 0;
  std::list<Sequence> running_;  ///< Those that hold pages.
  std::list<Sequence> waiting_;
  int active_ = 0;
  Schedule schedule_;
  std::vector<Place> placed_;  ///< The owner of each span.
  Counters counters_;
};

}  // namespace halfbyte
