// Whole runs, through the public API alone.

#include "halfbyte/loop.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "support/scratch_folder.h"
#include "support/tiny_model.h"

namespace halfbyte::test {
namespace {

constexpr Curriculum kCurriculum{.prompts = 5, .longest_prompt = 70};

/// Rewards low tokens, and gives each group's first rollout a second turn.
std::vector<Metrics> take_steps(Loop& loop, std::size_t steps) {
  std::vector<Metrics> rows;
  std::map<Ticket, int> turns;
  while (rows.size() < steps) {
    const Events events = loop.step();
    ensure(!events.idle, "the loop waits for an answer that it has had");
    for (const PromptWanted& wanted : events.wanted) {
      loop.begin(wanted.ticket, Tokens(wanted.prompt == 0 ? 70 : 3, static_cast<Token>(wanted.prompt + 1)));
    }
    for (const Turn& turn : events.turns) {
      if (turn.sample == 0 && ++turns[turn.ticket] == 1 && loop.extend(turn.ticket, 0, {7})) continue;
      const auto low = std::ranges::count_if(turn.tokens, [](Token token) { return token < 12; });
      loop.finish(turn.ticket, turn.sample,
                  static_cast<double>(low) / static_cast<double>(turn.tokens.size()));
    }
    if (events.update) rows.push_back(*events.update);
  }
  return rows;
}

TEST(LoopTest, LearnsWithEqualLogProbsOnBothSides) {
  for (const auto& [recipe, staleness] :
       {std::pair{"nvfp4", 0}, {"nvfp4-baseline", 2}, {"mxfp8", 1}, {"nvfp4", 3}}) {
    SCOPED_TRACE(recipe);
    Settings settings = tiny_settings(recipe);
    settings.optimizer.lr = 3e-3;
    settings.rl = {.steps = 24, .prompts = 2, .group = 8, .max_staleness = staleness, .probe_every = 1};
    settings.algorithm.replay_routes = staleness == 2;
    settings.algorithm.replay_weights = staleness == 3;
    const bool checks_all = staleness == 0 || settings.algorithm.replay_weights;
    Learner learner = Learner::random(tiny_config(), 0, settings);
    Loop loop(learner, kCurriculum);
    double gain = 0;
    for (const Metrics& row : take_steps(loop, 24)) {
      EXPECT_EQ(row.at("logprob_diff_max"), 0);
      EXPECT_LE(row.at("staleness_max"), staleness);
      EXPECT_GE(row.at("tokens_checked"), checks_all ? row.at("tokens") : 1);
      if (row.at("step") <= 4) gain -= row.at("reward") / 4;
      if (row.at("step") > 20) gain += row.at("reward") / 4;
    }
    EXPECT_GT(gain, 0.15);
    EXPECT_TRUE(loop.step().done);
  }
}

TEST(LoopTest, AResumedRunEndsWithTheSameBytes) {
  const ScratchFolder folder;
  for (const bool resumes : {false, true}) {
    Learner learner = Learner::random(tiny_config(), resumes ? 1 : 0, tiny_settings());
    Loop loop(learner, kCurriculum);
    if (resumes) {
      loop.resume(folder.path() / "checkpoint");
    } else {
      take_steps(loop, 2);
      loop.save(folder.path() / "checkpoint");
    }
    EXPECT_EQ(take_steps(loop, 2).back().at("step"), 4);
    learner.save(folder.path() / (resumes ? "resumed" : "unbroken"));
  }
  EXPECT_TRUE(folder.read("resumed/model.safetensors") == folder.read("unbroken/model.safetensors"));
}

TEST(LoopTest, ASavedModelScoresWhatTheLearnerSampled) {
  const ScratchFolder folder;
  Learner learner = Learner::random(tiny_config(), 0, tiny_settings("mxfp8"));
  Loop loop(learner, kCurriculum);
  take_steps(loop, 4);
  learner.save(folder.path());
  const std::vector<Tokens> prompts = {{1, 2, 3}};
  const Rollout rollout = learner.generate(prompts, {.max_tokens = 80, .ignore_eos = true}).front();
  std::vector<float> sampled(rollout.records.size());
  std::ranges::transform(rollout.records, sampled.begin(), &TokenRecord::log_prob);
  const std::vector<Tokens> completions = {{rollout.response().begin(), rollout.response().end()}};
  Policy policy = Policy::load(folder.path(), tiny_settings("mxfp8"));
  EXPECT_EQ(policy.score(prompts, completions).front(), sampled);
}

TEST(LearnerTest, ASavedLearnerGoesOnAsIfItHadNotStopped) {
  const ScratchFolder folder;
  const std::vector<Tokens> prompts = {{1, 2, 3}, {4}};
  const auto take_step = [&](Learner& learner) {
    std::vector<Tokens> completions;
    std::vector<std::vector<float>> weights;
    for (const Rollout& rollout : learner.generate(prompts, {.max_tokens = 5}, learner.next_seed())) {
      completions.emplace_back(rollout.response().begin(), rollout.response().end());
      weights.emplace_back(rollout.records.size(), 0.5F);
    }
    EXPECT_EQ(learner.backward(prompts, completions, weights), learner.score(prompts, completions));
    EXPECT_THROW(Loop(learner, kCurriculum), InputError);
    return learner.step(1e-2);
  };
  Learner unbroken = Learner::random(tiny_config(), 0, tiny_settings());
  EXPECT_THROW(unbroken.step(1e-2), InputError);
  take_step(unbroken);
  unbroken.save(folder.path());
  Learner reopened = Learner::load(folder.path(), tiny_settings());
  for (int step = 0; step < 2; ++step) EXPECT_EQ(take_step(reopened), take_step(unbroken));
}

TEST(LoopTest, AnAdaptersFolderFindsItsBase) {
  const ScratchFolder base;
  const ScratchFolder adapter;
  Settings settings = tiny_settings();
  Learner::random(tiny_config(), 0, settings).save(base.path());
  settings.lora.rank = 3;
  Learner learner = Learner::load(base.path(), settings);
  const std::vector<Tokens> prompts = {{1, 2}};
  const std::vector<Tokens> replies = {{3, 4, 5}};
  learner.supervise(prompts, replies, 1e-2);
  learner.save(adapter.path());
  EXPECT_THROW(learner.save(base.path()), InputError);
  EXPECT_EQ(Policy::load(adapter.path(), tiny_settings()).score(prompts, replies),
            learner.score(prompts, replies));
  EXPECT_NE(Policy::load(base.path(), tiny_settings()).score(prompts, replies),
            learner.score(prompts, replies));

  Learner reopened = Learner::load(adapter.path(), tiny_settings());
  for (Learner* each : {&learner, &reopened}) each->supervise(prompts, replies, 1e-2);
  EXPECT_EQ(reopened.score(prompts, replies), learner.score(prompts, replies));
}

}  // namespace
}  // namespace halfbyte::test
