#include "span/syntax.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <sstream>

#include "base/error.h"
#include "base/json.h"
#include "span/query.h"

namespace spanwise {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kSpace = " \t\r\n";
// Above the keys of any valid node, so that a stray one is refused by name.
constexpr size_t kMostKeys = 32;

size_t SkipByteOrderMark(std::string_view text) {
  return text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
}

template <class... Parts>
[[noreturn]] void FailAt(std::string_view text, size_t offset, const Parts&... cause) {
  throw Error("Cannot read the query at ", LineAndColumn(text, offset), ": ", cause..., ".");
}

[[noreturn]] void FailTooDeep(std::string_view text, size_t offset) {
  FailAt(text, offset, "it nests more than ", kMaxQueryDepth, " nodes deep");
}

[[noreturn]] void FailTooMany(std::string_view text, size_t offset) {
  FailAt(text, offset, "it has more than ", FormatCount(kMaxQueryNodes), " nodes");
}

void CheckCharacters(std::string_view text) {
  for (size_t at = 0; at < text.size();) {
    utf8proc_int32_t character = 0;
    const utf8proc_ssize_t length = utf8proc_iterate(
        reinterpret_cast<const utf8proc_uint8_t*>(text.data() + at), text.size() - at, &character);
    if (length < 0) FailAt(text, at, "it is not valid UTF-8");
    // The JSON library would take it for the end of the input.
    if (character == 0) FailAt(text, at, "it holds a zero byte");
    at += length;
  }
}

// Reads JSON without building it, and refuses repeated keys and what no query within the limits
// could need.
class JsonCheck final : public nlohmann::json_sax<Json> {
 public:
  explicit JsonCheck(std::string_view text) : text_(text), input_(std::string(text)) {}

  void Run() { Json::sax_parse(input_, this); }

  bool null() override { return Count(); }
  bool boolean(bool /*value*/) override { return Count(); }
  bool number_integer(number_integer_t /*value*/) override { return Count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return Count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return Count(); }
  bool string(string_t& /*value*/) override { return Count(); }
  bool binary(binary_t& /*value*/) override { return Count(); }
  bool start_object(size_t /*size*/) override { return Open(); }
  bool end_object() override { return Close(); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_array() override { return Close(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) {
      FailAt(text_, LastRead(), "the key ", Excerpt(name), " is given twice");
    }
    if (keys_.back().size() > kMostKeys) FailAt(text_, LastRead(), "an object has too many keys");
    return true;
  }

  bool parse_error(size_t read, const std::string& /*token*/,
                   const Json::exception& error) override {
    if (dynamic_cast<const Json::out_of_range*>(&error) != nullptr) {
      FailAt(text_, read - 1, "a number is too large");
    }
    // The library's own position, which counts bytes, comes before the colon.
    const std::string message = Describe(error);
    FailAt(text_, read - 1, "it is not valid JSON: ", message.substr(message.find(": ") + 2));
  }

 private:
  // A g is its two objects and four options; no node has more values, or nests them deeper.
  static constexpr int64_t kValuesInNode = 6;
  static constexpr size_t kLevelsInNode = 2;

  size_t LastRead() { return static_cast<size_t>(input_.tellg()) - 1; }

  bool Count() {
    if (++values_ > kValuesInNode * kMaxQueryNodes) FailTooMany(text_, LastRead());
    return true;
  }
  bool Open() {
    if (keys_.size() == kLevelsInNode * kMaxQueryDepth) FailTooDeep(text_, LastRead());
    keys_.emplace_back();
    return Count();
  }
  bool Close() {
    keys_.pop_back();
    return true;
  }

  std::string_view text_;
  std::istringstream input_;
  // For each object or array that is open.
  std::vector<std::set<std::string>> keys_;
  int64_t values_ = 0;
};

class SExpressionReader {
 public:
  explicit SExpressionReader(std::string_view text) : text_(text), at_(SkipByteOrderMark(text)) {}

  QuerySyntax Run() && {
    if (Peek() == kEnd) throw Error("The query is empty.");
    Node(1);
    if (Peek() != kEnd) Fail("there is more after the end of the query");
    return std::move(out_);
  }

 private:
  static constexpr char kEnd = '\0';

  template <class... Parts>
  [[noreturn]] void Fail(const Parts&... cause) const {
    FailAt(text_, at_, cause...);
  }

  // Skips space and comments, and returns the character after them.
  char Peek() {
    while (true) {
      at_ = std::min(text_.find_first_not_of(kSpace, at_), text_.size());
      if (at_ == text_.size()) return kEnd;
      if (text_[at_] != ';') return text_[at_];
      at_ = text_.find_first_of("\r\n", at_);
    }
  }

  std::string_view PeekWord() {
    Peek();
    return text_.substr(at_, text_.find_first_of(" \t\r\n();\"", at_) - at_);
  }

  // Whether the list that opens at `open` has another item.
  bool More(size_t open) {
    if (Peek() == kEnd) FailAt(text_, open, "this ( is never closed");
    return text_[at_] != ')';
  }

  void Node(int depth) {
    out_.json += '{';
    Member(depth);
    out_.json += '}';
  }

