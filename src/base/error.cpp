#include "base/error.h"

#include <algorithm>
#include <array>
#include <iomanip>

namespace spanwise {

std::string FormatCount(int64_t count) {
  std::string digits = std::to_string(count);
  const size_t first = count < 0 ? 1 : 0;
  for (size_t end = digits.size(); end > first + 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string FormatBytes(int64_t bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1000 && unit + 1 < kUnits.size(); ++unit) amount /= 1000;
  std::ostringstream text;
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << amount << ' ' << kUnits[unit];
  return text.str();
}

std::string Excerpt(std::string_view text) {
  constexpr size_t kLongest = 48;
  size_t end = std::min(text.size(), kLongest);
  while (end > 0 && end < text.size() && (text[end] & 0xC0) == 0x80) --end;
  std::string start(text.substr(0, end));
  std::replace_if(
      start.begin(), start.end(), [](unsigned char c) { return c < ' '; }, ' ');
  return '"' + start + (end < text.size() ? "…\"" : "\"");
}

}  // namespace spanwise
