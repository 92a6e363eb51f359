// Chunks of rows that can be moved about, and cut without copying their values.
#pragma once

#include <duckdb/common/types/data_chunk.hpp>
#include <memory>
#include <span>
#include <vector>

namespace spanwise {

using Rows = std::unique_ptr<duckdb::DataChunk>;
using RowNumbers = std::vector<duckdb::sel_t>;
using Types = duckdb::vector<duckdb::LogicalType>;

inline constexpr size_t kChunkRows = STANDARD_VECTOR_SIZE;
inline constexpr duckdb::LogicalTypeId kRowNumberType = duckdb::LogicalTypeId::BIGINT;

// Empty, with memory of its own. AppendRows makes it grow.
Rows NewRows(duckdb::ClientContext& context, const Types& types);
void AppendRows(duckdb::DataChunk& all, const duckdb::DataChunk& more);

// It shares the values with `source`, and keeps them alive.
Rows PickRows(const duckdb::DataChunk& source, std::span<const duckdb::sel_t> numbers);
// `left`, with the columns of `right` after its own.
Rows Beside(Rows left, Rows right);
Rows NullRows(const Types& types, size_t count);

// The numbers in [begin, end).
RowNumbers NumbersFrom(size_t begin, size_t end);
// The numbers, in parts of at most kChunkRows.
std::vector<std::span<const duckdb::sel_t>> InChunks(const RowNumbers& numbers);

}  // namespace spanwise
