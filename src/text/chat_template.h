#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "base/json.h"
#include "text/chat_layout.h"

namespace spanwise {

struct ChatMessage {
  Role role;
  std::string content;
};

// "system", "user" or "assistant".
std::string RoleSpelling(Role role);

// A model's Jinja chat template. Each function throws an Error with a cause.
class ChatTemplate {
 public:
  explicit ChatTemplate(const std::filesystem::path& folder);

  // The prompt for an answer to `chat`, with thinking off and without today's date. Nothing, if the
  // template rejects such a chat.
  std::optional<std::string> Render(std::span<const ChatMessage> chat) const;

 private:
  std::string source_;
  Json variables_;
};

}  // namespace spanwise
