#include "text/chat_template.h"

#include <array>

#include "base/error.h"
#include "base/mapped_file.h"
#include "text/jinja/render.h"

namespace spanwise {
namespace {

// A way in which a template states today's date, and what we write instead.
struct DateRule {
  std::string_view before;
  std::string_view after;
  std::string_view replacement;
};

constexpr std::array<DateRule, 3> kDateRules = {{
    // Granite's sentence is dropped.
    {"Today's Date: ", ".\n", ""},
    {"Today's Date: ", ". ", ""},
    // Llama 3 gets the date that its own templates use when they have no clock.
    {"Today Date: ", "", "Today Date: 26 Jul 2024"},
}};

std::string WithoutToday(std::string text) {
  for (const DateRule& rule : kDateRules) {
    const std::string phrase = std::string(rule.before).append(jinja::kToday).append(rule.after);
    if (const size_t at = text.find(phrase); at != text.npos) {
      text.replace(at, phrase.size(), rule.replacement);
    }
  }
  if (text.find(jinja::kToday) != text.npos) throw Error("it depends on today's date");
  return text;
}

bool Exists(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

std::string ReadSource(const std::filesystem::path& folder, const Json& config) {
  if (const auto path = folder / "chat_template.jinja"; Exists(path)) {
    return std::string(MappedFile(path).text());
  }
  const Json source = config.value("chat_template", Json::array());
  if (source.is_string()) return source;
  for (const Json& named : source) {
    if (named.at("name") == "default") return named.at("template");
  }
  throw Error("there is none in chat_template.jinja or tokenizer_config.json; ",
              "use an instruction-tuned model");
}

}  // namespace

std::string RoleSpelling(Role role) {
  return role == Role::kSystem ? "system" : role == Role::kUser ? "user" : "assistant";
}

ChatTemplate::ChatTemplate(const std::filesystem::path& folder)
    : variables_({{"add_generation_prompt", true},
                  {"enable_thinking", false},
                  {"tools", nullptr},
                  {"documents", nullptr}}) {
  try {
    Json config = Json::object();
    for (const char* name : {"special_tokens_map.json", "tokenizer_config.json"}) {
      if (Exists(folder / name)) config.update(ReadJsonFile(folder / name));
    }
    source_ = ReadSource(folder, config);
    for (const char* name : {"bos_token", "eos_token", "pad_token", "unk_token"}) {
      const Json token = config.value(name, Json());
      if (!token.is_null()) variables_[name] = token.is_object() ? token.at("content") : token;
    }
  } catch (const Json::exception& error) {
    throw Error("tokenizer_config.json is malformed: ", Describe(error));
  }
}

std::optional<std::string> ChatTemplate::Render(std::span<const ChatMessage> chat) const {
  Json variables = variables_;
  for (const auto& [role, content] : chat) {
    variables["messages"].push_back({{"role", RoleSpelling(role)}, {"content", content}});
  }
  const std::optional<std::string> text = jinja::Render(source_, variables);
  if (!text) return std::nullopt;
  return WithoutToday(*text);
}

}  // namespace spanwise
