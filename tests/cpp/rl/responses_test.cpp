#include "rl/responses.h"

#include <gtest/gtest.h>

namespace halfbyte::test {
namespace {

/// The sizes of the runs, for responses to one prompt of one token.
std::vector<std::size_t> dealt(const std::vector<std::pair<int, double>>& lengths_and_advantages, int count) {
  Responses responses;
  for (const auto& [length, advantage] : lengths_and_advantages) {
    responses.push_back({{Tokens(length + 1), std::vector<TokenRecord>(length), {}}, advantage});
  }
  std::vector<std::size_t> sizes;
  for (const Responses& run : shard(responses, count, {})) sizes.push_back(run.size());
  return sizes;
}

TEST(ResponsesTest, TrainersGetEqualWorkRatherThanEqualCounts) {
  using Sizes = std::vector<std::size_t>;
  EXPECT_EQ(dealt({{300, 1}, {100, 1}, {100, -1}, {100, 1}}, 2), (Sizes{1, 3}));
  EXPECT_EQ(dealt({{100, 0}, {100, 0}, {100, 0}, {100, 1}}, 2), (Sizes{3, 1}));
  EXPECT_EQ(dealt({{100, 1}}, 3), (Sizes{0, 1, 0}));
  EXPECT_EQ(dealt({}, 2), (Sizes{0, 0}));
}

}  // namespace
}  // namespace halfbyte::test
