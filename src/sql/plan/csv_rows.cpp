#include "sql/plan/csv_rows.h"

#include <duckdb/common/multi_file/multi_file_states.hpp>
#include <duckdb/planner/operator/logical_get.hpp>
#include <duckdb/storage/statistics/node_statistics.hpp>
#include <filesystem>

#include "base/mapped_file.h"

namespace spanwise {
namespace {

constexpr size_t kSampleBytes = 4 << 20;

const duckdb::MultiFileList& FilesOf(const duckdb::FunctionData& scan) {
  return *scan.Cast<duckdb::MultiFileBindData>().file_list;
}

duckdb::unique_ptr<duckdb::NodeStatistics> EstimateRows(duckdb::ClientContext& /*context*/,
                                                        const duckdb::FunctionData* scan) {
  // A filter on the file's name or partition may have ruled all of them out.
  if (FilesOf(*scan).GetTotalFileCount() == 0) return duckdb::make_uniq<duckdb::NodeStatistics>(0);
  const MappedFile first(FilesOf(*scan).GetFirstFile().path);
  const std::string_view sample = first.text().substr(0, kSampleBytes);
  double lines = 0;
  for (bool quoted = false; const char c : sample) {
    quoted = quoted != (c == '"');
    lines += c == '\n' && !quoted ? 1 : 0;
  }
  const double samples = double(first.text().size()) / double(std::max<size_t>(sample.size(), 1));
  const auto rows = static_cast<duckdb::idx_t>(std::max(lines * samples - 1, 1.0));
  return duckdb::make_uniq<duckdb::NodeStatistics>(rows * FilesOf(*scan).GetTotalFileCount());
}

}  // namespace

bool ScansLocalFile(const duckdb::LogicalGet& scan) {
  std::error_code failure;
  return dynamic_cast<const duckdb::MultiFileBindData*>(scan.bind_data.get()) != nullptr &&
         std::filesystem::is_regular_file(FilesOf(*scan.bind_data).GetFirstFile().path, failure);
}

void SampleCsvScans(duckdb::LogicalOperator& plan) {
  for (const auto& child : plan.children) SampleCsvScans(*child);
  if (plan.type != duckdb::LogicalOperatorType::LOGICAL_GET) return;
  auto& scan = plan.Cast<duckdb::LogicalGet>();
  if (scan.function.GetName() != "read_csv" && scan.function.GetName() != "read_csv_auto") return;
  // A compressed file has no lines.
  const std::filesystem::path path = FilesOf(*scan.bind_data).GetFirstFile().path;
  if (ScansLocalFile(scan) && path.extension() != ".gz" && path.extension() != ".zst") {
    scan.function.cardinality = EstimateRows;
  }
}

}  // namespace spanwise
