#include "cluster/wire.h"

#include <gtest/gtest.h>

#include "cluster/messages.h"

namespace halfbyte::test {
namespace {

TrainerCommand a_command() {
  const Rollout rollout{{1, 2, 3}, {{-0.5F, 4, 3, false}}, {7, 8}, Finish::kEndToken};
  return {.task = task::Train{0.25, {{}, {{rollout, -1.5, 0.125}}}, std::nullopt, true}};
}

TEST(WireTest, ANestedValueComesBackAsItWent) {
  const auto command = decode<TrainerCommand>(encode(a_command()));
  EXPECT_FALSE(command.senders);
  const auto train = std::get<task::Train>(command.task.value_or(Task{}));
  EXPECT_TRUE(train.learning_rate == 0.25 && train.syncs_weights && !train.probe);
  ASSERT_TRUE(train.updates.size() == 2 && train.updates[0].empty() && train.updates[1].size() == 1);
  const auto& [rollout, advantage, share] = train.updates[1][0];
  EXPECT_TRUE(advantage == -1.5 && share == 0.125 && rollout.finish == Finish::kEndToken);
  EXPECT_EQ(rollout.tokens, (Tokens{1, 2, 3}));
  EXPECT_EQ(rollout.routes, (std::vector<std::int16_t>{7, 8}));
  EXPECT_TRUE(rollout.records.at(0).context_version == 3 && !rollout.records.at(0).in_loss);
}

TEST(WireTest, AnyFlippedBitOrLostTailIsNoticed) {
  const Bytes whole = encode(a_command());
  for (std::size_t index = 0; index < whole.size(); ++index) {
    Bytes flipped = whole;
    flipped[index] ^= std::byte{1} << index % 8;
    EXPECT_THROW(decode<TrainerCommand>(flipped), std::runtime_error) << index;
    EXPECT_THROW(decode<TrainerCommand>(ByteView(whole).first(index)), std::runtime_error) << index;
  }
}

TEST(WireTest, ALengthBeyondTheMessageIsRefusedBeforeAnythingIsAllocated) {
  EXPECT_THROW(decode<Tokens>(encode(Index{1} << 60)), std::runtime_error);
  EXPECT_THROW(decode<Tokens>(encode(Index{-1})), std::runtime_error);
  EXPECT_THROW(decode<Task>(encode(std::size_t{99})), std::runtime_error);
}

}  // namespace
}  // namespace halfbyte::test
