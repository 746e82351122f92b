#pragma once

// Drafts for exact speculative decoding. A draft is a guess at a sequence's next tokens, which run through
// the model beside its last real one. The draw at each position is keyed, so a guess is kept only where it
// equals the draw, and no token or log-prob depends on what was guessed.
//
// Guesses come from n-grams of the prompt and of what the prompt's samples have drawn so far, as in prompt
// lookup (Saxena) and suffix decoding (Oliaro et al.).

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "halfbyte/rollout.h"
#include "model/model.h"

namespace halfbyte {

/// For each n-gram of some sequences, the token that has mostly followed it.
class NgramIndex {
 public:
  static constexpr std::array kOrders = {1, 2, 4, 8};
  static constexpr int kMostCounted = 4;
  /// Guesses of one kind are about as likely to be right: by their order, count and unanimity.
  static constexpr int kKinds = static_cast<int>(kOrders.size()) * kMostCounted * 2;

  struct Guess {
    Token token = -1;  ///< -1 if no n-gram matches.
    int kind = 0;
  };

  explicit NgramIndex(std::span<const Token> prompt);

  /// Of the n-grams that end a context, shortest first; 0 where it is too short.
  using Hashes = std::array<std::uint32_t, kOrders.size()>;
  static Hashes hashes_of(std::span<const Token> context);

  /// By the longest n-gram that matches.
  Guess guess(const Hashes& context) const;
  void add(const Hashes& context, Token next);
  /// A large batch's indices outgrow the CPU's caches.
  void prefetch(const Hashes& context) const;

 private:
  struct Entry {
    std::uint32_t hash = 0;  ///< 0 for an empty one.
    Token token = 0;
    std::uint16_t count = 0;
    std::uint16_t lead = 0;  ///< Of `token` in a majority vote (Boyer and Moore).
  };

  std::size_t home_of(std::uint32_t hash) const { return (hash >> 1) & (entries_.size() - 1); }
  std::size_t place_of(std::uint32_t hash) const;

  std::vector<Entry> entries_;  ///< Open addressing, at most half full.
  std::size_t used_ = 0;
};

/// Chooses which guesses are worth their rows, from how often each kind has been right and what a row costs.
/// It reads no clock, so a run drafts the same way each time.
class Drafter {
 public:
  struct Candidate {
    const NgramIndex* index = nullptr;
    std::span<const Token> tokens;
    int most = 0;  ///< Tokens to draft.
  };

  /// A step has at most `most_rows`.
  Drafter(const Model& model, bool is_gpu, int most_rows);

  /// Call it for each token that is drawn after `context`. It only takes a note, so that the work of `learn`
  /// can wait until the device is busy.
  void observe(std::shared_ptr<NgramIndex> index, std::span<const Token> context, Token drawn);
  void learn();
  /// A draft for each of a decode step's sequences, or none at all. Beyond `exact_rows` rows, the step's size
  /// is a multiple of `kRowMultiple`, which bounds the graphs that a GPU records.
  std::vector<Tokens> draft(std::span<const Candidate> sequences, Index exact_rows) const;

  static constexpr Index kRowMultiple = 8;

 private:
  struct Record {
    float tried = 2;  ///< So that a kind is not trusted at its first success.
    float right = 0;
  };

  struct Observation {
    std::shared_ptr<NgramIndex> index;
    NgramIndex::Hashes context;
    Token drawn;
  };

  std::vector<Observation> observations_;
  std::array<Record, NgramIndex::kKinds> records_{};
  std::vector<double> step_seconds_;  ///< By rows, without attention.
  double read_seconds_ = 0;           ///< For each token of a sequence's context, as is the next...
  double attend_seconds_ = 0;         ///< ...which each of its rows pays.
};

}  // namespace halfbyte
