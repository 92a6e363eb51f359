// The one exception for failures that a user can cause, and the means to word it.
#pragma once

#include <cstdint>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace spanwise {

// The parts, streamed one after another.
template <class... Parts>
std::string Concatenate(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// The items' names, with `gap` between them.
template <class Items, class Name = std::identity>
std::string ListOf(const Items& items, Name name = {}, std::string_view gap = ", ") {
  std::string list;
  for (std::string_view before; const auto& item : items)
    list.append(std::exchange(before, gap)).append(std::invoke(name, item));
  return list;
}

// A failed query. The message is one line that names the thing, the cause and the way out.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(std::string_view first, const Parts&... rest)
      : std::runtime_error(Concatenate(first, rest...)) {}
};

// "9,412".
std::string FormatCount(int64_t count);

// "2.6 GB", in powers of 1,000.
std::string FormatBytes(int64_t bytes);

// "0.042 s", "6.64 s", "3 min 20 s", "1,204 h 5 min".
std::string FormatDuration(double seconds);

// At most `size` bytes of UTF-8 `text`, cut between characters.
std::string_view Shorten(std::string_view text, size_t size);

// The start of UTF-8 `text` in double quotes, on one line, cut between characters.
std::string Excerpt(std::string_view text);

}  // namespace spanwise
