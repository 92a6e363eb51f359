// An expression is parsed only when it is reached, so the branches for tools and documents may hold
// any syntax.
#include "text/jinja/render.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "text/jinja/expression.h"
#include "text/jinja/values.h"
#include "text/unicode.h"

namespace spanwise::jinja {
namespace {

using Kind = Expression::Kind;

constexpr size_t kMaxSourceBytes = 200'000;
constexpr int kMaxDepth = 64;
// The bytes of all tags run and all values made. Real templates need a hundredth of this.
constexpr size_t kMaxWork = 4'000'000;

// Text has no keyword, and {{ }} has the keyword "{{". A block's tag holds what follows it, up to
// its end or its next "elif" or "else", which is the next tag beside it.
struct Tag {
  std::string keyword;
  std::string text;
  std::vector<Tag> body;
};

// The word that opens `text`, which loses it.
std::string TakeWord(std::string& text) {
  text = TrimStart(text);
  const size_t end = std::min(text.find_first_of(" \t\n=(['\""), text.size());
  std::string word = text.substr(0, end);
  text = TrimStart(text.substr(end));
  return word;
}

// Where the tag that opens `source` has its closing mark.
size_t FindClosing(std::string_view source) {
  const char kind = source[1];
  const std::string closing = {kind == '{' ? '}' : kind, '}'};
  for (size_t at = 2; at < source.size();) {
    if (source.substr(at).starts_with(closing)) return at;
    const bool quote = kind != '#' && (source[at] == '"' || source[at] == '\'');
    at += quote ? StringLength(source.substr(at)) : 1;
  }
  throw Error("the tag ", Excerpt(source), " is not closed");
}

size_t FindOpening(std::string_view source) {
  size_t at = source.find('{');
  while (at != source.npos && source.substr(at + 1, 1).find_first_of("{%#") != 0) {
    at = source.find('{', at + 1);
  }
  return at;
}

// The tags in order, with Jinja's trim_blocks and lstrip_blocks applied.
std::vector<Tag> Scan(std::string_view source) {
  if (source.ends_with('\n')) source.remove_suffix(1);
  std::vector<Tag> tags;
  bool strips_next = false;
  bool line_starts = true;
  while (true) {
    const size_t opening = FindOpening(source);
    std::string text(source.substr(0, opening));
    if (strips_next) text = TrimStart(text);
    if (opening == source.npos) {
      tags.push_back({"", text});
      return tags;
    }
    source.remove_prefix(opening);
    const char kind = source[1];
    const size_t closing = FindClosing(source);
    std::string inside(source.substr(2, closing - 2));
    source.remove_prefix(closing + 2);

    if (inside.starts_with('-')) {
      inside.erase(0, 1);
      text = TrimEnd(text);
    } else if (const size_t line = text.rfind('\n') + 1;
               kind != '{' && (line > 0 || line_starts) && TrimEnd(text.substr(line)).empty()) {
      text.resize(line);
    }
    strips_next = inside.ends_with('-');
    if (strips_next) inside.pop_back();
    line_starts = kind != '{' && source.starts_with('\n');
    if (line_starts) source.remove_prefix(1);

    if (!text.empty()) tags.push_back({"", text});
    if (kind == '#') continue;
    const std::string keyword = kind == '{' ? "{{" : TakeWord(inside);
    if (keyword.empty()) throw Error("the tag ", Excerpt(inside), " has no name");
    tags.push_back({keyword, inside});
  }
}

// Moves tags from `next` on into `body`, up to one that ends or continues an outer block.
void Nest(std::vector<Tag>& tags, size_t& next, std::vector<Tag>& body, int depth) {
  if (depth > kMaxDepth) throw Error("its blocks nest more than ", kMaxDepth, " deep");
  const auto continues = [&] {
    return next < tags.size() && (tags[next].keyword == "elif" || tags[next].keyword == "else");
  };
  while (next < tags.size() && !continues() && !tags[next].keyword.starts_with("end")) {
    const std::string keyword = tags[next].keyword;
    const bool is_block = keyword == "if" || keyword == "for" || keyword == "macro" ||
                          keyword == "generation" || keyword == "filter" ||
                          (keyword == "set" && tags[next].text.find('=') == std::string::npos);
    do {
      body.push_back(std::move(tags[next++]));
      if (is_block) Nest(tags, next, body.back().body, depth + 1);
    } while (keyword == "if" && continues());
    if (is_block && (next == tags.size() || tags[next++].keyword != "end" + keyword)) {
      throw Error("one of its \"", keyword, "\" blocks is not closed");
    }
  }
}

struct Raised {};

class Renderer {
 public:
  explicit Renderer(const Json& variables) { scopes_.push_back(variables); }

  void Run(const std::vector<Tag>& tags) {
    bool branch_taken = false;
    for (const Tag& tag : tags) {
      Charge(tag.text.size());
      if (tag.keyword.empty()) {
        output_ += tag.text;
      } else if (tag.keyword == "{{") {
        output_ += ToText(Evaluate(ParseExpression(tag.text)));
      } else if (tag.keyword == "if" || tag.keyword == "elif" || tag.keyword == "else") {
        if (tag.keyword != "if" && branch_taken) continue;
        branch_taken = tag.keyword == "else" || IsTrue(Evaluate(ParseExpression(tag.text)));
        if (branch_taken) Run(tag.body);
      } else if (tag.keyword == "for") {
        Loop(tag);
      } else if (tag.keyword == "set") {
        Set(tag.text);
      } else if (tag.keyword == "generation") {
        Run(tag.body);
      } else if (tag.keyword != "macro") {
        throw Error("its tag ", Excerpt(tag.keyword), " is not supported");
      }
    }
  }

