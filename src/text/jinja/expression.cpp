#include "text/jinja/expression.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"

namespace spanwise::jinja {
namespace {

using Kind = Expression::Kind;

// These bound the depth of the tree and of the parser's recursion.
constexpr size_t kMaxLexemes = 400;
constexpr int kMaxNesting = 32;

// From the loosest to the tightest. "not" is the one prefix among them.
constexpr std::array<std::array<std::string_view, 8>, 7> kOperators = {{
    {"or"},
    {"and"},
    {"not"},
    {"==", "!=", "<", "<=", ">", ">=", "in"},
    {"+", "-"},
    {"~"},
    {"*", "%"},
}};
constexpr size_t kNotLevel = 2;
constexpr size_t kComparisonLevel = 3;

bool IsWord(char c) {
  return c == '_' || (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

bool IsString(std::string_view text) { return text.starts_with('"') || text.starts_with('\''); }

std::string Unquote(std::string_view literal) {
  constexpr std::string_view kEscapes = "nrt\\'\"";
  constexpr std::string_view kMeanings = "\n\r\t\\'\"";
  std::string text;
  for (size_t at = 1; at + 1 < literal.size(); ++at) {
    if (literal[at] != '\\') {
      text += literal[at];
    } else if (const size_t escape = kEscapes.find(literal[++at]); escape != kEscapes.npos) {
      text += kMeanings[escape];
    } else {
      throw Error("an escape in ", Excerpt(literal), " is not supported");
    }
  }
  return text;
}

Expression Literal(Json value) { return {Kind::kLiteral, "", {}, std::move(value)}; }

template <class... Operands>
Expression Node(Kind kind, std::string name, Operands... operands) {
  Expression node{kind, std::move(name)};
  (node.operands.push_back(std::move(operands)), ...);
  return node;
}

class Parser {
 public:
  explicit Parser(std::string_view source) : source_(source) {
    for (size_t at = 0; (at = source.find_first_not_of(" \t\n", at)) != source.npos;) {
      const std::string_view rest = source.substr(at);
      size_t length = 1;
      if (IsString(rest)) {
        length = StringLength(rest);
      } else if (IsWord(rest[0])) {
        length = std::find_if_not(rest.begin(), rest.end(), IsWord) - rest.begin();
      } else if (rest.substr(1).starts_with('=') && rest.find_first_of("=!<>") == 0) {
        length = 2;
      }
      lexemes_.push_back(rest.substr(0, length));
      if (lexemes_.size() > kMaxLexemes) throw Error(Excerpt(source), " is too long");
      at += length;
    }
  }

  Expression Whole() {
    Expression result = Conditional();
    if (!Peek().empty()) Fail();
    return result;
  }

 private:
  [[noreturn]] void Fail() const { throw Error("cannot parse ", Excerpt(source_)); }

  std::string_view Peek(size_t ahead = 0) const {
    return next_ + ahead < lexemes_.size() ? lexemes_[next_ + ahead] : "";
  }

  bool Take(std::string_view lexeme) {
    if (Peek() != lexeme) return false;
    ++next_;
    return true;
  }

  void Expect(std::string_view lexeme) {
    if (!Take(lexeme)) Fail();
  }

  std::string Word() {
    if (Peek().empty() || !IsWord(Peek()[0])) Fail();
    return std::string(lexemes_[next_++]);
  }

  Expression Conditional() {
    if (++nesting_ > kMaxNesting) throw Error(Excerpt(source_), " nests too deeply");
    Expression result = Binary(0);
    if (Take("if")) {
      result = Node(Kind::kOperator, "if", Binary(0), std::move(result));
      if (Take("else")) result.operands.push_back(Conditional());
    }
    --nesting_;
    return result;
  }

  Expression Binary(size_t level) {
    if (level == kOperators.size()) return Filters(Signed());
    if (level == kNotLevel) {
      return Take("not") ? Node(Kind::kOperator, "not", Binary(level)) : Binary(level + 1);
    }
    Expression left = Binary(level + 1);
    while (true) {
      const bool negated = level == kComparisonLevel && Peek(1) == "in" && Take("not");
      const std::string name(Peek());
      if (name.empty() || std::ranges::count(kOperators[level], name) == 0) return left;
      ++next_;
      left = Node(Kind::kOperator, name, std::move(left), Binary(level + 1));
      if (negated) left = Node(Kind::kOperator, "not", std::move(left));
      // "a < b < c" does not mean "(a < b) < c", so it is left unparsed.
      if (level == kComparisonLevel) return left;
    }
  }

  Expression Signed() {
    if (Take("-")) return Node(Kind::kOperator, "-", Literal(0), Signed());
    Expression result = Primary();
    while (true) {
      if (Take("[")) {
        result = Subscript(std::move(result));
      } else if (!Take(".")) {
        return result;
      } else if (Peek(1) == "(") {
        result = Call("." + Word(), std::move(result));
      } else {
        result = Node(Kind::kOperator, "[", std::move(result), Literal(Word()));
      }
    }
  }

  Expression Filters(Expression result) {
    while (true) {
      if (Take("|")) {
        result = Call("|" + Word(), std::move(result));
      } else if (Take("is")) {
        const bool negated = Take("not");
        result = Call("is " + Word(), std::move(result));
        if (negated) result = Node(Kind::kOperator, "not", std::move(result));
      } else {
        return result;
      }
    }
  }

  Expression Subscript(Expression subject) {
    Expression result = Node(Kind::kOperator, "[", std::move(subject));
    do {
      result.operands.push_back(Peek() == ":" || Peek() == "]" ? Literal(nullptr) : Conditional());
    } while (result.operands.size() < 4 && Take(":"));
    Expect("]");
    if (result.operands.size() > 2) {
      result.name = ":";
      result.operands.resize(4);
    }
    return result;
  }

  template <class... Subject>
  Expression Call(std::string name, Subject... subject) {
    Expression call = Node(Kind::kCall, std::move(name), std::move(subject)...);
    if (Take("(")) AddOperands(call, ")");
    return call;
  }

  void AddOperands(Expression& node, std::string_view closing) {
    while (!Take(closing)) {
      if (node.kind == Kind::kCall && Peek(1) == "=") {
        std::string name = Word();
        Expect("=");
        node.operands.push_back(Node(Kind::kKeyword, std::move(name), Conditional()));
      } else {
        node.operands.push_back(Conditional());
      }
      if (Peek() != closing) Expect(",");
    }
  }

  Expression Primary() {
    if (Take("(")) {
      Expression inner = Conditional();
      Expect(")");
      return inner;
    }
    if (Take("[")) {
      Expression list{Kind::kList};
      AddOperands(list, "]");
      return list;
    }
    if (IsString(Peek())) {
      std::string text;
      while (IsString(Peek())) text += Unquote(lexemes_[next_++]);
      return Literal(text);
    }
    const std::string word = Word();
    if (word == "true" || word == "True") return Literal(true);
    if (word == "false" || word == "False") return Literal(false);
    if (word == "none" || word == "None") return Literal(nullptr);
    if (word[0] <= '9') {
      int number = 0;
      const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
      if (error != std::errc() || *end != '\0') Fail();
      return Literal(number);
    }
    return Peek() == "(" ? Call(word) : Node(Kind::kVariable, word);
  }

  std::string_view source_;
  std::vector<std::string_view> lexemes_;
  size_t next_ = 0;
  int nesting_ = 0;
};

}  // namespace

size_t StringLength(std::string_view source) {
  for (size_t at = 1; at < source.size(); at += source[at] == '\\' ? 2 : 1) {
    if (source[at] == source[0]) return at + 1;
  }
  throw Error("the string ", Excerpt(source), " is not closed");
}

Expression ParseExpression(std::string_view source) { return Parser(source).Whole(); }

}  // namespace spanwise::jinja
