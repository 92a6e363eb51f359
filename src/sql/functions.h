#pragma once

#include <duckdb/main/extension/extension_loader.hpp>
#include <string>
#include <vector>

namespace spanwise {

// Adds the scalar functions ai_NAME, and returns each NAME.
std::vector<std::string> RegisterAiFunctions(duckdb::ExtensionLoader& loader);

}  // namespace spanwise
