// What the engine remembers of its calls, in bounded memory.
#include <random>
#include <set>

#include "engine/answer_memory.h"
#include "engine/least_work.h"
#include "engine/tally.h"
#include "kv/forest.h"
#include "support/testing.h"

namespace spanwise {
namespace {

TEST(LeastWork, CountsTheDistinctBeginningsExactlyOrWithinItsDoubt) {
  const auto forest = std::make_shared<Forest>(1, 1);
  const CostModel cost({1, 8, 8, 1, 1, 8, 3}, {{1, 1, 1}});
  LeastWork exact;
  LeastWork sampled(1000);
  std::set<std::vector<Token>> beginnings;
  std::mt19937 random(1);
  for (int call = 0; call < 3000; ++call) {
    std::vector<Token> tokens;
    for (size_t length = 1 + random() % 24; tokens.size() < length; beginnings.insert(tokens)) {
      tokens.push_back(static_cast<Token>(random() % 3));
    }
    for (LeastWork* work : {&exact, &sampled}) work->Add(forest->Root().Extend(tokens), 0, cost);
  }
  EXPECT_EQ(exact.prompt_tokens(), beginnings.size());
  EXPECT_EQ(exact.doubt(), 0);
  EXPECT_NEAR(sampled.prompt_tokens(), beginnings.size(), sampled.doubt());
  EXPECT_LT(sampled.doubt(), beginnings.size() / 5);
}

TEST(LeastWork, CountsAHeldDocumentOnceForEachModel) {
  const auto forest = std::make_shared<Forest>(1, 1);
  const CostModel one({1, 8, 8, 1, 1, 8, 3}, {{1, 1, 1e9}});
  const CostModel other = one;
  const Context document = forest->Root().Extend(std::vector<Token>(100, 7));
  const Context joined = forest->Root().Splice(std::array{Context::Piece{document, 0, 100}}, 100);
  LeastWork work;
  for (Token tail = 0; tail < 2000; ++tail) {
    work.Add(document.Extend(std::array{tail % 1000, 1}), 0, one);
  }
  EXPECT_EQ(work.prompt_tokens(), 100 + 2 * 1000);
  EXPECT_DOUBLE_EQ(work.Seconds(1), one.Seconds({.tokens = 2100, .pairs = 5050 + 1000 * 203}));
  work.Add(joined.Extend(std::array{0, 1}), 0, one);
  EXPECT_EQ(work.prompt_tokens(), 2102);
  work.Add(joined.Extend(std::array{0, 1}), 0, other);
  EXPECT_EQ(work.prompt_tokens(), 2204);
}

TEST(KnownAnswers, WhatMemoryForgetsTheStoreStillHas) {
  const TempFolder folder;
  AnswerStore store(folder.path(), false);
  for (AnswerStore* disk : {&store, static_cast<AnswerStore*>(nullptr)}) {
    AnswerMemory memory(50);
    Tally tally;
    KnownAnswers known(memory, disk, {}, tally);
    for (uint64_t i = 0; i < 1000; ++i) {
      ASSERT_FALSE(known.Find({i / 10}, i));
      known.Add({i / 10}, {i, static_cast<double>(i)});
      if (i == 500) store.Flush();
    }
    int found = 0;
    for (uint64_t i = 1000; i-- > 0;) found += known.Find({i / 10}, i) == i ? 1 : 0;
    EXPECT_TRUE(disk ? found == 1000 : found >= 30 && found <= 110) << found;
    EXPECT_EQ(tally.Snapshot().stored_answers, 0);
  }
}

}  // namespace
}  // namespace spanwise
