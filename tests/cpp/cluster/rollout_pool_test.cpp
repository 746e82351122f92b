#include "cluster/rollout_pool.h"

#include <gtest/gtest.h>

#include "support/refusal.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

using Ids = std::vector<SampleId>;

class RolloutPoolTest : public testing::Test {
 protected:
  /// What one sampler's calls have held.
  struct Received {
    Ids assigned{};
    std::vector<std::uint64_t> keys{};
    Ids cancelled{};
    std::vector<BlobId> blobs{};
    std::vector<Version> swaps{};
  };

  void publish(Version version, bool is_full, std::initializer_list<BlobId> pieces, Index bytes = 1) {
    WeightTransfer update{version, is_full};
    for (const BlobId piece : pieces) update.pieces.push_back(outbox.hold(piece, bytes));
    pool.publish(update);
  }

  SampleId submit(int samples, int first_key = 0) {
    Request request{.prompt = {1, 2}, .keys = {}};
    for (int sample = 0; sample < samples; ++sample) request.keys.emplace_back(first_key + sample);
    return pool.submit(request);
  }

  std::map<WorkerId, Received> dispatch() {
    pool.dispatch();
    std::map<WorkerId, Received> all;
    for (const Call& call : outbox.take_calls()) {
      Received& received = all[call.worker];
      const auto command = decode<RolloutCommand>(call.body);
      received.blobs.insert(received.blobs.end(), call.blobs.begin(), call.blobs.end());
      received.cancelled.insert(received.cancelled.end(), command.cancelled.begin(), command.cancelled.end());
      if (command.swap_to) received.swaps.push_back(*command.swap_to);
      for (const auto& [ids, request] : command.assigned) {
        received.assigned.insert(received.assigned.end(), ids.begin(), ids.end());
        for (const RandomKey key : request.keys) received.keys.push_back(key.bits());
      }
    }
    return all;
  }

  void reply(WorkerId worker, const Ids& ids = {}) {
    pool.receive(worker, encode(RolloutReply{ids, std::vector<Rollout>(ids.size())}));
  }

  ModelConfig config = ModelConfig::parse(tiny_config(), "config.json");
  Outbox outbox;
  RolloutPool pool{outbox, config, 4};
};

TEST_F(RolloutPoolTest, OnlyALostSamplersUnfinishedSamplesAreIssuedAgain) {
  pool.join(1);
  submit(4);
  publish(0, true, {10});
  EXPECT_EQ(dispatch()[1].assigned, (Ids{0, 1, 2, 3}));
  reply(1, {1});
  pool.cancel(2);
  pool.lose(1);
  reply(1, {0});
  EXPECT_EQ(pool.finished().size(), 1) << "a lost sampler's last words must not count";

  pool.join(2);
  EXPECT_TRUE(pool.wants_full_weights());
  EXPECT_TRUE(dispatch().empty());
  publish(0, true, {11});
  const Received received = dispatch()[2];
  EXPECT_EQ(received.assigned, (Ids{0, 3}));
  EXPECT_EQ(received.keys, (std::vector{RandomKey(0).bits(), RandomKey(3).bits()}));
  EXPECT_EQ(pool.take_counters().reissued_samples, 2);
}

TEST_F(RolloutPoolTest, RequestsWaitForTheWeightsThatWerePublishedBeforeThem) {
  pool.join(1);
  publish(0, true, {10, 11}, Index{1} << 30);
  publish(1, false, {12});
  submit(1);
  Received received = dispatch()[1];
  EXPECT_EQ(received.blobs, (std::vector<BlobId>{10, 11}));
  EXPECT_TRUE(received.assigned.empty() && received.swaps.empty());
  EXPECT_EQ(outbox.take_released().size(), 2);
  reply(1);
  received = dispatch()[1];
  EXPECT_EQ(received.swaps, std::vector{1});
  EXPECT_EQ(received.assigned, Ids{0});
}

TEST_F(RolloutPoolTest, WorkIsSpreadAndCappedAndALaterTurnGoesToItsPrefix) {
  pool.join(1);
  pool.join(2);
  publish(0, true, {10});
  for (int request = 0; request < 5; ++request) submit(2, 2 * request);
  std::map<WorkerId, Received> received = dispatch();
  EXPECT_EQ(received[1].assigned, (Ids{0, 1, 4, 5}));
  EXPECT_EQ(received[2].assigned, (Ids{2, 3, 6, 7}));
  reply(1, {0, 1, 4, 5});
  reply(2, {2});
  pool.cancel(8);
  pool.cancel(9);
  pool.cancel(3);
  const SampleId next_turn = submit(1, 2);
  received = dispatch();
  EXPECT_EQ(received[2].assigned, Ids{next_turn});
  EXPECT_EQ(received[2].cancelled, Ids{3});
  reply(2, {3});
  EXPECT_FALSE(pool.take(3));
}

TEST_F(RolloutPoolTest, ABadPromptIsRefusedBeforeAnySamplerSeesIt) {
  EXPECT_TRUE(refuses("is empty", [&] { pool.submit({.prompt = {}, .keys = {RandomKey()}}); }));
  EXPECT_EQ(pool.active(), 0);
}

}  // namespace
}  // namespace halfbyte::test
