#include "span/query.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

#include "base/error.h"
#include "base/json.h"
#include "span/syntax.h"

namespace spanwise {
namespace {

using Kind = SpanNode::Kind;

struct NodeName {
  std::string_view name;
  Kind kind;
  Role role = Role::kUser;
};

constexpr std::array<NodeName, 9> kNodeNames = {{
    {"system", Kind::kMessage, Role::kSystem},
    {"user", Kind::kMessage, Role::kUser},
    {"assistant", Kind::kMessage, Role::kAssistant},
    {"cross", Kind::kCross},
    {"plus", Kind::kPlus},
    {"seq", Kind::kSeq},
    {"par", Kind::kPar},
    {"g", Kind::kGenerate},
    {"repeat", Kind::kRepeat},
}};

std::string_view NameOf(const SpanNode& node) {
  return std::ranges::find_if(kNodeNames,
                              [&](const NodeName& entry) {
                                return entry.kind == node.kind &&
                                       (node.kind != Kind::kMessage || entry.role == node.role);
                              })
      ->name;
}

// Where a node stands. Lives on the stack of a walk that goes in the order written.
struct Place {
  const Place* parent = nullptr;
  // How many nodes come before it.
  size_t ordinal = 0;
  // Which child of a list it is.
  std::optional<size_t> index;
  // Empty until it is known.
  std::string_view name;

  // "g.cross[1].plus[0].g".
  std::string Path() const {
    std::string path = parent == nullptr ? "" : parent->Path();
    if (index) path += '[' + std::to_string(*index) + ']';
    if (!path.empty() && !name.empty()) path += '.';
    return path.append(name);
  }
};

// Words an error: by line and column for an s-expression, and otherwise by the node's path.
struct Reporter {
  std::string_view text;
  std::span<const size_t> node_offsets;

  template <class... Parts>
  [[noreturn]] void Fail(const Place& place, const Parts&... cause) const {
    const std::string where =
        node_offsets.empty() ? place.Path() : LineAndColumn(text, node_offsets[place.ordinal]);
    throw Error("Cannot read the query", where.empty() ? "" : " at ", where, ": ", cause..., ".");
  }
};

// Builds the tree from its JSON form. Checks names and types, and leaves the rest to a Checker.
class Builder {
 public:
  explicit Builder(Reporter reporter) : reporter_(reporter) {}

  SpanNode Node(const Json& json, const Place* parent = nullptr, std::optional<size_t> index = {}) {
    Place place{.parent = parent, .ordinal = nodes_++, .index = index};
    if (!json.is_object() || json.size() != 1) {
      reporter_.Fail(place, "a node is an object with one key, such as {\"user\": \"…\"}");
    }
    const std::string& name = json.begin().key();
    const auto* const entry = std::ranges::find(kNodeNames, name, &NodeName::name);
    if (entry == kNodeNames.end()) reporter_.Fail(place, UnknownNode(name));
    place.name = entry->name;

    const Json& body = json.front();
    if (entry->kind == Kind::kGenerate) return Generation(body, place);
    if (entry->kind == Kind::kRepeat) return Repeat(body, place);
    SpanNode node{.kind = entry->kind, .role = entry->role};
    if (entry->kind == Kind::kMessage) {
      node.text = Text(body, name, place);
      return node;
    }
    if (!body.is_array()) reporter_.Fail(place, name, " takes an array of nodes");
    for (size_t i = 0; i < body.size(); ++i) node.children.push_back(Node(body[i], &place, i));
    return node;
  }

 private:
  SpanNode Generation(const Json& body, const Place& place) {
    if (!body.is_object() || !body.contains("input")) reporter_.Fail(place, "g needs an input");
    SpanNode node{.kind = Kind::kGenerate};
    for (const auto& option : body.items()) {
      if (option.key() != "input") SetOption(option.key(), option.value(), place, node.options);
    }
    node.children.push_back(Node(body["input"], &place));
    return node;
  }

  // A null, which spnl allows, leaves the default.
  void SetOption(std::string_view name, const Json& value, const Place& place,
                 SpanOptions& options) const {
    if (name != "model" && name != "max_tokens" && name != "temperature" && name != "seed") {
      reporter_.Fail(place, "the option ", Excerpt(name),
                     " is not supported; g takes model, max_tokens, temperature and seed");
    }
    if (value.is_null()) return;
    if (name == "model") {
      options.model = Text(value, name, place);
    } else if (name == "max_tokens") {
      const uint64_t most = Whole(value, name, 0, std::numeric_limits<int>::max(), place);
      if (most > 0) options.max_tokens = static_cast<int>(most);
    } else if (name == "temperature") {
      if (!value.is_number()) reporter_.Fail(place, "temperature must be a number");
      options.temperature = value.get<float>();
    } else {
      options.seed = Whole(value, name, 0, std::numeric_limits<uint64_t>::max(), place);
    }
  }

