#include "kv/forest.h"

#include <numeric>

#include "support/testing.h"
#include "support/trivial_model.h"

namespace spanwise {
namespace {

class ForestTest : public testing::Test {
 protected:
  static constexpr int kPages = 120;

  Context Run(Token first, int count) const {
    std::vector<Token> tokens(count);
    std::iota(tokens.begin(), tokens.end(), first);
    return forest_->Root().Extend(tokens);
  }

  // Claims and computes up to `budget` tokens. Returns whether the context is then complete.
  bool Step(Lease& lease, int budget) {
    std::vector<Stretch> stretches;
    const bool ready = lease.Claim(budget, stretches);
    for (const Stretch& stretch : stretches) {
      model_.Run(stretch.tokens, stretch.context, stretch.position);
      computed_ += static_cast<int>(stretch.tokens.size());
    }
    return ready;
  }

  // How many tokens it takes to compute the context.
  int Cost(const Context& context) {
    computed_ = 0;
    const auto lease = forest_->Admit(context, 0);
    EXPECT_TRUE(Step(*lease, kPages));
    forest_->EndStep(true);
    return computed_;
  }

  struct Running {
    Twins twins;
    std::unique_ptr<Lease> lease;
    std::vector<Token> generated;
  };

  // Checks a complete context against its meaning, then generates behind it and keeps that.
  void Finish(Running& job) {
    Stretch last = job.lease->Last();
    ASSERT_EQ(model_.Run(last.tokens, last.context, last.position),
              job.twins.plain.tokens.back().kv);
    if (job.generated.empty()) return;
    AppendSlice(job.lease->extra_pages(), 0, int(job.generated.size()), 0, last.context);
    model_.Run(job.generated, last.context, last.position + 1);
    job.lease->Keep(job.generated);
  }

  std::shared_ptr<Forest> forest_ = std::make_shared<Forest>(kPages, 1000);
  TrivialModel model_{kPages};
  int computed_ = 0;
};

TEST_F(ForestTest, SharingIsExactToTheToken) {
  EXPECT_EQ(Cost(Run(0, 30)), 30);
  EXPECT_EQ(Cost(Run(0, 17).Extend(std::vector{99, 98})), 2);
  EXPECT_EQ(Cost(Run(0, 23)), 0);
  EXPECT_EQ(forest_->Audit().cached, 32);
}

TEST_F(ForestTest, ASpanMovesWithoutACopy) {
  const Context opening = Run(0, 2);
  const std::vector spans = {Run(0, 22), opening.Extend(std::vector(10, 7))};
  const std::vector<Token> question = {1};
  EXPECT_EQ(Cost(Combine(Run(50, 5), opening, spans).Extend(question)), 5 + 2 + 30 + 1);
  EXPECT_EQ(Cost(Combine(Run(50, 5), opening, spans).Extend(question)), 0);
  EXPECT_EQ(Cost(Combine(Run(70, 9), opening, spans).Extend(question)), 9 + 1);
  EXPECT_EQ(forest_->Audit().high_water, 38 + 10);
}

TEST_F(ForestTest, ASpanAtEightPositionsAtOnceIsStoredOnce) {
  const std::vector span = {Run(0, 50)};
  std::vector<std::unique_ptr<Lease>> leases;
  for (int before = 1; before <= 8; ++before) {
    leases.push_back(forest_->Admit(Combine(Run(100, before), Run(0, 2), span), 0));
    Step(*leases.back(), kPages);
  }
  forest_->EndStep(true);
  EXPECT_EQ(computed_, 50 + 8);
  EXPECT_EQ(forest_->Audit().high_water, 50 + 8);
}

TEST_F(ForestTest, WhatIsHeldOutlastsWhatIsNot) {
  const Context held = Run(0, 10);
  Cost(held);
  for (Token first = 100; first < 1000; first += 100) Cost(Run(first, 50));
  EXPECT_EQ(Cost(held), 0);
  EXPECT_EQ(Cost(Run(100, 50)), 50);
}

TEST_F(ForestTest, TheCheapestToRecomputeGoesFirst) {
  Cost(Run(100, 60));
  Cost(Run(200, 20));
  Cost(Run(300, 50));
  EXPECT_EQ(Cost(Run(100, 60)), 0);
  EXPECT_EQ(Cost(Run(200, 20)), 20);
}

TEST_F(ForestTest, AJoinLeavesRoomForItsDocumentsInFewExtents) {
  forest_ = std::make_shared<Forest>(40'000, 5000);
  const auto compute = [&](const Context& context) {
    const auto lease = forest_->Admit(context, 0);
    int budget = 1000;
    std::vector<Stretch> stretches;
    EXPECT_TRUE(lease->Claim(budget, stretches));
    forest_->EndStep(true);
    return Joined(lease->Pages()).size();
  };
  size_t extents = 0;
  for (Token document = 0; document < 60; ++document) {
    const Context anchor = Run(document, 950 + document % 50);
    extents += compute(anchor);
    for (Token partner = 0; partner < 300; ++partner)
      compute(anchor.Extend(std::vector<Token>(5 + partner * 7 % 13, partner)));
  }
  EXPECT_LT(extents, 60 * 10);
}

TEST_F(ForestTest, AJobWaitsForOtherJobsButNeverForHandles) {
  const Context held = Run(0, 100);
  auto lease = forest_->Admit(held, 5);
  Step(*lease, kPages);
  forest_->EndStep(true);
  EXPECT_EQ(forest_->Admit(Run(200, 10), 6), nullptr);
  lease.reset();
  EXPECT_EQ(Cost(Run(200, kPages)), kPages);
  EXPECT_EQ(Cost(held), 100);
}

TEST_F(ForestTest, RandomOperationsAgreeWithATrivialModel) {
  RandomContexts random(forest_->Root(), 1);
  std::vector<Twins> held;
  std::vector<Running> running;
  int finished = 0;
  for (int operation = 0; operation < 20'000; ++operation) {
    const int choice = random.Below(10);
    if (choice < 2 && held.size() < 12) {
      held.push_back(random.Next(held));
      ASSERT_EQ(held.back().context.position(), held.back().plain.position);
      ASSERT_EQ(held.back().context.size(), held.back().plain.tokens.size());
    } else if (choice < 4 && !held.empty()) {
      held.erase(held.begin() + random.Below(held.size()));
    } else if (choice < 6) {
      Running job = {random.Next(held)};
      if (random.Below(2) == 0) job.generated = random.Tokens(6);
      job.lease = forest_->Admit(job.twins.context, int(job.generated.size()) + random.Below(3));
      ASSERT_TRUE(job.lease || !running.empty());
      if (job.lease) running.push_back(std::move(job));
    } else if (!running.empty()) {
      const auto job = running.begin() + random.Below(running.size());
      const bool ready = Step(*job->lease, 1 + random.Below(20));
      // Another thread may split a node while a step runs.
      random.Next(held);
      const bool completed = random.Below(8) > 0;
      forest_->EndStep(completed);
      if (ready && completed) {
        ASSERT_NO_FATAL_FAILURE(Finish(*job));
        ++finished;
      }
      if ((ready && completed) || random.Below(20) == 0) running.erase(job);
    }
    const Forest::Census census = forest_->Audit();
    ASSERT_EQ(census.free + census.cached + census.held, kPages);
  }
  EXPECT_GT(finished, 2000);
  running.clear();
  held.clear();
  EXPECT_EQ(forest_->Audit().held, 0);
  Cost(Run(9, kPages));
  EXPECT_EQ(forest_->Audit().nodes, 2);
}

}  // namespace
}  // namespace spanwise
