#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/json.h"
#include "base/token.h"

namespace spanwise {

// A byte-level vocabulary and its merges. Safe to share between threads.
class Bpe {
 public:
  // `model` is "model" in tokenizer.json. The tokens in `controls` are never made and have no
  // bytes. Throws an Error with what we cannot follow.
  Bpe(const Json& model, const std::unordered_set<Token>& controls);

  // Appends the tokens of one word, which is shorter than 2 GB.
  void Encode(const std::string& word, std::vector<Token>& tokens) const;

  // What each token stands for.
  const std::vector<std::string>& bytes() const { return bytes_; }

 private:
  struct Merge {
    int32_t rank;
    Token token;
  };

  void ReadMerges(const Json& merges, const std::unordered_map<std::string_view, Token>& spellings);
  const Merge* FindMerge(Token left, Token right) const;

  std::vector<std::string> bytes_;
  // -1 for a byte that the vocabulary lacks.
  std::array<Token, 256> byte_tokens_{};
  std::unordered_map<uint64_t, Merge> merges_;
  // With "ignore_merges", a word in the vocabulary is one token. Otherwise this is empty.
  std::unordered_map<std::string, Token> whole_words_;
};

}  // namespace spanwise
