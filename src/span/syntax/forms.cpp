#include "span/syntax/forms.h"

#include <algorithm>
#include <limits>

#include "base/error.h"

namespace spanwise {
namespace {

using Kind = SpanNode::Kind;
using Type = Form::Argument::Type;

std::span<const Form> Forms() {
  static const std::vector<Form> forms = {
      {.name = "system",
       .kind = Kind::kMessage,
       .arguments = {{"", Type::kNodes}},
       .role = Role::kSystem},
      {.name = "user",
       .kind = Kind::kMessage,
       .arguments = {{"", Type::kNodes}},
       .role = Role::kUser},
      {.name = "assistant",
       .kind = Kind::kMessage,
       .arguments = {{"", Type::kNodes}},
       .role = Role::kAssistant},
      {"text", Kind::kText, {{"", Type::kValue}}},
      {"param", Kind::kParam, {{"", Type::kValue}}},
      {"ref", Kind::kRef, {{"", Type::kValue}}},
      {"items", Kind::kItems},
      {"cross", Kind::kCross, {{"", Type::kNodes}}},
      {"plus", Kind::kPlus, {{"", Type::kNodes}}},
      {"seq", Kind::kSeq, {{"", Type::kNodes}}},
      {"par", Kind::kPar, {{"", Type::kNodes}}},
      {"g",
       Kind::kGenerate,
       {{"input", Type::kNode}},
       {"model", "max_tokens", "temperature", "seed", "stop", "schema", "name"}},
      {"choose",
       Kind::kChoose,
       {{"input", Type::kNode}, {"labels", Type::kValues}},
       {"model", "name"}},
      {"vote", Kind::kVote, {{"inputs", Type::kNodes}}, {"after", "name"}},
      {"repeat", Kind::kRepeat, {{"n", Type::kValue}, {"g", Type::kG}}},
      {"map",
       Kind::kMap,
       {{"inputs", Type::kNodes}},
       {"model", "max_tokens", "temperature", "seed", "stop", "schema"},
       "metadata"},
      {"reduce", Kind::kReduce, {{"k", Type::kValue}, {"g", Type::kG}, {"inputs", Type::kNodes}}},
      {"monad", Kind::kMonad, {{"", Type::kNode}}},
      {"zip", Kind::kZip, {{"first", Type::kNode}, {"second", Type::kNode}}},
      {.name = "augment",
       .kind = Kind::kAugment,
       .arguments = {{"body", Type::kNode}, {"doc", Type::kDocument}},
       .options = {"embedding_model", "k"},
       .count = 10},
      {.name = "retrieve",
       .kind = Kind::kRetrieve,
       .arguments = {{"corpus", Type::kValue}, {"body", Type::kNode}},
       .options = {"k"},
       .count = 4},
  };
  return forms;
}

std::string Text(const Json& value, std::string_view name) {
  if (!value.is_string()) throw Error(name, " takes a text in double quotes");
  return value.get<std::string>();
}

std::vector<std::string> Texts(const Json& value, std::string_view name) {
  std::vector<std::string> texts;
  for (const Json& text : value.is_array() ? value : Json::array({value}))
    texts.push_back(Text(text, name));
  return texts;
}

uint64_t Whole(const Json& value, std::string_view name, uint64_t least, uint64_t most) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() < least ||
      value.get<uint64_t>() > most) {
    throw Error(name, " must be a whole number from ", least, " to ", most);
  }
  return value.get<uint64_t>();
}

}  // namespace

const Form& FindForm(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Form& form : Forms()) {
    if (form.name == name) return form;
    names.push_back(form.name);
  }
  throw Error("the node ", Excerpt(name), " is not supported; the nodes are ", ListOf(names));
}

const Form& FormOf(const SpanNode& node) {
  return *std::ranges::find_if(Forms(), [&](const Form& form) {
    return form.kind == node.kind && (node.kind != Kind::kMessage || form.role == node.role);
  });
}

SpanNode NewNode(const Form& form) {
  return {.kind = form.kind, .role = form.role, .count = form.count};
}

void Tidy(SpanNode& node) {
  if (node.kind != Kind::kMessage || node.children.size() != 1 ||
      node.children[0].kind != Kind::kText)
    return;
  node.text = std::move(node.children[0].text);
  node.children.clear();
}

void SetArgument(const Form& form, std::string_view name, const Json& value, SpanNode& node) {
  if (name == "n" || name == "k") {
    node.count = static_cast<int64_t>(Whole(value, name, 1, kMaxQueryGenerations));
  } else if (name == "labels") {
    node.labels = Texts(value, name);
  } else {
    node.text = Text(value, name.empty() ? form.name : name);
  }
}

// A null, which spnl allows, leaves the default.
void SetOption(const Form& form, std::string_view name, const Json& value, SpanNode& node) {
  if (std::ranges::count(form.options, name) == 0) {
    throw Error("the option ", Excerpt(name), " is not supported; ", form.name, " takes ",
                form.options.empty() ? "none" : ListOf(form.options));
  }
  if (value.is_null()) return;
  SpanOptions& options = node.options;
  if (name == "model" || name == "embedding_model") {
    options.model = Text(value, name);
  } else if (name == "max_tokens") {
    const uint64_t most = Whole(value, name, 0, std::numeric_limits<int>::max());
    if (most > 0) options.max_tokens = static_cast<int>(most);
  } else if (name == "temperature") {
    if (!value.is_number()) throw Error("temperature must be a number");
    options.temperature = value.get<float>();
  } else if (name == "seed") {
    options.seed = Whole(value, name, 0, std::numeric_limits<uint64_t>::max());
  } else if (name == "stop") {
    options.stop = Texts(value, name);
  } else if (name == "schema") {
    if (value.is_string()) options.schema = value;
    if (options.schema.empty()) throw Error("schema takes a JSON Schema");
  } else if (name == "name") {
    options.name = Text(value, name);
  } else {
    SetArgument(form, name, value, node);
  }
}

}  // namespace spanwise
