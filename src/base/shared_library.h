#pragma once

#include <string>

namespace spanwise {

// The headers define many names as those of later versions, which are the ones to look up.
#define SPANWISE_QUOTED(name) #name
// Declares a member of a SharedLibrary that is the function of its name.
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name that is being declared.
#define SPANWISE_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(Find(SPANWISE_QUOTED(name)))
// NOLINTEND(bugprone-macro-parentheses)

// A library that is opened only when it is needed, so that one build runs with or without it. It
// stays open, since it may have threads of its own.
class SharedLibrary {
 protected:
  // Either throws an Error that has the cause between `failure` and `way_out`.
  SharedLibrary(const std::string& file, std::string failure, std::string way_out);
  void* Find(const char* function) const;

 private:
  void* Checked(void* found) const;

  std::string failure_;
  std::string way_out_;
  void* handle_;
};

}  // namespace spanwise
