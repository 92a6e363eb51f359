#pragma once

#include <duckdb/main/extension/extension_loader.hpp>

namespace spanwise {

// Adds spanwise_stats(), spanwise_errors(), spanwise_begin_job() and spanwise_end_job().
void RegisterReports(duckdb::ExtensionLoader& loader);

}  // namespace spanwise
