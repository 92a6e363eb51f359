#include "span/token_cache.h"

#include "support/span_queries.h"

namespace spanwise {
namespace {

// How many of 5,000 texts are kept, beside one that is used all along.
int CountKept(TokenCache& cache, size_t tokens_in_text) {
  const auto tokens = std::make_shared<const std::vector<Token>>(tokens_in_text);
  cache.Add(DigestOf("often"), tokens);
  for (int text = 0; text < 5000; ++text) {
    cache.Add(DigestOf(std::to_string(text)), tokens);
    EXPECT_NE(cache.Find(DigestOf("often")), nullptr);
  }
  return static_cast<int>(tokens.use_count()) - 1;
}

TEST(TokenCache, IsBoundedInBytes) {
  TokenCache cache;
  const int kept = CountKept(cache, 25'000);
  EXPECT_GE(kept, 160);
  EXPECT_LE(kept, 2 * 161);
}

TEST(TokenCache, KeepsFewTextsOnAServer) {
  Settings settings = ModelSettings("llama");
  EXPECT_GT(CountKept(SpanEngine(settings).tokens(), 10), 5000);
  settings.is_shared = true;
  const int kept = CountKept(SpanEngine(settings).tokens(), 10);
  EXPECT_GE(kept, 1024);
  EXPECT_LE(kept, 2048);
}

}  // namespace
}  // namespace spanwise
