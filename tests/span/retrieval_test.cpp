#include <algorithm>
#include <random>

#include "span/retrieval/chunks.h"
#include "support/span_queries.h"

namespace spanwise {
namespace {

const std::string kBert = Fixture("models/bert");

TEST(WordPiece, AgreesWithTokenizers) {
  const WordPiece tokenizer(kBert);
  const Json expected = ReadJsonFile(kBert + "/expected.json");
  for (const Json& entry : expected["encode"]) {
    EXPECT_EQ(tokenizer.Encode(entry[0].get<std::string>()), entry[1].get<std::vector<Token>>())
        << entry[0];
  }
}

TEST(Embedder, AgreesWithSentenceTransformersAloneAndInABatch) {
  const Json expected = ReadJsonFile(kBert + "/expected.json")["embed"];
  std::vector<std::string_view> texts;
  for (int round = 0; round < 5; ++round) {
    for (const Json& entry : expected) texts.emplace_back(entry[0].get_ref<const std::string&>());
  }
  for (const std::string& kernels : RunnableKernels()) {
    Embedder embedder({.kernels = kernels, .threads = 3}, kBert);
    const std::vector<float> all = embedder.Embed(texts);
    for (size_t i = 0; i < texts.size(); ++i) {
      const std::vector<float> alone = embedder.Embed({&texts[i], 1});
      for (size_t j = 0; j < alone.size(); ++j) {
        ASSERT_NEAR(alone[j], expected[i % expected.size()][1][j], 1e-5) << kernels << texts[i];
        ASSERT_EQ(alone[j], all[i * alone.size() + j]);
      }
    }
  }
  EXPECT_TRUE(FailsWith([] { Embedder({}, Fixture("models/llama")); }, "model_type is \"llama\""));
}

TEST(Passages, FitAndLoseNothingButWhiteSpace) {
  const WordPiece tokenizer(kBert);
  const std::vector<std::string> pieces = {"word",  " ",    " ",    ". ",
                                           "\n",    "\r\n", "\n\n", "\n# ",
                                           "é",     "東京", "#",    std::string(900, 'x'),
                                           "!!!!!!"};
  const auto ink = [](std::string text) {
    std::erase_if(text, [](char c) { return c == ' ' || c == '\n' || c == '\r'; });
    return text;
  };
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::string text;
    for (size_t count = random() % 100; count > 0; --count)
      text += pieces[random() % pieces.size()];
    const size_t most = 8 + random() % 60;
    std::string joined;
    for (const std::string& passage : CutIntoPassages(text, tokenizer, most)) {
      ASSERT_LE(tokenizer.Encode(passage).size(), most) << passage;
      ASSERT_FALSE(passage.empty());
      joined += passage;
    }
    ASSERT_EQ(ink(joined), ink(text));
  }
}

TEST(Passages, BreakAtHeadingsAndThenAtParagraphs) {
  const WordPiece tokenizer(kBert);
  EXPECT_EQ(CutIntoPassages("# A\r\n\r\n## B\r\n\r\nc\r\n\r\nd\r\n## E\r\nf", tokenizer, 50),
            (std::vector<std::string>{"# A\n\n## B\n\nc\n\nd", "## E\nf"}));
  EXPECT_EQ(CutIntoPassages("a b c\n\nd e. f g. h i\n\nj", tokenizer, 9),
            (std::vector<std::string>{"a b c", "d e. f g. h i\n\nj"}));
}

class Retrieval : public testing::Test {
 protected:
  static Settings WithEmbedder() {
    Settings settings = ModelSettings("llama");
    settings.embedding_model = kBert;
    return settings;
  }

  void Save(const std::vector<Corpus::Document>& documents) {
    Corpus(documents, engine_.models().OpenEmbedder(), kBert).Save(file_);
  }

  // Whether the two inputs are the same prompt.
  bool Same(const std::string& input, const std::string& other) {
    RunText(engine_, Greedy(other), kFast);
    return RunText(engine_, Greedy(input), kFast).stats.fresh_tokens == 1;
  }

  SpanEngine engine_{WithEmbedder()};
  TempFolder folder_;
  const std::string file_ = folder_.path() / "corpus";
  const std::string search_ = "(retrieve " + Json(file_).dump() + " \"the road\" :k 1)";
};

TEST_F(Retrieval, YieldsTheNearestPassagesOfTheFileAsItIsNow) {
  Save({{"", "a wall"}, {"", "the road"}, {"", "the road"}, {"Title", "some rain"}});
  EXPECT_EQ(Corpus(file_).passages(),
            (std::vector<std::string>{"a wall", "the road", "Title: some rain"}));
  EXPECT_TRUE(Same("(+ " + search_ + ")", "(+ (user \"the road\"))"));
  EXPECT_TRUE(Same("(user \"See:\" " + search_ + ")", User("See:\nthe road\n")));
  Save({{"", "a new text"}});
  EXPECT_TRUE(Same(search_, User("a new text")));
}

TEST_F(Retrieval, AugmentIsAPlusOfADocumentsPassages) {
  EXPECT_TRUE(Same(R"((augment (user "n: # B\nb") "n" "# A\na\n# B\nb\n# C\nc" :k 1))",
                   R"((+ (user "n: # B\nb")))"));
}

TEST_F(Retrieval, NamesWhatIsWrongWithAFile) {
  const auto refused = [&](std::string_view cause) {
    return FailsWith([&] { RunText(engine_, Greedy(search_)); }, cause);
  };
  EXPECT_TRUE(refused("There is no corpus"));
  Save({{"", "the road"}});
  std::fstream(file_, std::ios::in | std::ios::out).seekp(200) << "damage";
  EXPECT_TRUE(refused("is damaged"));
  folder_.Write("corpus", "spanwise corpus 2\n");
  EXPECT_TRUE(refused("of a later version"));
  folder_.Write("corpus", "the road");
  EXPECT_TRUE(refused("some other kind of file"));
}

}  // namespace
}  // namespace spanwise
