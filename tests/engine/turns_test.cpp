#include "engine/turns.h"

#include <atomic>
#include <future>
#include <thread>

#include "engine/embedder.h"
#include "engine/job_group.h"
#include "engine/runner.h"
#include "support/testing.h"

namespace spanwise {
namespace {

using Turn = Turns::Turn;

template <class Condition>
void Await(const Condition& condition) {
  while (!condition()) std::this_thread::yield();
}

class TakingTurns : public testing::Test {
 protected:
  // A letter is a model, and a capital is urgent.
  Turns::Claim ClaimOf(char name) {
    return {&models_.at(std::tolower(name) - 'a'), [name] { return std::isupper(name) != 0; }};
  }

  // In which these get the cores, if they line up in the order given while `holder` has them.
  std::string Order(char holder, std::string_view names) {
    std::string order;
    {
      std::vector<std::jthread> threads;
      const Turn first(*turns_, ClaimOf(holder));
      for (const char name : names) {
        threads.emplace_back([&, name] {
          const Turn turn(*turns_, ClaimOf(name));
          order += name;
        });
        Await([&] { return turns_->waiting() == threads.size(); });
      }
    }
    return order;
  }

  void Hold(char name) { held_ = std::make_unique<Turn>(*turns_, ClaimOf(name)); }

  // Lets the one other party have single turns, between turns of `name`. Returns how far `done`
  // moves in each. The cores must be held.
  template <class Done>
  std::vector<int64_t> Steps(char name, int count, const Done& done) {
    std::vector<int64_t> steps;
    while (std::ssize(steps) < count) {
      Await([&] { return turns_->waiting() == 1; });
      const int64_t before = done();
      auto next = std::async(std::launch::async,
                             [&] { return std::make_unique<Turn>(*turns_, ClaimOf(name)); });
      Await([&] { return turns_->waiting() == 2; });
      held_.reset();
      held_ = next.get();
      Await([&] { return turns_->waiting() == 1; });
      if (done() != before) steps.push_back(done() - before);
    }
    return steps;
  }

  std::array<char, 26> models_ = {};
  const std::shared_ptr<Turns> turns_ = std::make_shared<Turns>();
  std::unique_ptr<Turn> held_;
};

TEST_F(TakingTurns, UrgentWorkGoesFirstAndBulkWorkHasEveryOtherTurn) {
  EXPECT_EQ(Order('z', "abCDEF"), "CaDbEF");
  EXPECT_EQ(Order('Z', "ABc"), "cAB");
}

TEST_F(TakingTurns, ManyRequestsForOneModelDoNotCrowdOutAnother) {
  EXPECT_EQ(Order('z', "aaabbc"), "abcaba");
  EXPECT_EQ(Order('z', "AAAB"), "ABAA");
  EXPECT_EQ(Order('z', "abAA"), "AaAb");
}

TEST_F(TakingTurns, BulkWorkYieldsToUrgentWorkUnlessItHasJustWaited) {
  for (const bool has_waited : {false, true}) {
    std::atomic<bool> is_urgent = false;
    Hold('a');
    const std::jthread other([&] {
      const Turn turn(*turns_, {this, [&] { return is_urgent.load(); }});
    });
    Await([&] { return turns_->waiting() == 1; });
    EXPECT_FALSE(held_->ShouldYield());
    is_urgent = true;
    EXPECT_EQ(held_->ShouldYield(), !has_waited);
    held_.reset();
  }
}

TEST_F(TakingTurns, TheCoresCountAsCrowdedForAWhileAfterUrgentWork) {
  EXPECT_FALSE(Turn(*turns_, ClaimOf('a')).is_crowded());
  Order('B', "");
  int crowded = 0;
  for (int i = 0; i < 200; ++i) crowded += Turn(*turns_, ClaimOf('a')).is_crowded() ? 1 : 0;
  EXPECT_EQ(crowded, kSmallSteps);
}

TEST_F(TakingTurns, APollThatBlocksHoldsNobodyUpAndOneThatThrowsLeavesTheLine) {
  std::atomic<bool> is_polling = false;
  std::atomic<bool> may_throw = false;
  const Poll poll = [&] {
    is_polling = true;
    Await([&] { return may_throw.load(); });
    throw Error("It has left.");
  };
  Hold('a');
  auto failure = std::async(std::launch::async, [&] {
    return FailsWith([&] { const Turn turn(*turns_, ClaimOf('B'), poll); }, "has left");
  });
  Await([&] { return is_polling.load(); });
  held_.reset();
  Hold('c');
  may_throw = true;
  EXPECT_TRUE(failure.get());
  EXPECT_EQ(turns_->waiting(), 0);
}

TEST_F(TakingTurns, EmbeddingComesInSlicesWhoseSizeChangesNoBit) {
  Embedder embedder({.threads = 1}, Fixture("models/bert"), turns_);
  // Each has 16 tokens, with its opening and closing.
  std::vector<std::vector<Token>> texts;
  for (Token token = 10; token < 310; ++token) texts.emplace_back(14, token);
  const std::vector<float> alone = embedder.EmbedTokens(texts, NeverStop, false);
  Hold('a');
  // So many texts are bulk work, whatever their caller says.
  auto sliced =
      std::async(std::launch::async, [&] { return embedder.EmbedTokens(texts, NeverStop, true); });
  const auto done = [&] { return -static_cast<int64_t>(embedder.waiting()); };
  EXPECT_EQ(Steps('a', 2, done), (std::vector<int64_t>{64, 64}));
  EXPECT_EQ(Steps('A', 3, done), (std::vector<int64_t>{8, 8, 8}));
  EXPECT_EQ(embedder.running(), 0);
  held_.reset();
  EXPECT_EQ(sliced.get(), alone);
  EXPECT_EQ(embedder.waiting(), 0);
}

TEST_F(TakingTurns, ALanguageModelsBulkWorkTakesSmallStepsBesideAnothersUrgentWork) {
  Engine engine({.device = "cpu", .threads = 1, .kv_memory = 4'000'000, .step_tokens = 64},
                Fixture("models/llama"), turns_);
  const auto tally = std::make_shared<Tally>();
  JobGroup group(engine, tally);
  Hold('a');
  group.Submit(engine, {{0, engine.Root().Extend(std::vector<Token>(400, 7)), Read{{1}}}});
  const auto done = [&] { return tally->Snapshot().fresh_tokens; };
  Await([&] { return turns_->waiting() == 1; });
  EXPECT_EQ(engine.runner().waiting(), 1);
  EXPECT_EQ(Steps('a', 2, done), (std::vector<int64_t>{64, 64}));
  EXPECT_EQ(Steps('A', 3, done), (std::vector<int64_t>{8, 8, 8}));
  held_.reset();
  EXPECT_EQ(group.Next().logits.size(), 1);
}

}  // namespace
}  // namespace spanwise
