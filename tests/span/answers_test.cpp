#include <algorithm>
#include <array>
#include <random>

#include "span/run/stops.h"
#include "span/run/votes.h"
#include "support/span_queries.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

TEST(Votes, CompareWhatFollowsTheMarkAndIgnoreOrder) {
  std::vector<std::string> answers = {"So answer: 7", "Answer: 3. No, ANSWER: seven.\nBye",
                                      "Answer:\nSeven", "seven"};
  std::ranges::sort(answers);
  do {
    const SpanGeneration vote = Vote(answers, "Answer:");
    EXPECT_EQ(vote.text, "Seven");
    EXPECT_EQ(vote.probabilities, (decltype(vote.probabilities){{"Seven", 0.5}, {"7", 0.25}}));
  } while (std::ranges::next_permutation(answers).found);
  EXPECT_EQ(Vote(std::vector<std::string>{"b", " a. "}, "").text, "a");
  EXPECT_EQ(Vote(std::vector<std::string>{"b"}, "Answer:").text, "");
}

TEST(Stops, HoldBackWhatCouldStillBecomeOne) {
  const std::vector<std::string> stops = {"END", "\n\n"};
  EXPECT_EQ(Settled("a EN", stops, false), "a ");
  EXPECT_EQ(Settled("a EN", stops, true), "a EN");
  EXPECT_EQ(Settled("a\n\nb END", stops, true), "a");
  EXPECT_EQ(Settled("é\xEF\xBF\xBD", stops, false), "é");
}

TEST(Stops, SettleTokenByTokenAsForTheWholeText) {
  // Parts of é, €, U+FFFD and an emoji, and bytes that begin nothing or too long a form.
  constexpr std::array kParts = {"a",    "b",    "é",    "€",    "\xC3",     "\xA9",
                                 "\xE2", "\x82", "\xAC", "\xEF", "\xBF\xBD", "\xF0\x9F",
                                 "\x98", "\xFF", "\xC0", "\xED", "\xE0",     "\xF4"};
  const std::vector<std::vector<std::string>> lists = {{},
                                                       {"aab", "aba"},
                                                       {"é€", "bbbb"},
                                                       {"a\xEF\xBF\xBD"
                                                        "b"}};
  std::mt19937 random(1);
  for (int round = 0; round < 4000; ++round) {
    const std::vector<std::string>& stops = lists[round % lists.size()];
    const size_t kinds = round % 3 == 0 ? 6 : kParts.size();
    Settler settler(stops);
    std::string bytes;
    std::string given;
    for (int count = 0; count < 20; ++count) {
      std::string token;
      for (size_t parts = random() % 4; parts > 0; --parts) token += kParts.at(random() % kinds);
      const std::string piece = settler.Add(token);
      const std::string all = RepairUtf8(bytes += token);
      ASSERT_EQ(piece, RepairUtf8(piece));
      ASSERT_EQ(given += piece, Settled(all, stops, false));
      ASSERT_EQ(settler.holds_back(), given.size() < all.size());
    }
  }
}

TEST(Streaming, GivesTheResultsTextInValidPiecesAndStopsWhereAsked) {
  SpanEngine engine(ModelSettings("llama"));
  int stopped = 0;
  for (int seed = 0; seed < 30; ++seed) {
    const std::string sample =
        Concatenate("(g (user \"a\") :temperature 3 :max_tokens 40 :seed ", seed);
    std::string streamed;
    int pieces = 0;
    const SpanWatch watch = {.on_text = [&](std::string_view piece) {
      EXPECT_NO_THROW(Json(piece).dump());
      streamed += piece;
      ++pieces;
    }};
    const SpanResult result =
        PreparedQuery(engine, ParseSpanQuery("(x " + sample + " :stop [\"e \" \"th\"]) " +
                                             Greedy(Greedy(User("b"))) + ")"))
            .Run({}, watch);
    EXPECT_EQ(streamed, result.text);
    EXPECT_GT(pieces, 0);
    const std::string whole = RunText(engine, sample + ")").result.text;
    const size_t end = std::min(whole.find("e "), whole.find("th"));
    EXPECT_EQ(result.generations[0].text, whole.substr(0, end));
    if (end == whole.npos) continue;
    EXPECT_EQ(result.generations[0].finish_reason, FinishReason::kStop);
    ++stopped;
  }
  EXPECT_GT(stopped, 5);
}

}  // namespace
}  // namespace spanwise
