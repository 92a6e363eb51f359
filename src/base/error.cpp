#include "base/error.h"

#include <algorithm>
#include <array>
#include <cmath>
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

std::string FormatDuration(double seconds) {
  const int64_t whole = std::llround(std::min(seconds, 1e12));
  if (whole < 60) return Concatenate(std::setprecision(3), seconds, " s");
  if (whole < 3600) return Concatenate(whole / 60, " min ", whole % 60, " s");
  return Concatenate(FormatCount(whole / 3600), " h ", whole / 60 % 60, " min");
}

std::string_view Shorten(std::string_view text, size_t size) {
  while (size > 0 && size < text.size() && (text[size] & 0xC0) == 0x80) --size;
  return text.substr(0, size);
}

std::string Excerpt(std::string_view text) {
  std::string start(Shorten(text, 48));
  std::replace_if(
      start.begin(), start.end(), [](unsigned char c) { return c < ' '; }, ' ');
  return '"' + start + (start.size() < text.size() ? "…\"" : "\"");
}

}  // namespace spanwise
