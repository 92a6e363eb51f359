#include "sql/plan/expressions.h"

#include <algorithm>
#include <duckdb/planner/expression/bound_case_expression.hpp>
#include <duckdb/planner/expression/bound_cast_expression.hpp>
#include <duckdb/planner/expression/bound_columnref_expression.hpp>
#include <duckdb/planner/expression/bound_comparison_expression.hpp>
#include <duckdb/planner/expression/bound_constant_expression.hpp>
#include <duckdb/planner/expression/bound_operator_expression.hpp>
#include <duckdb/planner/expression_iterator.hpp>
#include <duckdb/planner/logical_operator_visitor.hpp>
#include <duckdb/planner/operator/logical_any_join.hpp>
#include <duckdb/planner/operator/logical_comparison_join.hpp>
#include <duckdb/planner/operator/logical_filter.hpp>

#include "sql/aggregate.h"

namespace spanwise {
namespace {

using duckdb::ExpressionIterator;

bool AnyExpression(LogicalOperator& op, bool (*test)(const Expression&)) {
  bool found = false;
  duckdb::LogicalOperatorVisitor::EnumerateExpressions(
      op, [&](Expr* expression) { found = found || test(**expression); });
  return found;
}

// Puts a column in the place of each call that asks. Returns whether an argument of one can throw.
bool TakeOutAsks(Expr& expression) {
  const AiCall* call = CallOf(*expression);
  const bool asks = call != nullptr && call->function->uses_model();
  bool found = false;
  ExpressionIterator::EnumerateChildren(*expression, [&](Expr& child) {
    found = found || TakeOutAsks(child) || (asks && child->CanThrow());
  });
  if (asks) expression = ColumnAt({}, expression->GetReturnType());
  return found;
}

}  // namespace

AiCall* CallOf(const Expression& expression) {
  if (expression.GetExpressionClass() != ExpressionClass::BOUND_FUNCTION) return nullptr;
  const auto& function = expression.Cast<duckdb::BoundFunctionExpression>();
  if (function.Function().GetSerializeCallback() != AiCall::WriteScalar) return nullptr;
  return &function.BindInfo()->Cast<AiCall>();
}

std::vector<const duckdb::BoundFunctionExpression*> AsksIn(const Expression& expression) {
  std::vector<const duckdb::BoundFunctionExpression*> calls;
  ExpressionIterator::EnumerateChildren(expression, [&](const Expression& child) {
    std::ranges::copy(AsksIn(child), std::back_inserter(calls));
  });
  if (const AiCall* call = CallOf(expression); call && call->function->uses_model()) {
    calls.push_back(&expression.Cast<duckdb::BoundFunctionExpression>());
  }
  return calls;
}

bool Asks(LogicalOperator& op) { return AnyExpression(op, Asks); }

void ForEachCall(
    LogicalOperator& plan,
    const std::function<void(LogicalOperator&, duckdb::BoundFunctionExpression&, AiCall&)>& visit) {
  duckdb::LogicalOperatorVisitor::EnumerateExpressions(plan, [&](Expr* root) {
    ExpressionIterator::EnumerateExpression(*root, [&](Expression& expression) {
      if (AiCall* call = CallOf(expression)) {
        visit(plan, expression.Cast<duckdb::BoundFunctionExpression>(), *call);
      }
    });
  });
  for (const auto& child : plan.children) ForEachCall(*child, visit);
}

void ForEachAggregate(LogicalOperator& plan,
                      const std::function<void(LogicalOperator&, Expression&, AiCall&)>& visit) {
  for (const Expr& expression : plan.expressions) {
    if (AiCall* call = AggregateOf(*expression)) visit(plan, *expression, *call);
  }
  for (const auto& child : plan.children) ForEachAggregate(*child, visit);
}

bool AsksAnywhere(LogicalOperator& plan) {
  bool found = false;
  ForEachCall(plan, [&](auto&, auto&, const AiCall& call) {
    found = found || call.function->uses_model();
  });
  return found;
}

void ForEachLeaf(LogicalOperator& op, const std::function<void(Expression&)>& visit) {
  duckdb::LogicalOperatorVisitor::EnumerateExpressions(op, [&](Expr* root) {
    duckdb::ExpressionIterator::EnumerateExpression(*root, [&](Expression& expression) {
      if (expression.GetExpressionClass() == ExpressionClass::BOUND_COLUMN_REF ||
          expression.GetExpressionClass() == ExpressionClass::BOUND_SUBQUERY) {
        visit(expression);
      }
    });
  });
}

bool IsUnsteady(const Expression& expression) {
  if (!expression.IsVolatile()) return false;
  bool any_volatile = false;
  bool any_unsteady = false;
  ExpressionIterator::EnumerateChildren(expression, [&](const Expression& child) {
    any_volatile = any_volatile || child.IsVolatile();
    any_unsteady = any_unsteady || IsUnsteady(child);
  });
  if (any_unsteady) return true;
  if (const AiCall* call = CallOf(expression)) return call->is_random();
  // With no volatile child, it is the function itself or the body of its lambda.
  return !any_volatile ||
         (expression.GetExpressionClass() == ExpressionClass::BOUND_FUNCTION &&
          expression.Cast<duckdb::BoundFunctionExpression>().Function().GetStability() ==
              duckdb::FunctionStability::VOLATILE);
}

bool IsUnsteady(LogicalOperator& op) { return AnyExpression(op, IsUnsteady); }

bool MayFail(const Expression& expression) {
  if (!Asks(expression)) return expression.CanThrow();
  Expr rest = expression.Copy();
  return TakeOutAsks(rest) || rest->CanThrow();
}

bool MayFail(LogicalOperator& op) { return AnyExpression(op, MayFail); }

duckdb::column_binding_set_t ColumnsIn(const Expression& expression) {
  duckdb::column_binding_set_t columns;
  ExpressionIterator::VisitExpression<duckdb::BoundColumnRefExpression>(
      expression, [&](const auto& column) { columns.insert(column.Binding()); });
  return columns;
}

bool ReadsOnly(const Expression& expression, const Bindings& columns) {
  return std::ranges::all_of(ColumnsIn(expression), [&](const ColumnBinding& column) {
    return std::find(columns.begin(), columns.end(), column) != columns.end();
  });
}

Expr ColumnAt(const ColumnBinding& binding, const duckdb::LogicalType& type) {
  return duckdb::make_uniq<duckdb::BoundColumnRefExpression>(type, binding);
}

Expr Substitute(Expr expression, const std::function<Expr(const ColumnBinding&)>& replacement) {
  if (expression->GetExpressionClass() == ExpressionClass::BOUND_COLUMN_REF) {
    Expr replaced = replacement(expression->Cast<duckdb::BoundColumnRefExpression>().Binding());
    if (!replaced) return expression;
    if (!replaced->HasAlias()) replaced->SetAlias(expression->GetAlias());
    return replaced;
  }
  ExpressionIterator::EnumerateChildren(
      *expression, [&](Expr& child) { child = Substitute(std::move(child), replacement); });
  return expression;
}

Expr Harmless(Expr expression) {
  if (!expression->CanThrow()) return expression;
  auto attempt = duckdb::make_uniq<duckdb::BoundOperatorExpression>(
      duckdb::ExpressionType::OPERATOR_TRY, expression->GetReturnType());
  attempt->GetChildrenMutable().push_back(std::move(expression));
  return attempt;
}

Expr Lenient(const Expression& predicate) {
  return duckdb::BoundComparisonExpression::Create(
      duckdb::ExpressionType::COMPARE_DISTINCT_FROM, Harmless(predicate.Copy()),
      duckdb::make_uniq<duckdb::BoundConstantExpression>(duckdb::Value::BOOLEAN(false)));
}

Expr OnlyIf(Expr condition, Expr expression) {
  Expr null = duckdb::make_uniq<duckdb::BoundConstantExpression>(
      duckdb::Value(expression->GetReturnType()));
  return duckdb::make_uniq<duckdb::BoundCaseExpression>(std::move(condition), std::move(expression),
                                                        std::move(null));
}

Expr AsText(duckdb::ClientContext& context, const Expression& expression) {
  return Harmless(duckdb::BoundCastExpression::AddCastToType(context, expression.Copy(),
                                                             duckdb::LogicalType::VARCHAR));
}

bool IsJoin(const LogicalOperator& op) {
  return op.type == Operator::LOGICAL_ANY_JOIN || op.type == Operator::LOGICAL_COMPARISON_JOIN;
}

duckdb::vector<Expr> TakeConjuncts(LogicalOperator& op) {
  duckdb::vector<Expr> conjuncts = std::exchange(op.expressions, {});
  if (op.type == Operator::LOGICAL_ANY_JOIN) {
    conjuncts.push_back(std::move(op.Cast<duckdb::LogicalAnyJoin>().condition));
  } else if (op.type == Operator::LOGICAL_COMPARISON_JOIN) {
    for (auto& condition : std::exchange(op.Cast<duckdb::LogicalComparisonJoin>().conditions, {})) {
      conjuncts.push_back(duckdb::JoinCondition::CreateExpression(std::move(condition)));
    }
  }
  duckdb::LogicalFilter::SplitPredicates(conjuncts);
  return conjuncts;
}

void PassAllColumns(LogicalOperator& op) {
  if (op.type == Operator::LOGICAL_FILTER) op.Cast<duckdb::LogicalFilter>().projection_map.clear();
  if (!IsJoin(op)) return;
  op.Cast<duckdb::LogicalJoin>().left_projection_map.clear();
  op.Cast<duckdb::LogicalJoin>().right_projection_map.clear();
}

Plan Filtered(Plan input, Expr predicate) {
  Plan filter = duckdb::make_uniq<duckdb::LogicalFilter>(std::move(predicate));
  if (input->has_estimated_cardinality)
    filter->SetEstimatedCardinality(input->estimated_cardinality);
  filter->AddChild(std::move(input));
  return filter;
}

Plan WithColumns(Plan input, const Bindings& columns) {
  const Bindings all = input->GetColumnBindings();
  if (all == columns) return input;
  auto filter = duckdb::make_uniq<duckdb::LogicalFilter>();
  for (const ColumnBinding& column : columns) {
    filter->projection_map.emplace_back(std::find(all.begin(), all.end(), column) - all.begin());
  }
  filter->AddChild(std::move(input));
  return filter;
}

}  // namespace spanwise
