#pragma once

#include <duckdb/planner/operator/logical_get.hpp>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "sql/plan/expressions.h"
#include "sql/run/rows.h"

namespace spanwise {

// What the first rows of a query's tables and files say about its expressions.
class Samples {
 public:
  // The scans of `plan` must outlive this. The rest of it may change.
  Samples(duckdb::ClientContext& context, LogicalOperator& plan);

  // Some of its values, as text. Empty unless it is a function of the rows of one table or file.
  std::vector<std::string> Texts(const Expression& expression);

  // The most different values that it can have, judging by the sizes of the tables that it reads.
  double MostValues(const Expression& expression) const;

 private:
  void Index(LogicalOperator& op);
  Expr Traced(const Expression& expression) const;
  duckdb::DataChunk* RowsOf(duckdb::LogicalGet& scan);

  duckdb::ClientContext& context_;
  duckdb::column_binding_map_t<Expr> definitions_;
  std::map<duckdb::idx_t, Bindings> cte_columns_;
  std::map<duckdb::idx_t, duckdb::LogicalGet*> scans_;
  // Null for a scan that cannot be read twice.
  std::map<const duckdb::LogicalGet*, Rows> rows_;
};

}  // namespace spanwise
