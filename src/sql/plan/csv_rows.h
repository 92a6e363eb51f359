#pragma once

#include <duckdb/planner/operator/logical_get.hpp>

namespace spanwise {

// Whether its first file is an ordinary one, which unlike a pipe can be read twice.
bool ScansLocalFile(const duckdb::LogicalGet& scan);

// Has each scan of CSV files in `plan` estimate its rows from a sample of them. DuckDB takes every
// field for 5 bytes long, which for documents is wrong a hundredfold.
void SampleCsvScans(duckdb::LogicalOperator& plan);

}  // namespace spanwise
