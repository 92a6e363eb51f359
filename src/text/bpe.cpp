#include "text/bpe.h"

#include <algorithm>
#include <queue>

#include "base/error.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

constexpr Token kNone = -1;

// The byte that each character of a spelling stands for, or -1. Visible Latin-1 characters stand
// for themselves, and those from U+0100 on for the other 68 bytes, in order.
constexpr auto kSpelledBytes = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  for (int byte = 0, next = 256; byte < 256; ++byte) {
    const bool visible = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : next++] = byte;
  }
  return bytes;
}();

std::string SpelledBytes(std::string_view spelling) {
  std::string bytes;
  for (const char32_t point : ToCodePoints(spelling)) {
    if (point >= kSpelledBytes.size() || kSpelledBytes[point] < 0) {
      throw Error("its token ", Excerpt(spelling), " is not byte-level");
    }
    bytes.push_back(static_cast<char>(kSpelledBytes[point]));
  }
  return bytes;
}

uint64_t PairKey(Token left, Token right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

bool IsSet(const Json& model, const char* option) {
  const Json value = model.value(option, Json());
  return !value.is_null() && value != false && value != 0 && value != Json("");
}

}  // namespace

Bpe::Bpe(const Json& model, const std::unordered_set<Token>& controls) {
  const std::string type = model.value("type", "BPE");
  if (type != "BPE") throw Error("its model is ", Excerpt(type), ", not BPE");
  for (const char* option :
       {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (IsSet(model, option)) throw Error(option, " is not supported");
  }

  const auto& vocabulary = model.at("vocab").get_ref<const Json::object_t&>();
  const bool ignores_merges = IsSet(model, "ignore_merges");
  std::unordered_map<std::string_view, Token> spellings(vocabulary.size());
  std::vector<bool> taken(vocabulary.size());
  bytes_.resize(vocabulary.size());
  byte_tokens_.fill(kNone);
  for (const auto& [spelling, id] : vocabulary) {
    if (!id.is_number_unsigned() || id >= vocabulary.size() || taken[id.get<size_t>()]) {
      throw Error("the id of its token ", Excerpt(spelling), " is repeated or out of range");
    }
    const Token token = id;
    taken[token] = true;
    spellings.emplace(spelling, token);
    if (controls.contains(token)) continue;
    const std::string& bytes = bytes_[token] = SpelledBytes(spelling);
    if (bytes.size() == 1) byte_tokens_[static_cast<uint8_t>(bytes[0])] = token;
    if (ignores_merges) whole_words_.emplace(bytes, token);
  }
  if (IsSet(model, "unk_token") && std::ranges::count(byte_tokens_, kNone) > 0) {
    throw Error("unk_token is not supported");
  }
  ReadMerges(model.at("merges"), spellings);
}

void Bpe::ReadMerges(const Json& merges,
                     const std::unordered_map<std::string_view, Token>& spellings) {
  const auto find = [&](const std::string& spelling) {
    const auto found = spellings.find(spelling);
    if (found == spellings.end()) {
      throw Error("a merge needs ", Excerpt(spelling), ", which is not in its vocabulary");
    }
    return found->second;
  };
  merges_.reserve(merges.size());
  int32_t rank = 0;
  for (const Json& merge : merges.get_ref<const Json::array_t&>()) {
    std::string left;
    std::string right;
    if (merge.is_string()) {
      const auto& both = merge.get_ref<const std::string&>();
      const size_t space = both.find(' ');
      if (space == both.npos) throw Error("its merge ", Excerpt(both), " is not a pair");
      left = both.substr(0, space);
      right = both.substr(space + 1);
    } else {
      if (merge.size() != 2) throw Error("its merge ", Excerpt(merge.dump()), " is not a pair");
      merge.at(0).get_to(left);
      merge.at(1).get_to(right);
    }
    const Token token = find(left + right);
    if (!bytes_[token].empty()) merges_[PairKey(find(left), find(right))] = {rank++, token};
  }
}

const Bpe::Merge* Bpe::FindMerge(Token left, Token right) const {
  const auto found = merges_.find(PairKey(left, right));
  return found == merges_.end() ? nullptr : &found->second;
}

void Bpe::Encode(const std::string& word, std::vector<Token>& tokens) const {
  if (const auto found = whole_words_.find(word); found != whole_words_.end()) {
    tokens.push_back(found->second);
    return;
  }

  // A linked list. `merge` joins a symbol with the next one.
  struct Symbol {
    Token token;
    int32_t previous;
    int32_t next;
    const Merge* merge;
  };
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (const char byte : word) {
    // As in `tokenizers`, a byte with no token is dropped, and its neighbours may merge.
    const Token token = byte_tokens_[static_cast<uint8_t>(byte)];
    const auto at = static_cast<int32_t>(symbols.size());
    if (token != kNone) symbols.push_back({token, at - 1, at + 1, nullptr});
  }
  const auto end = static_cast<int32_t>(symbols.size());

  // The lowest rank goes first, then the leftmost. An entry is stale once its symbol's merge
  // differs.
  using Entry = std::pair<int32_t, int32_t>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue;
  const auto consider = [&](int32_t at) {
    Symbol& symbol = symbols[at];
    symbol.merge =
        symbol.next == end ? nullptr : FindMerge(symbol.token, symbols[symbol.next].token);
    if (symbol.merge != nullptr) queue.emplace(symbol.merge->rank, at);
  };
  for (int32_t at = 0; at < end; ++at) consider(at);
  while (!queue.empty()) {
    const auto [rank, at] = queue.top();
    queue.pop();
    Symbol& left = symbols[at];
    if (left.merge == nullptr || left.merge->rank != rank) continue;
    Symbol& right = symbols[left.next];
    right.merge = nullptr;
    left.token = left.merge->token;
    left.next = right.next;
    if (left.next != end) symbols[left.next].previous = at;
    consider(at);
    if (left.previous >= 0) consider(left.previous);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) tokens.push_back(symbols[at].token);
}

}  // namespace spanwise
