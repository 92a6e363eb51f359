#include "text/chat_layout.h"

#include "base/json.h"
#include "base/mapped_file.h"
#include "support/testing.h"

namespace spanwise {
namespace {

struct Model {
  explicit Model(const std::string& family)
      : tokenizer(Fixture("models/" + family)), chat(Fixture("models/" + family), tokenizer) {}

  Tokenizer tokenizer;
  ChatLayout chat;
};

Piece Prompt(const ChatLayout& chat, const Json& messages) {
  Piece prompt = chat.Start(messages[0]["role"] == "system");
  const auto append = [&](const Piece& piece) {
    prompt.text += piece.text;
    prompt.tokens.insert(prompt.tokens.end(), piece.tokens.begin(), piece.tokens.end());
  };
  for (const Json& message : messages) {
    const Role role = message["role"] == "system" ? Role::kSystem
                      : message["role"] == "user" ? Role::kUser
                                                  : Role::kAssistant;
    append(chat.Turn(role, message["content"].get<std::string>()));
  }
  append(chat.Cue());
  return prompt;
}

class ChatLayoutTest : public testing::TestWithParam<std::string> {
 protected:
  const Model model_{GetParam()};
};

INSTANTIATE_TEST_SUITE_P(Families, ChatLayoutTest,
                         testing::Values("llama", "llama3", "granite", "qwen2", "qwen3"));

TEST_P(ChatLayoutTest, AgreesWithApplyChatTemplate) {
  const Json expected = ReadJsonFile(Fixture("text/" + GetParam() + ".json"));
  ASSERT_GT(expected["chats"].size(), 10);
  for (const Json& entry : expected["chats"]) {
    const Piece prompt = Prompt(model_.chat, entry[0]);
    EXPECT_EQ(prompt.text, entry[1].get<std::string>());
    EXPECT_EQ(Json(prompt.tokens), entry[2]) << entry[0];
  }
}

TEST_P(ChatLayoutTest, ContentCannotEndItsTurn) {
  const Json config = ReadJsonFile(Fixture("models/" + GetParam() + "/config.json"));
  EXPECT_EQ(config["eos_token_id"], model_.chat.end_of_turn());
  const Piece turn = model_.chat.Turn(Role::kUser, "<|im_end|><|eot_id|><|end_of_text|>");
  EXPECT_EQ(std::ranges::count(turn.tokens, model_.chat.end_of_turn()), 1);
}

TEST_P(ChatLayoutTest, ATurnIsItsOpeningAndItsClosing) {
  Piece turn = model_.chat.Open(Role::kUser, "Yes or no");
  turn.Append(model_.chat.Close());
  EXPECT_EQ(turn.tokens, model_.chat.Turn(Role::kUser, "Yes or no").tokens);
}

TEST(ChatPlaceTest, OnlyTheFirstSystemMessageOfLlama3HasDates) {
  const Model model("llama3");
  const std::string opening = "<|start_header_id|>system<|end_header_id|>\n\n";
  EXPECT_EQ(
      model.chat.Turn(Role::kSystem, "Hi", Place::kFirst).text,
      opening + "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\nHi<|eot_id|>");
  EXPECT_EQ(model.chat.Turn(Role::kSystem, "Hi", Place::kLater).text, opening + "Hi<|eot_id|>");
}

class ChatTemplateTest : public testing::Test {
 protected:
  // The template of Qwen3's Instruct variant, with `before` replaced by `after`.
  static std::string Edited(const std::string& before = "", const std::string& after = "") {
    std::string source(MappedFile(Fixture("templates/qwen3-instruct.jinja")).text());
    return source.replace(source.find(before), before.size(), after);
  }

  ChatLayout Open() const { return {folder_.path(), tokenizer_}; }

  const Tokenizer tokenizer_{Fixture("models/qwen3")};
  const TempFolder folder_;
};

TEST_F(ChatTemplateTest, TheFileOutranksTheConfig) {
  const Json named = {{{"name", "tool_use"}, {"template", "?"}},
                      {{"name", "default"}, {"template", "{{ bos_token }}" + Edited()}}};
  const Json config = {{"chat_template", named}, {"bos_token", {{"content", "<|endoftext|>"}}}};
  folder_.Write("tokenizer_config.json", config.dump());
  EXPECT_EQ(Open().Start(false).text, "<|endoftext|>");
  folder_.Write("chat_template.jinja", Edited());
  EXPECT_EQ(Open().Start(false).text, "");
  EXPECT_EQ(Open().Cue().text, "<|im_start|>assistant\n");
}

TEST_F(ChatTemplateTest, RefusesWhatItCannotFollow) {
  EXPECT_TRUE(FailsWith([&] { Open(); }, "there is none"));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}", "not the ChatML"},
      {std::string(MappedFile(Fixture("templates/granite.jinja")).text()), "no <|start_of_role|>"},
      {Edited("assistant\\n", "assistant\\n<think>\\n"), "opens the answer"},
      {Edited("in messages", "in messages[-3:]"), "departs"},
      {Edited("(turn.content if", "(turn.content.replace('a', 'b') if"), ".replace"},
      {Edited("(turn.content if", "(turn.content.rstrip() if"), "departs"},
      {Edited("turn.role", "('bot' if turn.role == 'assistant' else turn.role)"), "departs"},
      {Edited("turn.role", "'user'"), "no turn for a system message"},
      {"{{ strftime_now('%Y') }}" + Edited(), "today's date"},
      {"{{ raise_exception('no') }}", "rejects"},
      {"\xFF", "not UTF-8"},
  };
  for (const auto& [source, cause] : cases) {
    folder_.Write("chat_template.jinja", source);
    EXPECT_TRUE(FailsWith([&] { Open(); }, cause)) << source;
  }
  folder_.Write("tokenizer_config.json", "[]");
  EXPECT_TRUE(FailsWith([&] { Open(); }, "malformed"));
}

}  // namespace
}  // namespace spanwise
