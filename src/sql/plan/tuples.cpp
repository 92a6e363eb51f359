#include "sql/plan/tuples.h"

#include <algorithm>
#include <duckdb/planner/expression/bound_case_expression.hpp>
#include <duckdb/planner/expression/bound_cast_expression.hpp>
#include <duckdb/planner/expression/bound_columnref_expression.hpp>
#include <duckdb/planner/expression/bound_constant_expression.hpp>
#include <duckdb/planner/expression/bound_function_expression.hpp>
#include <duckdb/planner/expression_iterator.hpp>
#include <duckdb/planner/operator/logical_aggregate.hpp>
#include <duckdb/planner/operator/logical_cteref.hpp>
#include <duckdb/planner/operator/logical_expression_get.hpp>
#include <duckdb/planner/operator/logical_materialized_cte.hpp>
#include <map>
#include <set>

#include "sql/plan/expressions.h"

namespace spanwise {
namespace {

// Follows a tuple back through columns and branches to every place that makes it.
class TupleTracer {
 public:
  // Without a plan, no column can be followed.
  explicit TupleTracer(LogicalOperator* plan) {
    if (plan) Index(*plan);
  }

  // Empty unless every such place can be seen and they all agree.
  TupleShape Trace(const Expression& tuple) {
    shapes_.clear();
    visited_.clear();
    Follow(tuple);
    return shapes_.size() == 1 ? *shapes_.begin() : TupleShape();
  }

 private:
  void Index(LogicalOperator& op) {
    if (op.type == Operator::LOGICAL_MATERIALIZED_CTE) {
      makers_[op.Cast<duckdb::LogicalMaterializedCTE>().table_index.index] = &op;
    } else {
      for (const duckdb::TableIndex table : op.GetTableIndex()) makers_[table.index] = &op;
    }
    for (const auto& child : op.children) Index(*child);
  }

  void Follow(const Expression& tuple) {
    const duckdb::ExpressionType type = tuple.GetExpressionType();
    if (type == duckdb::ExpressionType::VALUE_CONSTANT &&
        tuple.Cast<duckdb::BoundConstantExpression>().GetValue().IsNull()) {
      return;
    }
    if (duckdb::BoundCastExpression::IsCast(tuple)) {
      Follow(duckdb::BoundCastExpression::Child(tuple.Cast<duckdb::BoundFunctionExpression>()));
    } else if (type == duckdb::ExpressionType::BOUND_COLUMN_REF) {
      Follow(tuple.Cast<duckdb::BoundColumnRefExpression>().Binding());
    } else if (type == duckdb::ExpressionType::CASE_EXPR) {
      const auto& branches = tuple.Cast<duckdb::BoundCaseExpression>();
      for (const auto& check : branches.CaseChecks()) Follow(*check.then_expr);
      Follow(branches.Else());
    } else if (type == duckdb::ExpressionType::OPERATOR_COALESCE) {
      duckdb::ExpressionIterator::EnumerateChildren(tuple, [&](const Expression& e) { Follow(e); });
    } else {
      shapes_.insert(ShapeOfRow(tuple));
    }
  }

  void Follow(const duckdb::ColumnBinding& binding) {
    const size_t column = binding.column_index;
    if (!visited_.emplace(binding.table_index.index, column).second) return;
    const LogicalOperator* op = Maker(binding.table_index);
    const Operator type = op ? op->type : Operator::LOGICAL_INVALID;
    if (type == Operator::LOGICAL_PROJECTION) {
      Follow(*op->expressions[column]);
    } else if (type == Operator::LOGICAL_EXPRESSION_GET) {
      for (const auto& row : op->Cast<duckdb::LogicalExpressionGet>().expressions) {
        Follow(*row[column]);
      }
    } else if (type == Operator::LOGICAL_AGGREGATE_AND_GROUP_BY &&
               op->Cast<duckdb::LogicalAggregate>().group_index == binding.table_index) {
      Follow(*op->Cast<duckdb::LogicalAggregate>().groups[column]);
    } else if (type == Operator::LOGICAL_UNION || type == Operator::LOGICAL_EXCEPT ||
               type == Operator::LOGICAL_INTERSECT) {
      for (const auto& child : op->children) Follow(child->GetColumnBindings()[column]);
    } else if (const LogicalOperator* cte = type == Operator::LOGICAL_CTE_REF
                                                ? Maker(op->Cast<duckdb::LogicalCTERef>().cte_index)
                                                : nullptr;
               cte && cte->type == Operator::LOGICAL_MATERIALIZED_CTE) {
      Follow(cte->children[0]->GetColumnBindings()[column]);
    } else {
      shapes_.emplace();
    }
  }

  const LogicalOperator* Maker(duckdb::TableIndex table) const {
    const auto found = makers_.find(table.index);
    return found == makers_.end() ? nullptr : found->second;
  }

  static TupleShape ShapeOfRow(const Expression& tuple) {
    TupleShape shape;
    if (tuple.GetExpressionClass() != ExpressionClass::BOUND_FUNCTION) return shape;
    const auto& row = tuple.Cast<duckdb::BoundFunctionExpression>();
    if (row.Function().GetName() != "row") return shape;
    for (const auto& field : row.GetChildren()) {
      const bool is_string = field->GetReturnType().id() == duckdb::LogicalTypeId::VARCHAR;
      shape += is_string && field->IsFoldable() ? kText : kValue;
    }
    return shape;
  }

  std::map<duckdb::idx_t, const LogicalOperator*> makers_;
  std::set<std::pair<duckdb::idx_t, size_t>> visited_;
  std::set<TupleShape> shapes_;
};

}  // namespace

TupleShape FindTupleShape(const Expression& tuple) { return TupleTracer(nullptr).Trace(tuple); }

void NoteTupleShapes(LogicalOperator& plan) {
  std::optional<TupleTracer> tracer;
  ForEachCall(plan, [&](LogicalOperator&, duckdb::BoundFunctionExpression& function, AiCall& call) {
    const Expression& prompt = *function.GetChildren()[0];
    if (prompt.GetReturnType().id() != duckdb::LogicalTypeId::TUPLE || !call.shape.empty()) return;
    if (!tracer) tracer.emplace(&plan);
    call.shape = tracer->Trace(prompt);
  });
}

}  // namespace spanwise
