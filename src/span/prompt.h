// A question with values in it: what PROMPT(...), a tuple or a plain string stands for in SQL.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace spanwise {

// literals[0], then values[slots[0]], then literals[1], and so on. A value may fill several slots.
// A plain string is one literal and no slot.
struct Prompt {
  std::vector<std::string> literals;  // One more than `slots`.
  std::vector<int> slots;
  std::vector<std::string> values;

  auto operator<=>(const Prompt&) const = default;
};

// Reads a template with the placeholders {0}, {1}, …, in which {{ and }} are braces. The caller
// adds `value_count` values, which are never scanned. Throws an Error for a placeholder with no
// value, a value with no placeholder, or a stray brace.
Prompt ParsePromptTemplate(std::string_view text, size_t value_count);

}  // namespace spanwise
