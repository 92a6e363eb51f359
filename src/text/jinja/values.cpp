#include "text/jinja/values.h"

#include <algorithm>

#include "base/error.h"
#include "text/unicode.h"

namespace spanwise::jinja {
namespace {

// Arithmetic on two numbers of this size cannot overflow, and a range of them is small.
constexpr int64_t kMaxNumber = 100'000;

int64_t Number(const Json& value) {
  if (!value.is_number_integer() || value > kMaxNumber || value < -kMaxNumber) {
    throw Error("it computes with something other than a small integer");
  }
  return value;
}

const std::string& String(const Json& value) { return value.get_ref<const std::string&>(); }

bool Equal(const Json& a, const Json& b) {
  if (a.is_discarded() || b.is_discarded()) return a.type() == b.type();
  if (a.is_boolean() && b.is_number()) return b == static_cast<int>(a.get<bool>());
  return b.is_boolean() && a.is_number() ? Equal(b, a) : a == b;
}

bool Contains(const Json& whole, const Json& part) {
  if (whole.is_string()) return String(whole).find(String(part)) != std::string::npos;
  if (whole.is_object()) return whole.contains(String(part));
  return std::ranges::any_of(Items(whole), [&](const Json& item) { return Equal(item, part); });
}

Json Index(const Json& subject, const Json& key) {
  if (subject.is_discarded()) throw Error("it reads ", Excerpt(ToText(key)), " of nothing");
  if (key.is_string()) return subject.contains(key) ? subject[String(key)] : Undefined();
  const Json::array_t items = Items(subject);
  const int64_t at = Number(key) + (Number(key) < 0 ? std::ssize(items) : 0);
  return at >= 0 && at < std::ssize(items) ? items[at] : Undefined();
}

Json Range(int64_t start, int64_t stop, int64_t step) {
  if (step == 0) throw Error("it steps by zero");
  Json numbers = Json::array();
  for (int64_t at = start; step > 0 ? at < stop : at > stop; at += step) numbers.push_back(at);
  return numbers;
}

Json Slice(const Json& subject, const Json& start, const Json& stop, const Json& stride) {
  const Json::array_t items = Items(subject);
  const int64_t size = std::ssize(items);
  const int64_t step = stride.is_null() ? 1 : Number(stride);
  const int64_t low = step > 0 ? 0 : -1;
  const int64_t high = size + low;
  const auto bound = [&](const Json& at, int64_t unset) {
    return at.is_null() ? unset : std::clamp(Number(at) + (Number(at) < 0 ? size : 0), low, high);
  };
  Json result = subject.is_string() ? Json("") : Json::array();
  for (const size_t at :
       Range(bound(start, step > 0 ? low : high), bound(stop, step > 0 ? high : low), step)) {
    if (subject.is_string()) {
      result.get_ref<std::string&>() += String(items[at]);
    } else {
      result.push_back(items[at]);
    }
  }
  return result;
}

Json Add(const Json& a, const Json& b) {
  if (a.is_string()) return String(a) + String(b);
  if (!a.is_array()) return Number(a) + Number(b);
  Json sum = a;
  for (const Json& item : b.get_ref<const Json::array_t&>()) sum.push_back(item);
  return sum;
}

Json Split(std::string_view text, std::string_view separator) {
  if (separator.empty()) throw Error("it splits at an empty separator");
  Json parts = Json::array();
  for (size_t at = 0; (at = text.find(separator)) != text.npos;) {
    parts.push_back(text.substr(0, at));
    text.remove_prefix(at + separator.size());
  }
  parts.push_back(text);
  return parts;
}

// `operands` are the text and, perhaps, the characters to strip.
Json Strip(const std::vector<Json>& operands, bool start, bool end) {
  std::string text = ToText(operands[0]);
  if (operands.size() == 1) {
    if (start) text = TrimStart(text);
    return end ? TrimEnd(text) : text;
  }
  const std::u32string unwanted = ToCodePoints(String(operands[1]));
  std::u32string points = ToCodePoints(text);
  if (start) points.erase(0, points.find_first_not_of(unwanted));
  if (end) points.erase(points.find_last_not_of(unwanted) + 1);
  return ToUtf8(points);
}

}  // namespace

bool IsTrue(const Json& value) {
  if (value.is_string()) return !String(value).empty();
  if (value.is_structured()) return !value.empty();
  return value.is_number() ? value != 0 : value == true;
}

std::string ToText(const Json& value) {
  if (value.is_structured()) throw Error("it prints a list or a mapping");
  if (value.is_discarded()) return "";
  if (value.is_null()) return "None";
  if (value.is_boolean()) return IsTrue(value) ? "True" : "False";
  return value.is_string() ? String(value) : value.dump();
}

Json::array_t Items(const Json& value) {
  if (value.is_discarded()) return {};
  if (!value.is_string()) return value.get_ref<const Json::array_t&>();
  Json::array_t characters;
  for (const char32_t point : ToCodePoints(String(value))) {
    characters.emplace_back(ToUtf8({&point, 1}));
  }
  return characters;
}

Json ApplyOperator(std::string_view name, const std::vector<Json>& operands) {
  const Json& a = operands[0];
  if (name == "not") return !IsTrue(a);
  const Json& b = operands[1];
  if (name == "[") return Index(a, b);
  if (name == ":") return Slice(a, b, operands[2], operands[3]);
  if (name == "==") return Equal(a, b);
  if (name == "!=") return !Equal(a, b);
  if (name == "in") return Contains(b, a);
  if (name == "~") return ToText(a) + ToText(b);
  if (name == "+") return Add(a, b);
  const int64_t x = Number(a);
  const int64_t y = Number(b);
  if (name == "<") return x < y;
  if (name == "<=") return x <= y;
  if (name == ">") return x > y;
  if (name == ">=") return x >= y;
  if (name == "-") return x - y;
  if (name == "*") return x * y;
  if (y == 0) throw Error("it divides by zero");
  return (x % y + y) % y;
}

Json ApplyCall(std::string_view name, const std::vector<Json>& operands) {
  const size_t count = operands.size();
  if (name == "range" && count >= 1 && count <= 3) {
    return Range(count == 1 ? 0 : Number(operands[0]), Number(operands[count == 1 ? 0 : 1]),
                 count == 3 ? Number(operands[2]) : 1);
  }
  if (count == 1) {
    const Json& a = operands[0];
    if (name == "is defined") return !a.is_discarded();
    if (name == "is undefined") return a.is_discarded();
    if (name == "is none") return a.is_null();
    if (name == "is true") return a == true;
    if (name == "is false") return a == false;
    if (name == "is string") return a.is_string();
    if (name == "is mapping") return a.is_object();
    if (name == "is iterable") return a.is_structured() || a.is_string() || a.is_discarded();
    if (name == "|length") return a.is_object() ? a.size() : Items(a).size();
    if (name == "|string") return ToText(a);
    if (name == "|list") return Items(a);
    if (name == "|first") return Index(a, 0);
    if (name == "|last") return Index(a, -1);
  }
  if (count == 2) {
    const Json& a = operands[0];
    const Json& b = operands[1];
    if (name == "|default") return a.is_discarded() ? b : a;
    if (name == ".get") return a.value(String(b), Json());
    if (name == ".startswith") return String(a).starts_with(String(b));
    if (name == ".endswith") return String(a).ends_with(String(b));
    if (name == ".split") return Split(String(a), String(b));
  }
  if (count == 1 || count == 2) {
    if (name == "|trim" || name == ".strip") return Strip(operands, true, true);
    if (name == ".lstrip") return Strip(operands, true, false);
    if (name == ".rstrip") return Strip(operands, false, true);
  }
  throw Error("its use of ", Excerpt(name), " is not supported");
}

}  // namespace spanwise::jinja
