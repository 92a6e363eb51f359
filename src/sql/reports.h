#pragma once

#include <duckdb/main/extension/extension_loader.hpp>

namespace spanwise {

// Adds spanwise_stats() and spanwise_errors().
void RegisterReports(duckdb::ExtensionLoader& loader);

}  // namespace spanwise
