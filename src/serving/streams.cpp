#include "serving/streams.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "core/check.h"
#include "halfbyte/error.h"

namespace halfbyte {

void Piece::append(const Piece& later) {
  const auto extend = [](auto& ours, const auto& more) { ours.insert(ours.end(), more.begin(), more.end()); };
  extend(tokens, later.tokens);
  extend(log_probs, later.log_probs);
  extend(versions, later.versions);
  extend(alternatives, later.alternatives);
  extend(prompt_scores, later.prompt_scores);
  finish = later.finish;
  error = later.error;
}

void Streams::open(StreamId first, const Order& order) {
  const float temperature =
      order.sampling.temperature > 0 ? static_cast<float>(order.sampling.temperature) : 1;
  std::vector<Piece> held(order.prompts.size());
  try {
    for (std::size_t index = 0; order.prompt_alternatives && index < held.size(); ++index) {
      if (index > 0 && order.prompts[index] == order.prompts[index - 1]) continue;
      held[index].prompt_scores = score_prompt(order.prompts[index], temperature, *order.prompt_alternatives);
    }
  } catch (const InputError& error) {
    for (Index index = 0; index < std::ssize(held); ++index) refused_[first + index].error = error.what();
    closed_ += std::ssize(held);
    return;
  }
  for (std::size_t index = 0;
       const SampleId sample : engine_.enqueue(order.prompts, order.sampling, order.seed)) {
    streams_[sample] = {first, temperature, order.alternatives, order.is_incremental,
                        std::move(held[index++])};
    samples_[first++] = sample;
  }
}

std::vector<PromptScore> Streams::score_prompt(const Tokens& prompt, float temperature, int alternatives) {
  std::vector<PromptScore> scores(prompt.size() - 1);
  if (scores.empty()) return scores;
  const Rollout rollout{prompt, std::vector<TokenRecord>(scores.size()), {}};
  engine_.scorer().score(
      std::array{&rollout}, temperature,
      [&](const Target& target, const HeadResult& result, const Tensor& row) {
        require(std::isfinite(result.log_prob), "the model's logits are NaN or Inf; check the checkpoint");
        PromptScore& score = scores[target.index];
        score.log_prob = result.log_prob;
        score.alternatives = likeliest(row, result, temperature, alternatives);
        const float own = logits_[result.token];  // Ties rank as in `likeliest`: by token.
        score.rank = 1 + std::ranges::count_if(logits_, [&](float logit) { return logit > own; }) +
                     std::count(logits_.begin(), logits_.begin() + result.token, own);
      });
  return scores;
}

void Streams::close(StreamId id) {
  const auto sample = samples_.extract(id);
  if (sample.empty()) return;
  engine_.sampler().cancel(sample.mapped());
  streams_.erase(sample.mapped());
  ++closed_;
}

Pieces Streams::step() {
  Sampler& sampler = engine_.sampler();
  try {
    drawn_tokens_ += sampler.step();
  } catch (const InputError& error) {
    return fail_all(error.what());
  }
  Pieces pieces = std::exchange(refused_, {});
  const std::vector<Draw>& draws = sampler.draws();
  for (std::size_t index = 0; index < draws.size(); ++index) {
    const auto& [sample, result, row] = draws[index];
    Stream& stream = streams_.at(sample);
    Piece& held = stream.held;
    held.tokens.push_back(result.token);
    held.log_probs.push_back(result.log_prob);
    held.versions.push_back(engine_.weights().version());
    if (stream.alternatives > 0)
      held.alternatives.push_back(
          likeliest(sampler.logits().slice(row, 1), result, stream.temperature, stream.alternatives));
    if (index + 1 < draws.size() && draws[index + 1].sample == sample) continue;
    const auto finished = sampler.finished().find(sample);
    const bool has_ended = finished != sampler.finished().end();
    if (has_ended) held.finish = finished->second.finish;
    if (has_ended || stream.is_incremental) pieces[stream.id] = std::exchange(held, {});
    if (has_ended) close(stream.id);
  }
  return pieces;
}

Alternatives Streams::likeliest(const Tensor& row, const HeadResult& result, float temperature, int count) {
  logits_.resize(row.cols);
  download<float>(engine_.backend(), logits_, row.data);
  Alternatives best;
  for (Token token = 0; count > 0 && token < row.cols; ++token) {
    const float logit = logits_[token];
    if (std::ssize(best) == count) {
      if (logit <= best.back().second) continue;
      best.pop_back();
    }
    best.emplace(std::ranges::upper_bound(best, logit, std::greater(), &Alternatives::value_type::second),
                 token, logit);
  }
  for (auto& [token, value] : best) {
    value = token == result.token ? result.log_prob
                                  : (value * (1 / temperature) - result.peak) - result.log_total;
  }
  return best;
}

Pieces Streams::fail_all(const std::string& error) {
  Pieces pieces = std::exchange(refused_, {});
  while (!samples_.empty()) {
    const StreamId id = samples_.begin()->first;
    pieces[id].error = error;
    close(id);
  }
  return pieces;
}

}  // namespace halfbyte
