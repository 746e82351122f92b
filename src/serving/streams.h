#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/engine.h"

namespace halfbyte {

using StreamId = std::int64_t;

/// A client's request: one sample of each prompt, keyed as `Engine::submit` keys them.
struct Order {
  std::vector<Tokens> prompts;
  SamplingSettings sampling{};
  std::int64_t seed = 0;
  int alternatives = 0;         ///< How many of the likeliest tokens to report at each position.
  bool is_incremental = false;  ///< Reports tokens as they come, rather than all at the end.
  std::optional<int>
      prompt_alternatives{};  ///< Set to score the prompts too, with this many of the likeliest tokens.
};

/// Tokens with their log-probs, the likeliest first.
using Alternatives = std::vector<std::pair<Token, float>>;

/// How likely a prompt's token was, after those before it.
struct PromptScore {
  float log_prob = 0;
  Index rank = 0;  ///< 1 for the likeliest.
  Alternatives alternatives{};
};

/// A run of one sample's tokens.
struct Piece {
  void append(const Piece& later);

  Tokens tokens;
  std::vector<float> log_probs;
  std::vector<Version> versions;
  std::vector<Alternatives> alternatives;  ///< Empty unless they were asked for.
  /// If asked for: for each of a prompt's tokens but the first, in the first piece of its first sample.
  std::vector<PromptScore> prompt_scores;
  std::optional<Finish> finish;  ///< Set on a stream's last piece, unless it failed.
  std::string error;
};

using Pieces = std::map<StreamId, Piece>;

/// Follows samples through the sampler, token by token. It is passive, and has one thread.
class Streams {
 public:
  explicit Streams(Engine& engine) : engine_(engine) {}

  /// The order has been checked. Its streams are numbered from `first`.
  void open(StreamId first, const Order& order);
  /// Frees a stream's pages. One that has ended is passed over.
  void close(StreamId id);
  /// Runs one batch, and returns what is to be reported. If the model fails, every stream ends with the
  /// error.
  Pieces step();

  bool is_idle() const { return streams_.empty() && refused_.empty(); }
  Index closed() const { return closed_; }
  Index drawn_tokens() const { return drawn_tokens_; }

 private:
  struct Stream {
    StreamId id = 0;
    float temperature = 1;
    int alternatives = 0;
    bool is_incremental = false;
    Piece held{};
  };

  std::vector<PromptScore> score_prompt(const Tokens& prompt, float temperature, int alternatives);
  /// Leaves the row's logits in `logits_`.
  Alternatives likeliest(const Tensor& row, const HeadResult& result, float temperature, int count);
  Pieces fail_all(const std::string& error);

  Engine& engine_;
  std::map<SampleId, Stream> streams_;
  std::map<StreamId, SampleId> samples_;
  std::vector<float> logits_;
  Pieces refused_;
  Index closed_ = 0;
  Index drawn_tokens_ = 0;
};

}  // namespace halfbyte
