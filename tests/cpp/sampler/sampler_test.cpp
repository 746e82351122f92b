// A step that is in flight while the caller does other things.

#include <gtest/gtest.h>

#include "engine/engine.h"
#include "support/dice.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

class StepInFlightTest : public ::testing::Test {
 protected:
  static Request request_of(int number) {
    return {Tokens(3 + 20 * (number % 4), static_cast<Token>(1 + number % 5)),
            {RandomKey(number), RandomKey(100 + number)},
            {.max_tokens = 12, .ignore_eos = true}};
  }

  void train_in_the_cache() {
    shared_.start_training();
    engine_.backend().zero(shared_.for_training().data(), std::ssize(shared_.for_training()));
  }

  Engine engine_{Origin::random(ModelConfig::parse(tiny_config(), "config.json"), 0), tiny_settings(),
                 Purpose::kTraining};
  PhaseMemory shared_{engine_.backend(), 0, Index{1} << 24};
  Sampler sampler_{engine_.backend(),
                   engine_.model(),
                   engine_.weights(),
                   engine_.plan().engine,
                   engine_.plan().kv_room,
                   engine_.plan().cache_demand,
                   &shared_};
};

TEST_F(StepInFlightTest, ChangesNoRollout) {
  constexpr int kRequests = 40;
  Dice dice(0);
  std::vector<SampleId> ids;
  Index drawn = 0;
  while (std::ssize(ids) < kRequests || sampler_.active() > 0) {
    sampler_.start_step();
    const int choice = dice.between(0, 7);
    if (choice < 2 && std::ssize(ids) < kRequests) {
      Request request = request_of(static_cast<int>(ids.size()));
      request.urgent = choice == 0;
      ids.push_back(sampler_.submit(request));
    }
    if (choice == 2) sampler_.cancel(sampler_.submit({{1, 2}, {RandomKey(0)}}));
    if (choice == 3) sampler_.refresh(KvOnUpdate::kRecompute);
    if (choice == 4) train_in_the_cache();
    if (dice.chance(0.5)) drawn += sampler_.step();
  }
  EXPECT_EQ(drawn + sampler_.step(), kRequests * 2 * 12);
  for (int number = 0; number < kRequests; ++number) {
    const Rollout expected = engine_.sampler().complete(engine_.sampler().submit(request_of(number)));
    const Rollout actual = sampler_.complete(ids[number]);
    EXPECT_EQ(actual.tokens, expected.tokens);
    EXPECT_TRUE(std::ranges::equal(actual.records, expected.records, {}, &TokenRecord::log_prob,
                                   &TokenRecord::log_prob));
  }
}

TEST_F(StepInFlightTest, KeepsTheVersionThatItBeganUnder) {
  Request request = request_of(0);
  request.keys.resize(1);
  const SampleId id = sampler_.submit(request);
  sampler_.start_step();
  engine_.set_version(1);
  sampler_.refresh(KvOnUpdate::kKeep);
  const Rollout rollout = sampler_.complete(id);
  EXPECT_EQ(rollout.records[0].version, 0);
  EXPECT_EQ(rollout.records[1].version, 1);
}

}  // namespace
}  // namespace halfbyte::test