  // Writes a node's name and body, without the braces around them, and returns the name.
  std::string_view Member(int depth) {
    if (Peek() != '(') Fail("expected a node, such as (user \"…\")");
    if (depth > kMaxQueryDepth) FailTooDeep(text_, at_);
    if (std::ssize(out_.node_offsets) == kMaxQueryNodes) FailTooMany(text_, at_);
    const size_t open = at_++;
    out_.node_offsets.push_back(open);

    std::string_view name = PeekWord();
    if (name.empty()) Fail("expected the name of a node after (");
    at_ += name.size();
    if (name == "x") name = "cross";
    if (name == "+") name = "plus";
    out_.json += Json(name).dump() + ':';

    if (name == "system" || name == "user" || name == "assistant") {
      if (!More(open) || Peek() != '"') Fail(name, " takes one text in double quotes");
      String();
      if (More(open)) Fail(name, " takes one text in double quotes");
    } else if (name == "cross" || name == "plus" || name == "seq" || name == "par") {
      Children(open, depth);
    } else if (name == "g") {
      Generation(open, depth);
    } else if (name == "repeat") {
      Repeat(open, depth);
    } else {
      FailAt(text_, open, UnknownNode(name));
    }
    ++at_;
    return name;
  }

  void Children(size_t open, int depth) {
    out_.json += '[';
    for (bool first = true; More(open); first = false) {
      if (!first) out_.json += ',';
      Node(depth + 1);
    }
    out_.json += ']';
  }

  void Generation(size_t open, int depth) {
    out_.json += '{';
    std::set<std::string_view> keys;
    while (More(open)) {
      if (!keys.empty()) out_.json += ',';
      if (Peek() != ':') {
        if (!keys.insert("input").second) Fail("g takes one input; join several with x or +");
        out_.json += "\"input\":";
        Node(depth + 1);
        continue;
      }
      const std::string_view option = PeekWord();
      if (option == ":input") Fail("g takes its input without :input");
      if (!keys.insert(option.substr(1)).second) Fail(Excerpt(option), " is given twice");
      if (keys.size() > kMostKeys) Fail("g has too many options");
      at_ += option.size();
      out_.json += Json(option.substr(1)).dump() + ':';
      if (Peek() == '"') {
        String();
      } else if (!Number()) {
        Fail("expected a number, or a text in double quotes, after ", Excerpt(option));
      }
    }
    out_.json += '}';
  }

  void Repeat(size_t open, int depth) {
    constexpr std::string_view kShape = "repeat takes a number and one g, as in (repeat 4 (g …))";
    out_.json += "{\"n\":";
    if (!Number() || !More(open)) Fail(kShape);
    out_.json += ',';
    const size_t child = at_;
    if (Member(depth + 1) != "g") FailAt(text_, child, kShape);
    if (More(open)) Fail(kShape);
    out_.json += '}';
  }

  // Takes the next word if it is a number.
  bool Number() { return NumberOf<uint64_t>() || NumberOf<double>(); }

  template <class T>
  bool NumberOf() {
    const std::string_view word = PeekWord();
    T value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc() || end != word.data() + word.size() || !std::isfinite(value)) {
      return false;
    }
    out_.json += Json(value).dump();
    at_ += word.size();
    return true;
  }

  // A JSON string, except that it may hold line breaks and tabs as they are.
  void String() {
    const size_t open = at_++;
    std::string literal = "\"";
    for (bool escaped = false;; ++at_) {
      if (at_ == text_.size()) FailAt(text_, open, "this \" is never closed");
      const char c = text_[at_];
      if (escaped && std::string_view("\"\\/bfnrtu").find(c) == std::string_view::npos) {
        FailAt(text_, at_ - 1, "unknown escape; write \\\\ for a backslash");
      }
      if (c == '"' && !escaped) break;
      escaped = c == '\\' && !escaped;
      if (text_.substr(at_).starts_with("\r\n")) continue;
      if (static_cast<unsigned char>(c) >= ' ') {
        literal += c;
      } else {
        constexpr std::string_view kHex = "0123456789abcdef";
        literal += {'\\', 'u', '0', '0', kHex[c >> 4], kHex[c & 15]};
      }
    }
    ++at_;
    literal += '"';
    if (!Json::accept(literal)) FailAt(text_, open, "a \\u escape in this text is no character");
    out_.json += literal;
  }

  std::string_view text_;
  size_t at_;
  QuerySyntax out_;
};

}  // namespace

QuerySyntax ReadQuerySyntax(std::string_view text) {
  if (std::ssize(text) > kMaxQueryBytes) {
    throw Error("The query has ", FormatCount(std::ssize(text)), " bytes and the limit is ",
                FormatCount(kMaxQueryBytes), ".");
  }
  CheckCharacters(text);
  const size_t first = text.find_first_not_of(kSpace, SkipByteOrderMark(text));
  if (first == std::string_view::npos || text[first] != '{') return SExpressionReader(text).Run();
  JsonCheck(text).Run();
  return {.json = std::string(text)};
}

std::string UnknownNode(std::string_view name) {
  return "the node " + Excerpt(name) +
         " is not supported; the nodes are system, user, assistant, cross, plus, seq, par, g and "
         "repeat";
}

std::string LineAndColumn(std::string_view text, size_t offset) {
  std::string_view before = text.substr(0, offset);
  before.remove_prefix(SkipByteOrderMark(before));
  const auto line = std::ranges::count(before, '\n') + 1;
  if (line > 1) before.remove_prefix(before.rfind('\n') + 1);
  const auto column = std::ranges::count_if(before, [](char c) { return (c & 0xC0) != 0x80; }) + 1;
  return "line " + std::to_string(line) + ", column " + std::to_string(column);
}

}  // namespace spanwise
