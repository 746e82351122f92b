#include "cluster/weight_sync.h"

#include <gtest/gtest.h>

#include "backend/open.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

/// Two trainers' shares of one set of weights, and a sampler. The embedding takes two segments.
class WeightSyncTest : public testing::Test {
 protected:
  WeightSyncTest() {
    RandomWeights source(model.config, 0);
    sent.load(source);
    for (int rank = 0; rank < 2; ++rank) {
      StateLayout layout;
      layout.shard(model.parameters, {rank, 2});
      senders.emplace_back(*backend, model, sent, layout);
    }
  }

  std::vector<Bytes> whole() {
    std::vector<Bytes> pieces;
    for (const WeightSender& sender : senders)
      sender.send_full([&](Bytes piece) { pieces.push_back(std::move(piece)); });
    return pieces;
  }

  /// Flips these bytes of the embedding, in a new version.
  std::vector<Bytes> change(const std::vector<Index>& offsets) {
    for (const Index offset : offsets) embedding()[offset] ^= std::byte{0x11};
    sent.set_version(sent.version() + 1);
    std::vector<Bytes> pieces;
    for (WeightSender& sender : senders)
      sender.send_changes([&](Bytes piece) { pieces.push_back(std::move(piece)); });
    return pieces;
  }

  std::span<std::byte> embedding() {
    const Tensor tensor = sent.storage(model.parameters.embedding, false).front();
    return {tensor.row<std::byte>(), static_cast<std::size_t>(tensor.bytes())};
  }

  Index take(const std::vector<Bytes>& pieces) {
    Index bytes = 0;
    for (const Bytes& piece : pieces) {
      receiver.take(piece);
      bytes += std::ssize(piece);
    }
    return bytes;
  }

  bool are_equal() const {
    for (ParameterId id = 0; id < model.parameters.size(); ++id) {
      const std::vector<Tensor> ours = received.storage(id, false);
      const std::vector<Tensor> theirs = sent.storage(id, false);
      for (std::size_t index = 0; index < ours.size(); ++index) {
        if (std::memcmp(ours[index].data, theirs[index].data, ours[index].bytes()) != 0) return false;
      }
    }
    return received.version() == sent.version();
  }

  std::unique_ptr<Backend> backend = open_cpu_backend({.threads = 1, .poison = true});
  Model model{
      ModelConfig::parse(tiny_config(R"(, "vocab_size": 40000, "tie_word_embeddings": true)"), "config.json"),
      Recipe::named("nvfp4-baseline")};
  Weights sent{*backend, model, true};
  Weights received{*backend, model, false};
  std::vector<WeightSender> senders;
  WeightReceiver receiver{*backend, model, received};
};

TEST_F(WeightSyncTest, ChangesArriveHoweverFarApartAndCostLittle) {
  const Index whole_bytes = take(whole());
  EXPECT_LE(whole_bytes, received.bytes() + 4096) << "the copies for backward must stay behind";
  constexpr Index kSkip = Index{2} * 65535;
  ASSERT_GT(std::ssize(embedding()), (Index{1} << 22) + kSkip);
  for (const Index gap : {Index{2}, kSkip, kSkip + 2, kSkip + 4, 2 * kSkip + 4, Index{1} << 22}) {
    EXPECT_LT(take(change({0, gap, std::ssize(embedding()) - 1})), 4096);
    EXPECT_FALSE(are_equal());
    receiver.swap_to(sent.version());
    EXPECT_TRUE(are_equal()) << gap;
  }
}

TEST_F(WeightSyncTest, ChangesToEverythingCostNoMoreThanTheWhole) {
  const Index whole_bytes = take(whole());
  for (std::byte& byte : embedding()) byte = ~byte;
  EXPECT_LE(take(change({})), whole_bytes);
  receiver.swap_to(1);
  EXPECT_TRUE(are_equal());
}

TEST_F(WeightSyncTest, AVersionThatIsNotWholeIsNeverSwappedIn) {
  take(whole());
  receiver.swap_to(0);
  std::vector<Bytes> pieces = change({5});
  receiver.take(pieces[0]);
  pieces[1].back() ^= std::byte{1};
  EXPECT_THROW(receiver.take(pieces[1]), std::runtime_error);
  EXPECT_THROW(receiver.swap_to(1), std::logic_error);
  EXPECT_THROW(take(change({5})), std::logic_error)
      << "these changes are to a version that it has only in part";
  sent.set_version(0);
  EXPECT_TRUE(are_equal());
}

}  // namespace
}  // namespace halfbyte::test
