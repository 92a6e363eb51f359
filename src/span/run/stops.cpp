#include "span/run/stops.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "text/unicode.h"

namespace spanwise {
namespace {

// An unfinished character is decoded as U+FFFD.
size_t SizeWithoutReplacedEnd(std::string_view text) {
  constexpr std::string_view kReplacement = "\xEF\xBF\xBD";
  while (text.ends_with(kReplacement)) text.remove_suffix(kReplacement.size());
  return text.size();
}

// Where a character begins that still lacks bytes, or else the end.
size_t StartOfUnfinished(std::string_view bytes) {
  for (size_t taken = 1; taken <= std::min<size_t>(bytes.size(), 3); ++taken) {
    const size_t needed = std::countl_one(static_cast<uint8_t>(bytes[bytes.size() - taken]));
    if (needed != 1) return bytes.size() - (needed > taken ? taken : 0);
  }
  return bytes.size();
}

}  // namespace

std::function<bool(std::span<const Token>)> StopTest(const Tokenizer& tokenizer,
                                                     const std::vector<std::string>& stops) {
  if (stops.empty()) return {};
  const size_t longest = std::ranges::max(stops, {}, &std::string::size).size();
  return [&tokenizer, stops, longest](std::span<const Token> tokens) {
    const std::string end = tokenizer.Decode(tokens.last(std::min(tokens.size(), longest + 4)));
    return std::ranges::any_of(stops,
                               [&](const std::string& stop) { return end.find(stop) != end.npos; });
  };
}

std::string Settled(std::string text, std::span<const std::string> stops, bool is_whole) {
  if (!is_whole) text.resize(SizeWithoutReplacedEnd(text));
  size_t end = text.size();
  for (const std::string_view stop : stops) {
    end = std::min(end, text.find(stop));
    for (size_t length = 1; !is_whole && length < stop.size() && length <= text.size(); ++length) {
      if (text.ends_with(stop.substr(0, length))) end = std::min(end, text.size() - length);
    }
  }
  text.resize(end);
  return text;
}

std::string Settler::Add(std::string_view bytes) {
  const size_t whole = StartOfUnfinished(begun_.append(bytes));
  const std::string text = RepairUtf8(begun_.substr(0, whole));
  begun_.erase(0, whole);
  const size_t sure = SizeWithoutReplacedEnd(text);
  if (sure > 0) held_.append(std::exchange(replaced_, {})).append(text, 0, sure);
  replaced_.append(text, sure);
  std::string piece = Settled(held_, stops_, false);
  held_.erase(0, piece.size());
  return piece;
}

}  // namespace spanwise
