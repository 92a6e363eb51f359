// The JSON of a request, read so that nothing in it is dropped in silence.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/token.h"
#include "server/http/refusal.h"

namespace spanwise {

// What is known of a body that has not been built.
struct Outline {
  // Those of the outermost object.
  std::set<std::string> keys;
  // As in Body.
  std::string_view written;
};

// Throws as Body does, but takes any JSON value.
Outline CheckBody(std::string_view text, std::initializer_list<std::string_view> path);

struct Body {
  static constexpr size_t kMostKeys = 1024;
  static constexpr int64_t kMostValues = 4'000'000;

  // Throws an Error for what is not a JSON object, repeats a key or is past the limits.
  explicit Body(std::string_view text, std::initializer_list<std::string_view> path = {});

  // The object at `path` as it was written, with its keys in their order. Empty if there is none.
  std::string_view written;
  Json json;
};

// One object, which must outlive this. A field that is null is absent. Each call throws a Refusal
// that names the field, if that has another type or range.
class Fields {
 public:
  // `path` is the object's own name, if it is not the whole body.
  explicit Fields(const Json& object, std::string path = "");

  // Null if it is absent.
  const Json* Take(const std::string& name);
  const Json& Need(const std::string& name);
  std::optional<std::string> Text(const std::string& name);
  std::optional<bool> Flag(const std::string& name);
  std::optional<double> Number(const std::string& name, double least, double most);
  std::optional<int64_t> Whole(const std::string& name, int64_t least, int64_t most);
  std::optional<Fields> Object(const std::string& name);
  // The objects of a list that is needed.
  std::vector<Fields> Objects(const std::string& name);
  // A text, or a list of up to `most`.
  std::vector<std::string_view> Texts(const std::string& name, size_t most);
  // `list` is the field, or a part of it.
  std::vector<Token> Tokens(const std::string& name, const Json& list, int vocabulary) const;

  // For fields that cannot change the output: with any value, or with one of these.
  void Ignore(std::initializer_list<const char*> names);
  void Allow(const std::string& name, const std::vector<Json>& values);
  // Refuses a field that has not been taken.
  void Finish() const;

  const Json& json() const { return object_; }

  template <class... Parts>
  [[noreturn]] void Refuse(const std::string& name, const Parts&... cause) const {
    const std::string path(Shorten(PathOf(name), 200));
    throw Refusal(Status::kBadRequest, Concatenate("The field ", path, " ", cause..., "."), "",
                  path);
  }

 private:
  std::string PathOf(const std::string& name) const {
    return path_.empty() ? name : name.empty() ? path_ : path_ + "." + name;
  }

  const Json& object_;
  const std::string path_;
  std::set<std::string> taken_;
};

}  // namespace spanwise