  const std::string& output() const { return output_; }

 private:
  void Charge(size_t bytes) {
    work_ += bytes + 16;
    if (work_ > kMaxWork) throw Error("it does too much work");
  }

  void ChargeValue(const Json& value, int depth) {
    if (depth > kMaxDepth) throw Error("its values nest more than ", kMaxDepth, " deep");
    Charge(value.is_string() ? value.get_ref<const std::string&>().size() : 0);
    if (!value.is_structured()) return;
    for (const Json& item : value) ChargeValue(item, depth + 1);
  }

  Json* Find(const std::string& name) {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (scope->contains(name)) return &(*scope)[name];
    }
    return nullptr;
  }

  void Loop(const Tag& tag) {
    std::string rest = tag.text;
    const std::string name = TakeWord(rest);
    if (TakeWord(rest) != "in") throw Error("cannot parse ", Excerpt(tag.text));
    const Expression sequence = ParseExpression(rest);
    // Here "if" would pick items.
    if (sequence.name == "if" && sequence.operands.size() == 2) {
      throw Error("its filtered loop ", Excerpt(tag.text), " is not supported");
    }
    const Json::array_t items = Items(Evaluate(sequence));
    for (size_t at = 0; at < items.size(); ++at) {
      Json loop = {{"index0", at},
                   {"index", at + 1},
                   {"revindex0", items.size() - at - 1},
                   {"revindex", items.size() - at},
                   {"first", at == 0},
                   {"last", at + 1 == items.size()},
                   {"length", items.size()}};
      if (at > 0) loop["previtem"] = items[at - 1];
      if (at + 1 < items.size()) loop["nextitem"] = items[at + 1];
      ChargeValue(loop, 0);
      scopes_.push_back(Json::object({{name, items[at]}, {"loop", std::move(loop)}}));
      Run(tag.body);
      scopes_.pop_back();
    }
  }

  void Set(const std::string& text) {
    std::string rest = text;
    const std::string target = TakeWord(rest);
    if (!rest.starts_with('=')) throw Error("cannot parse ", Excerpt(text));
    Json value = Evaluate(ParseExpression(std::string_view(rest).substr(1)));
    const size_t dot = target.find('.');
    if (dot == target.npos) {
      scopes_.back()[target] = std::move(value);
    } else if (Json* space = Find(target.substr(0, dot))) {
      (*space)[target.substr(dot + 1)] = std::move(value);
    } else {
      throw Error("it sets ", Excerpt(target), " of nothing");
    }
  }

  Json Evaluate(const Expression& expression) {
    Json value = Compute(expression);
    ChargeValue(value, 0);
    return value;
  }

  Json Compute(const Expression& expression) {
    const std::string& name = expression.name;
    const std::vector<Expression>& operands = expression.operands;
    switch (expression.kind) {
      case Kind::kLiteral:
        return expression.value;
      case Kind::kVariable:
        return Find(name) != nullptr ? *Find(name) : Undefined();
      case Kind::kList:
        return EvaluateAll(operands);
      case Kind::kCall:
        return Call(name, operands);
      case Kind::kKeyword:
        throw Error("its argument ", Excerpt(name), " is not supported");
      case Kind::kOperator:
        break;
    }
    if (name == "if") {
      const size_t branch = IsTrue(Evaluate(operands[0])) ? 1 : 2;
      return branch < operands.size() ? Evaluate(operands[branch]) : Undefined();
    }
    if (name == "and" || name == "or") {
      Json left = Evaluate(operands[0]);
      return IsTrue(left) == (name == "or") ? left : Evaluate(operands[1]);
    }
    return ApplyOperator(name, EvaluateAll(operands));
  }

  Json Call(const std::string& name, const std::vector<Expression>& operands) {
    if (name == "raise_exception") throw Raised();
    if (name == "strftime_now") return kToday;
    if (name != "namespace") return ApplyCall(name, EvaluateAll(operands));
    Json space = Json::object();
    for (const Expression& field : operands) {
      if (field.kind != Kind::kKeyword) throw Error("a field of its namespace has no name");
      space[field.name] = Evaluate(field.operands[0]);
    }
    return space;
  }

  std::vector<Json> EvaluateAll(const std::vector<Expression>& expressions) {
    std::vector<Json> values;
    values.reserve(expressions.size());
    for (const Expression& expression : expressions) values.push_back(Evaluate(expression));
    return values;
  }

  // Each turn of a loop has its own variables.
  std::vector<Json> scopes_;
  std::string output_;
  size_t work_ = 0;
};

}  // namespace

std::optional<std::string> Render(std::string_view source, const Json& variables) {
  if (source.size() > kMaxSourceBytes) throw Error("it is over ", FormatBytes(kMaxSourceBytes));
  // Jinja reads every kind of line ending as "\n".
  std::string lines;
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) lines += source[at] == '\r' ? '\n' : source[at];
  }
  if (RepairUtf8(lines) != lines) throw Error("it is not UTF-8");

  std::vector<Tag> flat = Scan(lines);
  std::vector<Tag> tags;
  size_t next = 0;
  Nest(flat, next, tags, 0);
  if (next < flat.size()) throw Error("its tag ", Excerpt(flat[next].keyword), " is out of place");
  Renderer renderer(variables);
  try {
    renderer.Run(tags);
  } catch (const Raised&) {
    return std::nullopt;
  } catch (const Json::exception& error) {
    throw Error("it misuses a value (", Describe(error), ")");
  }
  return renderer.output();
}

}  // namespace spanwise::jinja
