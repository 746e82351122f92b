#include "rl/responses.h"

#include <algorithm>
#include <span>

#include "rl/advantages.h"
#include "rl/loss.h"

namespace halfbyte {
namespace {

Responses responses_of(std::span<Group> groups, const Settings& settings) {
  const int limit = settings.sampling.max_tokens;
  Responses responses;
  std::vector<int> lengths;
  for (Group& group : groups) {
    const std::vector<double> values = advantages(group, settings.algorithm, limit);
    for (std::size_t index = 0; index < values.size(); ++index) {
      Episode& episode = group.episodes[index];
      // A truncated response still counts in its group's advantages, as in TRL.
      const bool is_masked = settings.algorithm.mask_truncated && episode.rollout.finish == Finish::kLength;
      if (!episode.counts() || is_masked) continue;
      lengths.push_back(
          static_cast<int>(std::ranges::count(episode.rollout.records, true, &TokenRecord::in_loss)));
      responses.push_back({std::move(episode.rollout), values[index]});
    }
  }
  const std::vector<double> shares = token_shares(settings.algorithm.averaging, lengths, limit);
  for (std::size_t index = 0; index < responses.size(); ++index) responses[index].share = shares[index];
  return responses;
}

}  // namespace

std::vector<Responses> cut_into_updates(std::vector<Group> groups, const Settings& settings) {
  const auto count = static_cast<std::size_t>(settings.algorithm.updates_per_batch);
  std::vector<Responses> updates;
  for (std::size_t update = 0; update < count; ++update) {
    const std::size_t first = groups.size() * update / count;
    const std::size_t last = groups.size() * (update + 1) / count;
    updates.push_back(responses_of(std::span(groups).subspan(first, last - first), settings));
  }
  return updates;
}

std::vector<Responses> shard(Responses responses, int count, const Algorithm& algorithm) {
  std::vector<std::int64_t> work;  // Backward costs about twice what forward does.
  std::int64_t total = 0;
  for (std::size_t index = 0; index < responses.size(); ++index) {
    const Rollout& rollout = responses[index].rollout;
    const bool shares_prompt =
        index > 0 && std::ranges::equal(rollout.prompt(), responses[index - 1].rollout.prompt());
    const std::int64_t rows = shares_prompt ? std::ssize(rollout.records) : std::ssize(rollout.tokens);
    total += work.emplace_back(rows * (has_gradient(responses[index].advantage, algorithm) ? 3 : 1));
  }
  std::vector<Responses> runs(count);
  std::int64_t before = 0;
  for (std::size_t index = 0; index < responses.size(); ++index) {
    runs[(before + work[index] / 2) * count / total].push_back(std::move(responses[index]));
    before += work[index];
  }
  return runs;
}

}  // namespace halfbyte
