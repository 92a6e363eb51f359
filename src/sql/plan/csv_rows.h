#pragma once

#include <duckdb/planner/logical_operator.hpp>

namespace spanwise {

// Has each scan of CSV files in `plan` estimate its rows from a sample of them. DuckDB takes every
// field for 5 bytes long, which for documents is wrong a hundredfold.
void SampleCsvScans(duckdb::LogicalOperator& plan);

}  // namespace spanwise
