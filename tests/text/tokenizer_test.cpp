#include "text/tokenizer.h"

#include <tuple>

#include "base/json.h"
#include "support/testing.h"

namespace spanwise {
namespace {

class TokenizerTest : public testing::TestWithParam<std::string> {
 protected:
  const Tokenizer tokenizer_{Fixture("models/" + GetParam())};
  const Json expected_ = ReadJsonFile(Fixture("text/" + GetParam() + ".json"));
};

INSTANTIATE_TEST_SUITE_P(Families, TokenizerTest,
                         testing::Values("llama", "llama3", "granite", "qwen2", "qwen3"));

TEST_P(TokenizerTest, EncodesAsTokenizersDoes) {
  ASSERT_GT(expected_["encode"].size(), 50);
  for (const Json& entry : expected_["encode"]) {
    EXPECT_EQ(Json(tokenizer_.Encode(entry[0].get<std::string>())), entry[1]) << entry[0];
  }
}

TEST_P(TokenizerTest, DecodesAsTokenizersDoes) {
  ASSERT_GT(expected_["decode"].size(), 20);
  for (const Json& entry : expected_["decode"]) {
    EXPECT_EQ(tokenizer_.Decode(entry[0].get<std::vector<Token>>()), entry[1].get<std::string>());
  }
}

TEST_P(TokenizerTest, ControlTokensAreNeitherMadeFromTextNorShown) {
  const Json file = ReadJsonFile(Fixture("models/" + GetParam() + "/tokenizer.json"));
  for (const Json& added : file["added_tokens"]) {
    const std::string spelling = added["content"];
    const Token token = added["id"];
    EXPECT_EQ(tokenizer_.FindControl(spelling), token);
    EXPECT_LT(token, tokenizer_.size());
    EXPECT_EQ(tokenizer_.Decode(tokenizer_.Encode(spelling)), spelling);
    EXPECT_EQ(tokenizer_.Decode({&token, 1}), "");
  }
  EXPECT_EQ(tokenizer_.FindControl("Yes"), std::nullopt);
}

TEST_P(TokenizerTest, DecodeIgnoresUnknownIds) {
  const std::vector<Token> tokens = {-1, tokenizer_.Encode("Yes").at(0), tokenizer_.size()};
  EXPECT_EQ(tokenizer_.Decode(tokens), "Yes");
}

TEST_P(TokenizerTest, RefusesTextThatIsNotUtf8) {
  for (const char* text : {"ok\xFF", "ok\xC3", "ok\xC0\x80", "ok\xED\xA0\x80"}) {
    EXPECT_TRUE(FailsWith([&] { tokenizer_.Encode(text); }, "not UTF-8 at byte 2"));
  }
}

// In quadratic time, any of these would take minutes.
TEST_P(TokenizerTest, ReadsVeryLongRuns) {
  for (const std::string unit : {"the", " ", "\n ", "7", "\u0301\u0323"}) {
    std::string text;
    while (text.size() < 300'000) text += unit;
    const std::vector<Token> tokens = tokenizer_.Encode(text += "z");
    EXPECT_EQ(tokenizer_.Decode(tokens).size(), text.size()) << unit;
    EXPECT_GE(tokens.size() * tokenizer_.longest_token(), text.size());
  }
}

// A folder with Qwen2's tokenizer.json, with `value` at `pointer`.
void WriteEdited(const TempFolder& folder, const std::string& pointer, const Json& value) {
  Json file = ReadJsonFile(Fixture("models/qwen2/tokenizer.json"));
  file[Json::json_pointer(pointer)] = value;
  folder.Write("tokenizer.json", file.dump());
}

TEST(TokenizerFileTest, RefusesByNameWhatItCannotFollow) {
  const std::string split = "/pre_tokenizer/pretokenizers/0";
  const std::string byte_level = "/pre_tokenizer/pretokenizers/1";
  const std::vector<std::tuple<std::string, Json, std::string>> cases = {
      {"/model/byte_fallback", true, "SentencePiece"},
      {"/model/type", "WordPiece", "WordPiece"},
      {"/model/dropout", 0.1, "dropout"},
      {"/model/continuing_subword_prefix", "##", "continuing_subword_prefix"},
      {"/model/vocab/Yes", 1 << 30, "out of range"},
      {"/model/vocab/Yes", -1, "out of range"},
      {"/model/vocab/Yes", 0, "repeated"},
      {"/model/merges/0", "no-space", "not a pair"},
      {"/model/merges/0", "q q", "not in its vocabulary"},
      {"/model/merges", 7, "malformed"},
      {"/model", nullptr, "malformed"},
      {"/normalizer/type", "NFKC", "NFKC"},
      {"/decoder/type", "Metaspace", "Metaspace"},
      {"/pre_tokenizer", nullptr, "no ByteLevel"},
      {split + "/type", "Whitespace", "Whitespace"},
      {split + "/pattern/Regex", "\\w+", "Split pattern"},
      {split + "/behavior", "Removed", "isolate"},
      {byte_level + "/add_prefix_space", true, "add_prefix_space"},
      {byte_level + "/use_regex", true, "use_regex"},
      {"/added_tokens/0/rstrip", true, "rstrip"},
      {"/added_tokens/0/id", 9999, "wrong id"},
      {"/added_tokens/4/content", "word", "not a control token"},
  };
  const TempFolder folder;
  const auto open = [&] { const Tokenizer tokenizer(folder.path()); };
  EXPECT_TRUE(FailsWith(open, "tokenizer.json"));
  for (const auto& [pointer, value, cause] : cases) {
    WriteEdited(folder, pointer, value);
    EXPECT_TRUE(FailsWith(open, cause)) << pointer;
  }
}

TEST(TokenizerFileTest, NoMergeMakesAControlToken) {
  const Tokenizer original(Fixture("models/qwen2"));
  const Token yes = original.Encode("Yes").at(0);
  const TempFolder folder;
  WriteEdited(folder, "/added_tokens/-", {{"id", yes}, {"content", "Yes"}, {"special", true}});
  const Tokenizer edited(folder.path());
  EXPECT_EQ(edited.FindControl("Yes"), yes);
  EXPECT_EQ(edited.Decode(edited.Encode("Yes")), "Yes");
}

}  // namespace
}  // namespace spanwise
