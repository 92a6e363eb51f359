#include "server/fields.h"

#include <algorithm>
#include <cmath>
#include <istream>

#include "base/json_walk.h"

namespace spanwise {
namespace {

// Reads a body without building it.
class BodyCheck final : public JsonWalk, std::streambuf {
 public:
  BodyCheck(std::string_view text, std::span<const std::string_view> path) : path_(path) {
    char* begin = const_cast<char*>(text.data());
    setg(begin, begin, begin + text.size());
  }

  Outline Run() {
    std::istream input(this);
    Json::sax_parse(input, this);
    return std::move(outline_);
  }

  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_array() override { return levels_.pop_back(), true; }

  bool end_object() override {
    const char* begin = levels_.back().begin;
    if (levels_.size() == 1) outline_.keys = std::move(levels_.back().keys);
    levels_.pop_back();
    if (std::ranges::equal(levels_, path_, {}, &Level::key)) outline_.written = {begin, gptr()};
    return true;
  }

  bool key(string_t& name) override {
    Level& level = levels_.back();
    if (!level.keys.insert(level.key = name).second)
      throw Error("The request has the key ", Excerpt(name), " twice in one object.");
    if (level.keys.size() <= Body::kMostKeys) return true;
    throw Error("An object of the request has more than ", FormatCount(Body::kMostKeys), " keys.");
  }

  bool parse_error(size_t /*at*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    throw Error("The request is not valid JSON: ", Describe(error), ".");
  }

 private:
  struct Level {
    const char* begin;
    std::string key;
    std::set<std::string> keys;
  };

  bool Count() override {
    if (++values_ <= Body::kMostValues) return true;
    throw Refusal(Status::kTooLarge,
                  "The request has more than " + FormatCount(Body::kMostValues) + " JSON values.");
  }

  bool Open() {
    if (levels_.size() == kMaxJsonDepth)
      throw Error("The request nests more than ", kMaxJsonDepth, " deep.");
    levels_.push_back({gptr() - 1});
    return Count();
  }

  const std::span<const std::string_view> path_;
  std::vector<Level> levels_;
  int64_t values_ = 0;
  Outline outline_;
};

std::optional<int64_t> WholeIn(const Json& value) {
  if (value.is_number_integer()) {
    if (value.is_number_unsigned() && value.get<int64_t>() < 0) return std::nullopt;
    return value.get<int64_t>();
  }
  if (!value.is_number()) return std::nullopt;
  const double number = value;
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

}  // namespace

Outline CheckBody(std::string_view text, std::initializer_list<std::string_view> path) {
  return BodyCheck(text, path).Run();
}

Body::Body(std::string_view text, std::initializer_list<std::string_view> path)
    : written(CheckBody(text, path).written), json(Json::parse(text)) {
  if (!json.is_object()) throw Error("The request must be a JSON object.");
}

Fields::Fields(const Json& object, std::string path) : object_(object), path_(std::move(path)) {
  if (!object.is_object()) Refuse("", "must be an object");
}

const Json* Fields::Take(const std::string& name) {
  const auto found = object_.find(name);
  if (found == object_.end() || found->is_null()) return nullptr;
  taken_.insert(name);
  return &*found;
}

const Json& Fields::Need(const std::string& name) {
  const Json* value = Take(name);
  if (value == nullptr) Refuse(name, "is missing");
  return *value;
}

std::optional<std::string> Fields::Text(const std::string& name) {
  const Json* value = Take(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_string()) Refuse(name, "must be a string");
  return value->get<std::string>();
}

std::optional<bool> Fields::Flag(const std::string& name) {
  const Json* value = Take(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_boolean()) Refuse(name, "must be true or false");
  return value->get<bool>();
}

std::optional<double> Fields::Number(const std::string& name, double least, double most) {
  const Json* value = Take(name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_number() || value->get<double>() < least || value->get<double>() > most)
    Refuse(name, "must be a number from ", least, " to ", most);
  return value->get<double>();
}

std::optional<int64_t> Fields::Whole(const std::string& name, int64_t least, int64_t most) {
  const Json* value = Take(name);
  if (value == nullptr) return std::nullopt;
  const std::optional<int64_t> number = WholeIn(*value);
  if (!number || *number < least || *number > most)
    Refuse(name, "must be a whole number from ", least, " to ", most);
  return number;
}

std::optional<Fields> Fields::Object(const std::string& name) {
  const Json* value = Take(name);
  if (value == nullptr) return std::nullopt;
  return Fields(*value, PathOf(name));
}

std::vector<Fields> Fields::Objects(const std::string& name) {
  const Json& list = Need(name);
  if (!list.is_array()) Refuse(name, "must be a list");
  std::vector<Fields> objects;
  for (const Json& object : list)
    objects.emplace_back(object, PathOf(name) + "[" + std::to_string(objects.size()) + "]");
  return objects;
}

std::vector<std::string_view> Fields::Texts(const std::string& name, size_t most) {
  const Json* value = Take(name);
  if (value == nullptr) return {};
  std::vector<std::string_view> texts;
  // To loop over a string is to see it once.
  for (const Json& text : *value) {
    if (!text.is_string() || texts.size() == most) break;
    texts.emplace_back(text.get_ref<const std::string&>());
  }
  if (value->is_object() || texts.size() < value->size())
    Refuse(name, "must be a string, or a list of up to ", most, " strings");
  return texts;
}

std::vector<Token> Fields::Tokens(const std::string& name, const Json& list, int vocabulary) const {
  if (!list.is_array()) Refuse(name, "must be a list of tokens");
  std::vector<Token> tokens;
  for (const Json& value : list) {
    const int64_t token = WholeIn(value).value_or(-1);
    if (token < 0 || token >= vocabulary)
      Refuse(name, "must have tokens from 0 to ", vocabulary - 1);
    tokens.push_back(static_cast<Token>(token));
  }
  return tokens;
}

void Fields::Ignore(std::initializer_list<const char*> names) {
  for (const char* name : names) Take(name);
}

void Fields::Allow(const std::string& name, const std::vector<Json>& values) {
  const Json* value = Take(name);
  if (value != nullptr && std::ranges::count(values, *value) == 0)
    Refuse(name, "is not supported, unless it is ", values.front().dump());
}

void Fields::Finish() const {
  for (const auto& [name, value] : object_.get_ref<const Json::object_t&>()) {
    if (!value.is_null() && !taken_.contains(name)) Refuse(name, "is not supported");
  }
}

}  // namespace spanwise
