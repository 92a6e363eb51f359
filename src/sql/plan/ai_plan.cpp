#include "sql/plan/ai_plan.h"

#include <algorithm>
#include <duckdb/execution/column_binding_resolver.hpp>
#include <duckdb/planner/expression/bound_comparison_expression.hpp>

#include "sql/plan/guards.h"

namespace spanwise {
namespace {

void InsertPredicate(const Planner& planner, Stage& stage, Expr expression) {
  auto place = stage.predicates.end();
  if (!Asks(*expression) && planner.rewrites.Has(Rewrite::kOrderPredicates)) {
    place = std::ranges::find_if(stage.predicates,
                                 [](const Predicate& other) { return Asks(*other.expression); });
  }
  const double selectivity = SelectivityOf(*expression, stage.kind == Stage::Kind::kJoin);
  stage.predicates.insert(place, {std::move(expression), selectivity});
}

// Notes `conjunct` as a key of the join if it is an equality between the two sides.
void AddKey(Stage& join, const Expression& conjunct, const Bindings& partner_columns) {
  const duckdb::ExpressionType type = conjunct.GetExpressionType();
  if (conjunct.IsVolatile() || (type != duckdb::ExpressionType::COMPARE_EQUAL &&
                                type != duckdb::ExpressionType::COMPARE_NOT_DISTINCT_FROM)) {
    return;
  }
  const auto& comparison = conjunct.Cast<duckdb::BoundFunctionExpression>();
  const Expression* driver = &duckdb::BoundComparisonExpression::Left(comparison);
  const Expression* partner = &duckdb::BoundComparisonExpression::Right(comparison);
  if (ReadsOnly(*driver, partner_columns)) std::swap(driver, partner);
  const duckdb::column_binding_set_t read = ColumnsIn(*driver);
  if (read.empty() || !ReadsOnly(*partner, partner_columns) ||
      std::ranges::any_of(partner_columns, [&](const auto& c) { return read.contains(c); })) {
    return;
  }
  join.driver_keys.push_back(driver->Copy());
  join.partner_keys.push_back(partner->Copy());
  join.null_can_match.push_back(type != duckdb::ExpressionType::COMPARE_EQUAL);
}

}  // namespace

std::vector<Expr*> Stage::Expressions() {
  std::vector<Expr*> all;
  for (Expr& key : driver_keys) all.push_back(&key);
  for (Predicate& predicate : predicates) all.push_back(&predicate.expression);
  if (expression) all.push_back(&expression);
  return all;
}

LogicalAi* LogicalAi::Of(LogicalOperator& op) {
  return op.type == Operator::LOGICAL_EXTENSION_OPERATOR ? dynamic_cast<LogicalAi*>(&op) : nullptr;
}

bool LogicalAi::CanFuse(const Planner& planner, LogicalOperator& plan) {
  if (!planner.rewrites.Has(Rewrite::kFuseStages)) return false;
  if (const LogicalAi* ai = Of(plan)) return !std::ranges::any_of(ai->stages, &Stage::HasLateRows);
  return (plan.type == Operator::LOGICAL_PROJECTION || plan.type == Operator::LOGICAL_FILTER) &&
         !IsUnsteady(plan) && !Asks(plan) && CanFuse(planner, *plan.children[0]);
}

LogicalAi& LogicalAi::Wrap(Plan& plan) {
  auto ai = duckdb::make_uniq<LogicalAi>();
  ai->AddOutputs(*plan);
  ai->AddChild(std::move(plan));
  plan = std::move(ai);
  return *Of(*plan);
}

LogicalAi& LogicalAi::Over(Planner& planner, Plan& plan) {
  if (!CanFuse(planner, *plan)) return Wrap(plan);
  if (!Of(*plan)) {
    Over(planner, plan->children[0]).Absorb(planner, *plan);
    Plan fused = std::move(plan->children[0]);
    plan = std::move(fused);
  }
  return *Of(*plan);
}

void LogicalAi::AddOutputs(LogicalOperator& input) {
  input.ResolveOperatorTypes();
  for (size_t i = 0; const ColumnBinding& column : input.GetColumnBindings()) {
    outputs.push_back({column, ColumnAt(column, input.types[i++])});
  }
}

// Takes over the work of the filter or projection just above.
void LogicalAi::Absorb(Planner& planner, LogicalOperator& op) {
  const Bindings columns = op.GetColumnBindings();
  if (op.type == Operator::LOGICAL_FILTER) {
    AddFilter(planner, TakeConjuncts(op));
    KeepOutputs(columns);
    return;
  }
  std::vector<Output> projected;
  for (size_t i = 0; i < columns.size(); ++i) {
    projected.push_back({columns[i], Inlined(std::move(op.expressions[i]))});
  }
  outputs = std::move(projected);
}

Expr LogicalAi::Inlined(Expr expression) const {
  return Substitute(std::move(expression), [&](const ColumnBinding& column) {
    const auto output = std::ranges::find(outputs, column, &Output::column);
    return output == outputs.end() ? nullptr : output->expression->Copy();
  });
}

void LogicalAi::KeepOutputs(const Bindings& columns) {
  std::vector<Output> kept;
  for (const ColumnBinding& column : columns) {
    kept.push_back(
        {column, std::ranges::find(outputs, column, &Output::column)->expression->Copy()});
  }
  outputs = std::move(kept);
}

// Puts a cheap predicate ahead of all calls. If it can throw, the stages may be what spares it a
// bad row, so it goes ahead only as a copy that lets such rows through. Returns whether that is
// enough.
bool LogicalAi::TryFilterDriver(const Planner& planner, const Expression& predicate) {
  if (predicate.IsVolatile() || !planner.rewrites.Has(Rewrite::kOrderPredicates) ||
      !ReadsOnly(predicate, children[0]->GetColumnBindings())) {
    return false;
  }
  children[0] = Filtered(std::move(children[0]),
                         predicate.CanThrow() ? Lenient(predicate) : predicate.Copy());
  return !predicate.CanThrow();
}

void LogicalAi::AddFilter(Planner& planner, duckdb::vector<Expr> conjuncts) {
  for (Expr& conjunct : conjuncts) conjunct = Inlined(std::move(conjunct));
  std::erase_if(conjuncts,
                [&](const Expr& conjunct) { return TryFilterDriver(planner, *conjunct); });
  // The predicates of one stage may run in any order.
  if (std::ranges::any_of(conjuncts, [](const Expr& conjunct) { return MayFail(*conjunct); })) {
    stages.emplace_back();
    for (Expr& conjunct : conjuncts) InsertPredicate(planner, stages.back(), std::move(conjunct));
    return;
  }
  for (Expr& conjunct : conjuncts) {
    // A row that is dropped needs no computations.
    const duckdb::column_binding_set_t read = ColumnsIn(*conjunct);
    auto place = stages.end();
    while (planner.rewrites.Has(Rewrite::kOrderPredicates) && place != stages.begin() &&
           place[-1].kind == Stage::Kind::kCompute && !read.contains(place[-1].column)) {
      --place;
    }
    const bool joins_last = place != stages.begin() && place[-1].kind == Stage::Kind::kFilter;
    InsertPredicate(planner, joins_last ? place[-1] : *stages.emplace(place), std::move(conjunct));
  }
}

Expr LogicalAi::AddComputation(Planner& planner, Expr expression) {
  const ColumnBinding column(planner.binder.GenerateTableIndex(), duckdb::ProjectionIndex(0));
  Expr result = ColumnAt(column, expression->GetReturnType());
  result->SetAlias(expression->GetName());
  stages.push_back({.kind = Stage::Kind::kCompute,
                    .expression = Inlined(std::move(expression)),
                    .column = column});
  outputs.push_back({column, result->Copy()});
  return result;
}

void LogicalAi::AddJoin(Planner& planner, JoinType join_type, Plan partners,
                        duckdb::vector<Expr> conjuncts) {
  Stage join = {.kind = Stage::Kind::kJoin, .join_type = join_type, .input = children.size()};
  for (Expr& conjunct : conjuncts) {
    conjunct = Inlined(std::move(conjunct));
    AddKey(join, *conjunct, partners->GetColumnBindings());
    InsertPredicate(planner, join, std::move(conjunct));
  }
  if (!join.OnlyFilters()) AddOutputs(*partners);
  AddChild(std::move(partners));
  stages.push_back(std::move(join));
}

bool LogicalAi::KeepsOrder() const {
  return std::ranges::all_of(stages, [](const Stage& stage) {
    return stage.kind != Stage::Kind::kJoin || stage.OnlyFilters();
  });
}

double LogicalAi::EstimateRows(Planner& planner) {
  double rows = driver_rows = planner.RowsOf(*children[0]);
  for (Stage& stage : stages) {
    stage.rows = rows;
    const double partners = stage.input > 0 ? planner.RowsOf(*children[stage.input]) : 1;
    // With keys, each row of the larger side is taken to have one match.
    stage.pairs = rows = stage.driver_keys.empty() ? rows * partners : std::max(rows, partners);
    for (const Predicate& predicate : stage.predicates) {
      if (stage.driver_keys.empty() || Asks(*predicate.expression)) rows *= predicate.selectivity;
    }
    if (stage.OnlyFilters()) rows = std::min(rows, stage.rows);
    if (duckdb::IsLeftOuterJoin(stage.join_type)) rows = std::max(rows, stage.rows);
  }
  SetEstimatedCardinality(static_cast<duckdb::idx_t>(std::clamp(rows, 1.0, 1e18)));
  return rows;
}

void LogicalAi::GuardComputations(std::optional<duckdb::vector<Expr>> results) {
  if (results) {
    for (Expr& result : *results) result = Inlined(std::move(result));
  } else {
    results.emplace();
    for (const Output& output : outputs) results->push_back(output.expression->Copy());
  }
  Bindings known = children[0]->GetColumnBindings();
  for (auto stage = stages.begin(); stage != stages.end(); ++stage) {
    if (stage->kind != Stage::Kind::kCompute) continue;
    std::vector<const Expression*> readers;
    for (const Expr& result : *results) readers.push_back(result.get());
    for (auto later = stage + 1; later != stages.end(); ++later) {
      for (const Expr* expression : later->Expressions()) readers.push_back(expression->get());
    }
    if (Expr guard = GuardOf(readers, {stage->column}, known)) {
      stage->expression = OnlyIf(std::move(guard), std::move(stage->expression));
    }
    known.push_back(stage->column);
  }
}

void LogicalAi::Finish(Planner& planner) {
  EstimateRows(planner);
  auto& [documents, model, question_tokens, pair_tokens, answer_tokens] = workload;
  const Bindings driver_columns = children[0]->GetColumnBindings();
  std::vector<const Expression*> anchors;
  for (Stage& stage : stages) {
    for (Expr* expression : stage.Expressions()) {
      for (const auto* call : AsksIn(**expression)) {
        const AiCall& own = *CallOf(*call);
        if (!own.function->asks()) continue;
        const CallParts parts = planner.PartsOf(*call);
        if (!model) model = own.model;
        anchors.push_back(&parts.document());
        question_tokens += parts.TailTokens();
        if (!own.function->scores())
          answer_tokens = std::max(answer_tokens, own.sampling.max_tokens);
        if (stage.kind == Stage::Kind::kJoin) pair_tokens += parts.TailTokens();
        const Expression& document = parts.document();
        if (own.function->reduces() || document.IsVolatile() ||
            !ReadsOnly(document, driver_columns))
          continue;
        Expr text = AsText(planner.context, document);
        if (std::ranges::none_of(documents, [&](const Expr& e) { return e->Equals(*text); })) {
          documents.push_back(std::move(text));
        }
      }
    }
  }
  // A document that another call reads too is paid for whichever runs first.
  for (Stage& stage : stages) {
    for (Predicate& predicate : stage.predicates) {
      for (const auto* call : AsksIn(*predicate.expression)) {
        const CallParts parts = planner.PartsOf(*call);
        const auto same = [&](const Expression* other) { return other->Equals(parts.document()); };
        predicate.tokens += parts.TailTokens();
        if (std::ranges::count_if(anchors, same) == 1 && parts.values.size() == 1) {
          predicate.tokens += parts.DocumentTokens();
        }
      }
    }
  }
}

std::string LogicalAi::GetName() const {
  const bool filters = std::ranges::any_of(
      stages, [](const Stage& stage) { return stage.kind == Stage::Kind::kFilter; });
  return HasJoin() ? "AI_JOIN" : filters ? "AI_FILTER" : "AI_PROJECTION";
}

Bindings LogicalAi::GetColumnBindings() {
  Bindings columns;
  for (const Output& output : outputs) columns.push_back(output.column);
  return columns;
}

void LogicalAi::ResolveTypes() {
  for (const Output& output : outputs) types.push_back(output.expression->GetReturnType());
}

// CreatePlan resolves the operator's own expressions.
void LogicalAi::ResolveColumnBindings(duckdb::ColumnBindingResolver& resolver, Bindings& bindings) {
  for (const auto& child : children) resolver.VisitOperator(*child);
  bindings = GetColumnBindings();
}

}  // namespace spanwise
