#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "base/json.h"

struct pcre2_real_code_8;

namespace spanwise {

// Cuts text into the words that no token crosses. Safe to share between threads.
class PreTokenizer {
 public:
  using Visitor = std::function<void(std::u32string_view word)>;

  // `description` is "pre_tokenizer" in tokenizer.json. Throws an Error with what we cannot follow.
  explicit PreTokenizer(const Json& description);

  // The words cover `text`, in order.
  void ForEachWord(std::u32string_view text, const Visitor& visit) const;

 private:
  void Match(std::u32string_view text, const Visitor& visit) const;

  bool isolates_digits_ = false;
  std::shared_ptr<pcre2_real_code_8> pattern_;
};

}  // namespace spanwise