  SpanNode Repeat(const Json& body, const Place& place) {
    if (!body.is_object()) reporter_.Fail(place, "repeat needs n and g");
    for (const auto& option : body.items()) {
      if (option.key() == "n" || option.key() == "g") continue;
      reporter_.Fail(place, "the option ", Excerpt(option.key()),
                     " is not supported; repeat takes n and g");
    }
    if (body.size() != 2) reporter_.Fail(place, "repeat needs n and g");
    SpanNode node{.kind = Kind::kRepeat};
    node.count = static_cast<int64_t>(Whole(body["n"], "n", 1, kMaxQueryGenerations, place));
    node.children.push_back(
        Generation(body["g"], {.parent = &place, .ordinal = nodes_++, .name = "g"}));
    return node;
  }

  std::string Text(const Json& value, std::string_view name, const Place& place) const {
    if (!value.is_string()) reporter_.Fail(place, name, " takes a text in double quotes");
    return value.get<std::string>();
  }

  uint64_t Whole(const Json& value, std::string_view name, uint64_t least, uint64_t most,
                 const Place& place) const {
    if (!value.is_number_unsigned() || value.get<uint64_t>() < least ||
        value.get<uint64_t>() > most) {
      reporter_.Fail(place, name, " must be a whole number from ", least, " to ", most);
    }
    return value.get<uint64_t>();
  }

  Reporter reporter_;
  size_t nodes_ = 0;
};

// Visits each node once, however often it is repeated.
class Checker {
 public:
  explicit Checker(Reporter reporter) : reporter_(reporter) {}

  void Run(const SpanNode& query) {
    Visit(query, {}, {});
    if (generations_ == 0) {
      throw Error("The query generates nothing. Put its messages in a g, as in (g (user \"…\")).");
    }
  }

 private:
  struct Scope {
    int depth = 1;
    // How many times the repeats around a node run it.
    int64_t copies = 1;
    bool in_input = false;
  };

  // Returns whether the node yields a message.
  bool Visit(const SpanNode& node, Place place, Scope scope) {
    place.ordinal = visited_++;
    place.name = NameOf(node);
    CheckLimits(node, place, scope);
    CheckFields(node, place);

    if (node.kind == Kind::kMessage && !scope.in_input) {
      reporter_.Fail(place, "no g reads this message; a g sees only its own input, as in ",
                     "(g (x (system \"…\") (user \"…\")))");
    }
    ++scope.depth;
    if (node.kind == Kind::kRepeat) scope.copies *= node.count;
    if (node.kind == Kind::kGenerate) scope.in_input = true;

    const bool is_list = node.kind != Kind::kGenerate && node.kind != Kind::kRepeat;
    bool yields = node.kind == Kind::kMessage;
    for (size_t i = 0; i < node.children.size(); ++i) {
      Place child{.parent = &place};
      if (is_list) child.index = i;
      if (Visit(node.children[i], child, scope)) yields = true;
    }
    if (node.kind == Kind::kGenerate && !yields) reporter_.Fail(place, "g has no message to read");
    return yields;
  }

  void CheckLimits(const SpanNode& node, const Place& place, const Scope& scope) {
    if (scope.depth > kMaxQueryDepth) {
      reporter_.Fail(place, "it nests more than ", kMaxQueryDepth, " nodes deep");
    }
    if (node.kind == Kind::kGenerate) generations_ += scope.copies;
    if (generations_ > kMaxQueryGenerations) {
      reporter_.Fail(place, "it has more than ", FormatCount(kMaxQueryGenerations),
                     " generations, with repeats multiplied out");
    }
    nodes_ += scope.copies;
    if (nodes_ > kMaxQueryNodes) {
      reporter_.Fail(place, "it has more than ", FormatCount(kMaxQueryNodes),
                     " nodes, with repeats multiplied out");
    }
  }

  void CheckFields(const SpanNode& node, const Place& place) const {
    if (node.kind == Kind::kMessage && !node.children.empty()) {
      reporter_.Fail(place, "a message has no children");
    }
    if (node.kind == Kind::kGenerate) {
      if (node.children.size() != 1) reporter_.Fail(place, "g takes one input");
      if (node.options.max_tokens < 1) reporter_.Fail(place, "max_tokens must be at least 1");
      if (!std::isfinite(node.options.temperature) || node.options.temperature < 0) {
        reporter_.Fail(place, "temperature must be finite and at least 0");
      }
    }
    if (node.kind == Kind::kRepeat) {
      if (node.children.size() != 1 || node.children[0].kind != Kind::kGenerate) {
        reporter_.Fail(place, "repeat takes one g");
      }
      if (node.count < 1 || node.count > kMaxQueryGenerations) {
        reporter_.Fail(place, "n must be a whole number from 1 to ", kMaxQueryGenerations);
      }
    }
  }

  Reporter reporter_;
  size_t visited_ = 0;
  // With repeats multiplied out.
  int64_t nodes_ = 0;
  int64_t generations_ = 0;
};

}  // namespace

SpanNode ParseSpanQuery(std::string_view text) {
  const QuerySyntax syntax = ReadQuerySyntax(text);
  const Reporter reporter{text, syntax.node_offsets};
  SpanNode query = Builder(reporter).Node(Json::parse(syntax.json));
  Checker(reporter).Run(query);
  return query;
}

void CheckSpanQuery(const SpanNode& query) { Checker(Reporter{}).Run(query); }

}  // namespace spanwise
