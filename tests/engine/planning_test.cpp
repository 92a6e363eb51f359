#include "engine/cost_model.h"
#include "engine/memory_plan.h"
#include "support/testing.h"

namespace spanwise {
namespace {

constexpr int64_t kGigabyte = 1'000'000'000;
constexpr MemoryNeeds kNeeds = {.weights = 3 * kGigabyte, .page = 100'000};

TEST(MemoryPlan, KvTakesAQuarterOfWhatTheModelLeavesOrWhatIsSet) {
  const MemoryLimits roomy = {23'200'000'000, 20 * kGigabyte};
  EXPECT_EQ(PlanKvPages({}, kNeeds, roomy), 50'000);
  EXPECT_EQ(PlanKvPages({.kv_memory = kGigabyte / 2}, kNeeds, roomy), 5'000);
  EXPECT_EQ(PlanKvPages({}, kNeeds, {roomy.total, 3'500'000'000}), 3'000);
}

TEST(MemoryPlan, OnAGpuKvTakesHalfOfWhatIsFree) {
  const Settings gpu = {.device = "cuda"};
  EXPECT_EQ(PlanKvPages(gpu, kNeeds, {80 * kGigabyte, 44 * kGigabyte}), 200'000);
  EXPECT_TRUE(FailsWith(
      [&] {
        PlanKvPages(gpu, kNeeds, {80 * kGigabyte, kGigabyte});
      },
      "too large for the GPU's memory: in bf16 it needs 4.0 GB"));
}

TEST(MemoryPlan, HasRoomForTheLogitsOfAStepOfDrafts) {
  const Settings settings = Settings{.device = "cpu"}.Resolved();
  const auto buffers = [&](int vocabulary) {
    return NeedsOf(settings, {2, 64, 128, 2, 2, 32, vocabulary}, *NewBackend(settings)).buffers;
  };
  EXPECT_GE(buffers(200'000) - buffers(100'000),
            int64_t{settings.step_tokens} * 100'000 * sizeof(float));
}

TEST(MemoryPlan, WhatDoesNotFitIsRefused) {
  const auto plan = [](int64_t kv_memory, int64_t available) {
    return [=] { PlanKvPages({.kv_memory = kv_memory}, kNeeds, {available, available}); };
  };
  EXPECT_TRUE(FailsWith(plan(0, 2 * kGigabyte), "too large for memory: in int8 it needs 3.2 GB"));
  EXPECT_TRUE(FailsWith(plan(2 * kGigabyte, 4 * kGigabyte), "kv_memory is 2.0 GB"));
  EXPECT_TRUE(FailsWith(plan(10, 4 * kGigabyte), "Raise it"));
}

// Qwen3-4B in FP8 on an H100, over 5,000 reviews, has the published figure 6.64 s. That is for the
// reviews' own lengths, whose spread adds a little attention.
TEST(CostModel, PrefillIsBoundByArithmeticAndDecodingByMemory) {
  const ModelConfig qwen = {36, 2560, 9728, 32, 8, 128, 151'936};
  const CostModel cost = H100Cost(qwen);
  const double tokens = 1'759'233;
  EXPECT_NEAR(cost.Seconds({tokens, tokens * (tokens / 5000 + 1) / 2}), 6.64, 0.02);
  EXPECT_NEAR(cost.Seconds({.tokens = 1, .samples = 1}), 4.02e9 / 3.35e12, 1e-5);
}

}  // namespace
}  // namespace spanwise
