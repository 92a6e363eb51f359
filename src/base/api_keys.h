#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace spanwise {

// Those between the commas of SPANWISE_API_KEY, unchecked. A server accepts them all, and a client
// sends the first.
std::vector<std::string> ApiKeysInEnvironment();

// Throws an Error, which does not quote it, for a key that cannot stand in a header.
void CheckApiKey(std::string_view key);

}  // namespace spanwise
