#include "cluster/relay.h"

#include <gtest/gtest.h>

#include <array>
#include <future>

#include "backend/open.h"

namespace halfbyte::test {
namespace {

constexpr int kRanks = 3;

/// Carries one round. Each blob is freed as soon as its reader lets go, as a transport's may be.
void carry_round(std::array<Relay, kRanks>& relays) {
  std::array<std::map<int, Bytes>, kRanks> inboxes;
  for (int sender = 0; sender < kRanks; ++sender) {
    const auto [state, blobs] = relays[sender].collect(600);
    ASSERT_EQ(state, Relay::State::kAwaitsRound);
    for (const auto& [destination, bytes] : blobs) {
      for (int rank = 0; rank < kRanks; ++rank) {
        if (rank == destination || (destination == kOtherTrainers && rank != sender))
          inboxes[rank][sender] = bytes;
      }
    }
  }
  for (int rank = 0; rank < kRanks; ++rank) {
    relays[rank].deliver({inboxes[rank].begin(), inboxes[rank].end()});
    inboxes[rank].clear();
  }
}

TEST(RelayTest, AReductionAndABroadcastLeaveEveryRankWithTheSums) {
  constexpr Index kSize = 2500;
  const auto backend = open_cpu_backend({.threads = 1});
  std::array<Relay, kRanks> relays;
  std::array<std::future<std::vector<float>>, kRanks> results;
  for (int rank = 0; rank < kRanks; ++rank) {
    relays[rank].set_state(Relay::State::kWorking);
    results[rank] = std::async(std::launch::async, [&, rank] {
      std::vector<float> values(kSize);
      for (Index index = 0; index < kSize; ++index) values[index] = static_cast<float>(index << rank);
      const Tensor column{values.data(), DType::kF32, kSize, 1, 1};
      const std::array tensors = {Owned{column.top(7), 2}, Owned{column.slice(7, kSize - 7), 0}};
      RelayCollective peers(relays[rank], {rank, kRanks});
      peers.reduce(*backend, tensors);
      peers.broadcast(*backend, tensors);
      return values;
    });
  }
  carry_round(relays);
  carry_round(relays);
  for (auto& result : results) {
    const std::vector<float> values = result.get();
    for (Index index = 0; index < kSize; ++index) ASSERT_EQ(values[index], 7 * index);
  }
}

TEST(RelayTest, AReaderThatFailsDoesNotHoldUpTheDelivery) {
  Relay relay;
  relay.set_state(Relay::State::kWorking);
  auto task = std::async(std::launch::async, [&] {
    relay.end_round([](const Relay::Incoming& blobs) { decode<int>(blobs.at(1)); });
  });
  ASSERT_EQ(relay.collect(600).first, Relay::State::kAwaitsRound);
  const Bytes damaged(64);
  relay.deliver({{1, damaged}});
  EXPECT_THROW(task.get(), std::runtime_error);
}

}  // namespace
}  // namespace halfbyte::test
