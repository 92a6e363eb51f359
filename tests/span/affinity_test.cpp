#include "span/remote/affinity.h"

#include <algorithm>
#include <map>
#include <random>

#include "support/testing.h"

namespace spanwise {
namespace {

uint64_t Send(AffinityKeys& keys, const std::vector<int>& spans) {
  std::string text = "(g (+";
  for (const int span : spans) text += Concatenate(" (user \"", span, "\")");
  const SpanNode query = ParseSpanQuery(text + "))");
  return keys.Next(PlanSpanQuery(query, {}));
}

uint64_t OwnKey(const std::vector<int>& spans) {
  AffinityKeys keys;
  return Send(keys, spans);
}

TEST(Affinity, AQueryFollowsHalfOfItsSpansButNotFewer) {
  AffinityKeys keys;
  for (int n = 0; n < 200; n += 10) {
    const uint64_t key = Send(keys, {n, n + 1, n + 2, n + 3});
    EXPECT_EQ(key, OwnKey({n + 3, n + 2, n + 1, n}));
    EXPECT_EQ(Send(keys, {n + 2, n + 3, n + 4, n + 5}), key);
    EXPECT_EQ(Send(keys, {n + 4, n + 5}), key);
    for (const std::vector<int>& spans :
         {std::vector{n, n + 6}, {n + 1, n + 2, n + 7, n + 8, n + 9}})
      EXPECT_EQ(Send(keys, spans), OwnKey(spans));
  }
}

TEST(Affinity, ARepeatedQueryKeepsAKeyThatItHasFollowed) {
  for (int n = 0; n < 100; n += 10) {
    AffinityKeys keys;
    const uint64_t key = Send(keys, {n, n + 1, n + 2, n + 3});
    for (int i = 0; i < 50; ++i) ASSERT_EQ(Send(keys, {n + 2, n + 3, n + 4, n + 5}), key);
  }
}

TEST(Affinity, SpansThatAreInEveryQueryDrawNoMoreToOneKeyThanTheirHashDoes) {
  constexpr int kQueries = 200;
  for (int shared = -40; shared < 0; shared += 2) {
    AffinityKeys keys;
    std::map<uint64_t, int> followed;
    for (int n = 0; n < 2 * kQueries; n += 2) {
      const std::vector spans = {shared, shared + 1, n, n + 1};
      if (const uint64_t key = Send(keys, spans); key != OwnKey(spans)) ++followed[key];
    }
    for (const auto& [key, count] : followed) EXPECT_LE(count, 2 + kQueries / 8);
  }
}

TEST(Affinity, UnrelatedQueriesDoNotDriftToOneKey) {
  AffinityKeys keys;
  std::mt19937 random(1);
  std::map<uint64_t, int> counts;
  for (int i = 0; i < 3000; ++i) {
    std::vector<int> spans(4);
    for (int& span : spans) span = static_cast<int>(random() % 256);
    ++counts[Send(keys, spans)];
  }
  for (const auto& [key, count] : counts) EXPECT_LT(count, 300);
}

}  // namespace
}  // namespace spanwise
