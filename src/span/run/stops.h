// Where a generation's text ends.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace spanwise {

// Tells whether tokens have just completed one of the stop texts. Empty if there are none.
// `tokenizer` must outlive it.
std::function<bool(std::span<const Token>)> StopTest(const Tokenizer& tokenizer,
                                                     const std::vector<std::string>& stops);

// `text` up to its first stop text. Unless it `is_whole`, also without an end that could yet turn
// into one, or into another character.
std::string Settled(std::string text, std::span<const std::string> stops, bool is_whole);

// Settles an answer as it grows, without reading again what it has given. Its pieces add up to what
// Settled makes of all the bytes so far, once they are repaired.
class Settler {
 public:
  // `stops` must outlive this.
  explicit Settler(std::span<const std::string> stops = {}) : stops_(stops) {}

  // Takes the bytes of the next token, and returns the text that they settle, as valid UTF-8.
  std::string Add(std::string_view bytes);
  bool holds_back() const { return !held_.empty() || !replaced_.empty() || !begun_.empty(); }

 private:
  std::span<const std::string> stops_;
  // What has not been given, in order: the start of a stop text, a run of U+FFFD, and the first
  // bytes of a character.
  std::string held_;
  std::string replaced_;
  std::string begun_;
};

}  // namespace spanwise
