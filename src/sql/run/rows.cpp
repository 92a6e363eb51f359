#include "sql/run/rows.h"

#include <algorithm>
#include <numeric>

namespace spanwise {

Rows NewRows(duckdb::ClientContext& context, const Types& types) {
  auto rows = std::make_unique<duckdb::DataChunk>();
  rows->Initialize(context, types);
  return rows;
}

void AppendRows(duckdb::DataChunk& all, const duckdb::DataChunk& more) {
  all.Append(more, duckdb::VectorAppendMode::ALLOW_RESIZE);
}

Rows PickRows(const duckdb::DataChunk& source, std::span<const duckdb::sel_t> numbers) {
  duckdb::SelectionVector selection(std::max<size_t>(numbers.size(), 1));
  std::ranges::copy(numbers, selection.data());
  auto rows = std::make_unique<duckdb::DataChunk>();
  for (const duckdb::Vector& column : source.data) {
    rows->data.emplace_back(column, selection, numbers.size());
  }
  rows->SetCardinalityUnsafe(numbers.size());
  return rows;
}

Rows Beside(Rows left, Rows right) {
  for (duckdb::Vector& column : right->data) left->data.push_back(std::move(column));
  return left;
}

Rows NullRows(const Types& types, size_t count) {
  auto rows = std::make_unique<duckdb::DataChunk>();
  for (const duckdb::LogicalType& type : types) {
    rows->data.emplace_back(duckdb::Value(type), duckdb::count_t(count));
  }
  rows->SetCardinalityUnsafe(count);
  return rows;
}

RowNumbers NumbersFrom(size_t begin, size_t end) {
  RowNumbers numbers(end - begin);
  std::iota(numbers.begin(), numbers.end(), begin);
  return numbers;
}

std::vector<std::span<const duckdb::sel_t>> InChunks(const RowNumbers& numbers) {
  std::vector<std::span<const duckdb::sel_t>> parts;
  for (size_t start = 0; start < numbers.size(); start += kChunkRows) {
    parts.emplace_back(&numbers[start], std::min(kChunkRows, numbers.size() - start));
  }
  return parts;
}

}  // namespace spanwise
