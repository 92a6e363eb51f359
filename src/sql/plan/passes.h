#pragma once

#include <duckdb/main/config.hpp>

namespace spanwise {

// Adds our passes to DuckDB's planner and optimizer. They leave a plan with no AI call alone.
void RegisterPasses(duckdb::DBConfig& config);

}  // namespace spanwise
