#include "sql/plan/limits.h"

#include <duckdb/planner/operator/logical_limit.hpp>
#include <duckdb/planner/operator/logical_order.hpp>
#include <duckdb/planner/operator/logical_top_n.hpp>

#include "sql/plan/ai_plan.h"

namespace spanwise {
namespace {

std::optional<RowLimit> LimitOf(const duckdb::LogicalLimit& limit) {
  using Kind = duckdb::LimitNodeType;
  const Kind kind = limit.limit_val.Type();
  if (kind != Kind::CONSTANT_VALUE && kind != Kind::EXPRESSION_VALUE) return std::nullopt;
  RowLimit wanted = {0, true};
  for (const duckdb::BoundLimitNode* part : {&limit.limit_val, &limit.offset_val}) {
    if (part->Type() == Kind::CONSTANT_VALUE) wanted.rows += part->GetConstantValue();
    if (part->Type() == Kind::EXPRESSION_VALUE) wanted = {wanted.rows + 1, false};
  }
  return wanted;
}

void SortFirst(Planner& planner, Plan& plan) {
  auto& top = plan->Cast<duckdb::LogicalTopN>();
  if (!LogicalAi::CanFuse(planner, *top.children[0])) return;
  LogicalAi& ai = LogicalAi::Over(planner, top.children[0]);
  if (!ai.KeepsOrder()) return;
  duckdb::vector<duckdb::BoundOrderByNode> orders;
  for (const duckdb::BoundOrderByNode& order : top.orders) {
    Expr key = ai.Inlined(order.expression->Copy());
    if (key->IsVolatile() || key->CanThrow() ||
        !ReadsOnly(*key, ai.children[0]->GetColumnBindings())) {
      return;
    }
    orders.emplace_back(order.type, order.null_order, std::move(key));
  }
  Plan sorted = duckdb::make_uniq<duckdb::LogicalOrder>(std::move(orders));
  sorted->SetEstimatedCardinality(ai.children[0]->EstimateCardinality(planner.context));
  sorted->AddChild(std::move(ai.children[0]));
  ai.children[0] = std::move(sorted);
  Plan limit = duckdb::make_uniq<duckdb::LogicalLimit>(
      duckdb::BoundLimitNode::ConstantValue(static_cast<int64_t>(top.limit)),
      duckdb::BoundLimitNode::ConstantValue(static_cast<int64_t>(top.offset)));
  limit->AddChild(std::move(top.children[0]));
  plan = std::move(limit);
}

// Calls that only add columns can wait until LIMIT and OFFSET have chosen the rows.
void LimitFirst(Planner& planner, Plan& plan) {
  if (!LogicalAi::CanFuse(planner, *plan->children[0]) ||
      !LimitOf(plan->Cast<duckdb::LogicalLimit>()).value_or(RowLimit()).exact)
    return;
  LogicalAi& ai = LogicalAi::Over(planner, plan->children[0]);
  if (std::ranges::count(ai.stages, Stage::Kind::kCompute, &Stage::kind) < std::ssize(ai.stages))
    return;
  Plan top = std::exchange(plan->children[0], std::move(ai.children[0]));
  ai.children[0] = std::exchange(plan, std::move(top));
}

// Whether it may give rows, or know that it has enough, before its first input ends.
bool MayStream(const LogicalOperator& op) {
  if (op.type == Operator::LOGICAL_AGGREGATE_AND_GROUP_BY) return op.expressions.empty();
  constexpr std::array kTypes = {Operator::LOGICAL_FILTER, Operator::LOGICAL_CROSS_PRODUCT,
                                 Operator::LOGICAL_UNNEST, Operator::LOGICAL_WINDOW,
                                 Operator::LOGICAL_DISTINCT};
  return IsJoin(op) || std::ranges::count(kTypes, op.type) > 0;
}

void Push(Planner& planner, Plan& plan, std::optional<RowLimit> wanted) {
  if (plan->type == Operator::LOGICAL_TOP_N) SortFirst(planner, plan);
  if (plan->type == Operator::LOGICAL_LIMIT) LimitFirst(planner, plan);
  LogicalAi* ai = LogicalAi::Of(*plan);
  if (ai) ai->limit = wanted;
  const bool passes_all = plan->type == Operator::LOGICAL_PROJECTION ||
                          (plan->type == Operator::LOGICAL_FILTER && plan->expressions.empty());
  const bool streams = ai || MayStream(*plan);
  if (plan->type == Operator::LOGICAL_LIMIT) {
    wanted = LimitOf(plan->Cast<duckdb::LogicalLimit>());
  } else if (wanted && !passes_all) {
    wanted->exact = false;
  }
  for (size_t i = 0; i < plan->children.size(); ++i) {
    const bool reaches = plan->type == Operator::LOGICAL_LIMIT || passes_all ||
                         plan->type == Operator::LOGICAL_UNION || (streams && i == 0) ||
                         (plan->type == Operator::LOGICAL_MATERIALIZED_CTE && i == 1);
    Push(planner, plan->children[i], reaches ? wanted : std::nullopt);
  }
}

}  // namespace

void PushLimits(Planner& planner, Plan& plan) { Push(planner, plan, std::nullopt); }

}  // namespace spanwise
