#include "sql/plan/samples.h"

#include <duckdb/execution/execution_context.hpp>
#include <duckdb/execution/expression_executor.hpp>
#include <duckdb/main/connection.hpp>
#include <duckdb/parallel/thread_context.hpp>
#include <duckdb/planner/expression/bound_reference_expression.hpp>
#include <duckdb/planner/operator/logical_aggregate.hpp>
#include <duckdb/planner/operator/logical_cteref.hpp>
#include <duckdb/planner/operator/logical_materialized_cte.hpp>
#include <limits>
#include <set>

#include "base/error.h"
#include "sql/plan/csv_rows.h"

namespace spanwise {
namespace {

constexpr size_t kSampleRows = 256;

Types ColumnTypesOf(const duckdb::LogicalGet& scan) {
  Types types;
  for (const auto& column : scan.GetColumnIds()) types.push_back(scan.GetColumnType(column));
  return types;
}

// The first chunk of a scan, with a column for each of its column ids and without its filters.
Rows ReadFirstChunk(duckdb::ClientContext& context, duckdb::LogicalGet& scan) {
  duckdb::DataChunk chunk;
  chunk.Initialize(context, ColumnTypesOf(scan));
  duckdb::TableFunctionInitInput start(scan.bind_data.get(), scan.GetColumnIds(), {}, nullptr);
  const auto global = scan.function.init_global(context, start);
  duckdb::ThreadContext thread(context);
  duckdb::ExecutionContext execution(context, thread, nullptr);
  const auto local = scan.function.init_local(execution, start, global.get());
  duckdb::TableFunctionInput input(scan.bind_data.get(), local.get(), global.get());
  input.async_result = duckdb::AsyncResultType::IMPLICIT;
  scan.function.function(context, input, chunk);

  // The scan's state owns some of the text.
  Rows rows = NewRows(context, chunk.GetTypes());
  AppendRows(*rows, chunk);
  return rows;
}

// The same for a scan of files, which has state that only the query itself may use.
Rows ReadFileAgain(duckdb::ClientContext& context, const duckdb::LogicalGet& scan) {
  std::string names;
  for (const auto& column : scan.GetColumnIds()) {
    names += duckdb::SQLQuotedIdentifier::ToString(scan.GetColumnName(column)) + ",";
  }
  std::string arguments;
  for (const duckdb::Value& value : scan.parameters) arguments += "," + value.ToSQLString();
  for (const auto& [name, value] : scan.named_parameters) {
    arguments +=
        Concatenate(",", duckdb::SQLQuotedIdentifier::ToString(name), "=>", value.ToSQLString());
  }
  duckdb::Connection connection(*context.db);
  const auto result = connection.Query(Concatenate("SELECT ", names, " FROM ",
                                                   scan.function.GetName().GetIdentifierName(), "(",
                                                   arguments.substr(1), ") LIMIT ", kSampleRows));
  if (result->HasError() || result->GetTypes() != ColumnTypesOf(scan)) return nullptr;
  Rows rows = NewRows(context, result->GetTypes());
  while (const auto chunk = result->Fetch()) AppendRows(*rows, *chunk);
  return rows;
}

}  // namespace

Samples::Samples(duckdb::ClientContext& context, LogicalOperator& plan) : context_(context) {
  plan.ResolveOperatorTypes();
  Index(plan);
}

void Samples::Index(LogicalOperator& op) {
  if (op.type == Operator::LOGICAL_MATERIALIZED_CTE) {
    cte_columns_[op.Cast<duckdb::LogicalMaterializedCTE>().table_index.index] =
        op.children[0]->GetColumnBindings();
  }
  for (const auto& child : op.children) Index(*child);
  const auto define = [&](const duckdb::vector<Expr>& expressions) {
    const Bindings columns = op.GetColumnBindings();
    for (size_t i = 0; i < expressions.size(); ++i)
      definitions_[columns[i]] = expressions[i]->Copy();
  };
  const auto rename = [&](const Bindings& sources) {
    const Bindings columns = op.GetColumnBindings();
    for (size_t i = 0; i < std::min(sources.size(), columns.size()); ++i) {
      definitions_[columns[i]] = ColumnAt(sources[i], op.types[i]);
    }
  };
  if (op.type == Operator::LOGICAL_GET) {
    auto& scan = op.Cast<duckdb::LogicalGet>();
    scans_[scan.table_index.index] = &scan;
  } else if (op.type == Operator::LOGICAL_PROJECTION) {
    define(op.expressions);
  } else if (op.type == Operator::LOGICAL_AGGREGATE_AND_GROUP_BY) {
    define(op.Cast<duckdb::LogicalAggregate>().groups);
  } else if (op.type == Operator::LOGICAL_CTE_REF) {
    rename(cte_columns_[op.Cast<duckdb::LogicalCTERef>().cte_index.index]);
  }
}

// In terms of the columns of scans, as far as that can be told.
Expr Samples::Traced(const Expression& expression) const {
  return Substitute(expression.Copy(), [&](const ColumnBinding& column) {
    const auto found = definitions_.find(column);
    return found == definitions_.end() ? nullptr : Traced(*found->second);
  });
}

duckdb::DataChunk* Samples::RowsOf(duckdb::LogicalGet& scan) {
  const auto [entry, is_new] = rows_.try_emplace(&scan);
  if (!is_new) return entry->second.get();
  if (scan.function.GetName() == "seq_scan" || scan.function.GetName() == "pandas_scan") {
    entry->second = ReadFirstChunk(context_, scan);
  } else if (ScansLocalFile(scan) && !scan.parameters.empty()) {
    entry->second = ReadFileAgain(context_, scan);
  }
  return entry->second.get();
}

std::vector<std::string> Samples::Texts(const Expression& expression) try {
  Expr traced = Traced(expression);
  if (traced->IsVolatile() || traced->HasParameter()) return {};
  const duckdb::column_binding_set_t columns = ColumnsIn(*traced);
  if (columns.empty()) {
    return {duckdb::ExpressionExecutor::EvaluateScalar(context_, *traced, true).ToString()};
  }
  const duckdb::TableIndex table = columns.begin()->table_index;
  const auto in_table = [&](const ColumnBinding& column) { return column.table_index == table; };
  if (!scans_.contains(table.index) || !std::ranges::all_of(columns, in_table)) return {};
  duckdb::DataChunk* rows = RowsOf(*scans_[table.index]);
  if (rows == nullptr || rows->size() == 0) return {};

  const Expr text = Substitute(AsText(context_, *traced), [&](const ColumnBinding& column) -> Expr {
    const size_t index = column.column_index;
    return duckdb::make_uniq<duckdb::BoundReferenceExpression>(rows->data[index].GetType(), index);
  });
  duckdb::Vector values(duckdb::LogicalType::VARCHAR);
  duckdb::ExpressionExecutor(context_, *text).ExecuteExpression(*rows, values);
  std::vector<std::string> texts;
  for (size_t i = 0, count = std::min<size_t>(kSampleRows, rows->size()); i < count; ++i) {
    const duckdb::Value value = values.GetValue(i * rows->size() / count);
    if (!value.IsNull()) texts.push_back(duckdb::StringValue::Get(value));
  }
  return texts;
} catch (const duckdb::Exception&) {
  // A row that cannot be read is for the query itself to report, if it gets that far.
  return {};
}

double Samples::MostValues(const Expression& expression) const {
  std::set<duckdb::idx_t> tables;
  for (const ColumnBinding& column : ColumnsIn(*Traced(expression))) {
    tables.insert(column.table_index.index);
  }
  double values = 1;
  for (const duckdb::idx_t table : tables) {
    const auto scan = scans_.find(table);
    if (scan == scans_.end()) return std::numeric_limits<double>::infinity();
    values *= static_cast<double>(scan->second->EstimateCardinality(context_));
  }
  return values;
}

}  // namespace spanwise
