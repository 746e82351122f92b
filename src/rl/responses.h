#pragma once

#include <vector>

#include "rl/group.h"

namespace halfbyte {

/// A rollout with all that its loss needs of the rest of the batch, so that any trainer can take it.
struct Response {
  Rollout rollout{};
  double advantage = 0;
  double share = 0;  ///< The factor of its tokens in its update's loss.
};

/// The mini-batch of one optimizer update, with a prompt's responses side by side.
using Responses = std::vector<Response>;

/// Cuts a step's groups into its updates, and leaves out the episodes that do not count.
std::vector<Responses> cut_into_updates(std::vector<Group> groups, const Settings& settings);

/// Whether the response goes backward as well as forward.
inline bool has_gradient(double advantage, const Algorithm& algorithm) {
  return advantage != 0 || algorithm.kl_beta > 0;
}

/// For data parallelism: cuts an update into `count` runs of neighbours that take about the same work. Some
/// may be empty.
std::vector<Responses> shard(Responses responses, int count, const Algorithm& algorithm);

}  // namespace halfbyte
