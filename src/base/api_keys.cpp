#include "base/api_keys.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/error.h"

namespace spanwise {

std::vector<std::string> ApiKeysInEnvironment() {
  const char* variable = std::getenv("SPANWISE_API_KEY");
  std::istringstream text(variable != nullptr ? variable : "");
  std::vector<std::string> keys;
  for (std::string key; std::getline(text, key, ',');) keys.push_back(key);
  return keys;
}

void CheckApiKey(std::string_view key) {
  if (key.empty() || std::ranges::any_of(key, [](char c) { return c <= ' ' || c > '~'; }))
    throw Error("An API key must be printable ASCII, with no spaces, and not empty.");
}

}  // namespace spanwise
