#include "sql/run/evaluator.h"

#include <algorithm>
#include <duckdb/planner/expression/bound_conjunction_expression.hpp>
#include <duckdb/planner/expression/bound_reference_expression.hpp>
#include <duckdb/planner/expression_iterator.hpp>

namespace spanwise {
namespace {

// A hint weighs as much as this many rows that were seen.
constexpr double kHintRows = 4;

// The terms of an AND or an OR, over the arguments of the function that stands for it.
struct LazyTerms final : duckdb::FunctionData {
  duckdb::vector<Expr> terms;
  // The value of a term that settles the whole: true for OR.
  bool decisive = false;

  duckdb::unique_ptr<FunctionData> Copy() const override {
    auto copy = duckdb::make_uniq<LazyTerms>();
    for (const Expr& term : terms) copy->terms.push_back(term->Copy());
    copy->decisive = decisive;
    return copy;
  }
  bool Equals(const FunctionData& other) const override { return this == &other; }
};

void RunLazily(duckdb::DataChunk& arguments, duckdb::ExpressionState& state,
               duckdb::Vector& result) {
  const auto& lazy =
      state.expr.Cast<duckdb::BoundFunctionExpression>().BindInfo()->Cast<LazyTerms>();
  bool* answers = duckdb::FlatVector::GetDataMutable<bool>(result);
  std::fill_n(answers, arguments.size(), !lazy.decisive);
  RowNumbers open = NumbersFrom(0, arguments.size());
  for (const Expr& term : lazy.terms) {
    if (open.empty()) break;
    duckdb::Vector values(duckdb::LogicalType::BOOLEAN);
    duckdb::ExpressionExecutor(state.GetContext(), *term)
        .ExecuteExpression(*PickRows(arguments, open), values);
    values.Flatten();
    RowNumbers still_open;
    for (size_t i = 0; i < open.size(); ++i) {
      const bool unknown = duckdb::FlatVector::IsNull(values, i);
      const bool decides =
          !unknown && duckdb::FlatVector::GetData<bool>(values)[i] == lazy.decisive;
      if (unknown || decides) duckdb::FlatVector::SetNull(result, open[i], unknown);
      if (decides) answers[open[i]] = lazy.decisive;
      if (!decides) still_open.push_back(open[i]);
    }
    open = std::move(still_open);
  }
}

// DuckDB evaluates every term of an AND or an OR whose value is wanted, and in a filter it shuffles
// them. This puts a function in its place that takes the cheap ones first.
void MakeLazy(Expr& expression) {
  if (!Asks(*expression)) return;
  if (expression->GetExpressionClass() != ExpressionClass::BOUND_CONJUNCTION) {
    duckdb::ExpressionIterator::EnumerateChildren(*expression, MakeLazy);
    return;
  }
  // The first column is the row's number, so there is always an argument.
  duckdb::vector<Expr> columns;
  columns.push_back(duckdb::make_uniq<duckdb::BoundReferenceExpression>(kRowNumberType, 0));
  duckdb::ExpressionIterator::VisitExpressionMutable<duckdb::BoundReferenceExpression>(
      expression, [&](duckdb::BoundReferenceExpression& column, Expr&) {
        columns.push_back(column.Copy());
        column.IndexMutable() = columns.size() - 1;
      });
  auto lazy = duckdb::make_uniq<LazyTerms>();
  lazy->decisive = expression->GetExpressionType() == duckdb::ExpressionType::CONJUNCTION_OR;
  lazy->terms =
      std::move(expression->Cast<duckdb::BoundConjunctionExpression>().GetChildrenMutable());
  std::stable_partition(lazy->terms.begin(), lazy->terms.end(),
                        [](const Expr& term) { return !Asks(*term); });
  for (Expr& term : lazy->terms) MakeLazy(term);

  Types types;
  for (const Expr& column : columns) types.push_back(column->GetReturnType());
  duckdb::ScalarFunction function("lazily", types, duckdb::LogicalType::BOOLEAN, RunLazily);
  function.SetNullHandling(duckdb::FunctionNullHandling::SPECIAL_HANDLING);
  function.SetVolatile();
  function.SetFallible();
  expression = duckdb::make_uniq<duckdb::BoundFunctionExpression>(
      duckdb::BoundScalarFunction(function), std::move(columns), std::move(lazy));
}

}  // namespace

Evaluator::Evaluator(Workplace& place, const Expression& expression)
    : context_(place.context), executor_(place.context) {
  Add(place, expression);
  if (!IsCascade(expression)) return;
  // The same call in a later stage must agree with the first.
  const Expression& own = *expressions_[0];
  for (const Expression* earlier : place.cascades) {
    if (earlier->Equals(own)) CallOf(own)->cascade = CallOf(*earlier)->cascade;
  }
  if (CallOf(own)->cascade != nullptr) return;
  gathering_ = std::make_unique<Gathering>(context_, *place.run, own);
  place.cascades.push_back(&own);
}

Evaluator::Evaluator(Workplace& place, const duckdb::vector<Expr>& expressions)
    : context_(place.context), executor_(place.context) {
  for (const Expr& expression : expressions) Add(place, *expression);
}

void Evaluator::Add(Workplace& place, const Expression& expression) {
  Expr& own = expressions_.emplace_back(expression.Copy());
  for (const auto* call : AsksIn(*own)) CallOf(*call)->visit = &place.visit;
  if (place.Has(Rewrite::kShortCircuit)) MakeLazy(own);
  types_.push_back(own->GetReturnType());
  executor_.AddExpression(*own);
}

Rows Evaluator::Evaluate(duckdb::DataChunk& rows) {
  Rows values = NewRows(context_, types_);
  executor_.Execute(rows, *values);
  if (std::ranges::all_of(expressions_, [](const Expr& e) {
        return e->GetExpressionClass() == ExpressionClass::BOUND_REF;
      })) {
    return values;
  }
  // They may point into the executor's own buffers, which its next chunk overwrites.
  Rows copy = NewRows(context_, types_);
  AppendRows(*copy, *values);
  return copy;
}

RowNumbers Evaluator::Select(duckdb::DataChunk& rows) {
  duckdb::SelectionVector selection(kChunkRows);
  const size_t count = executor_.SelectExpression(rows, selection);
  RowNumbers numbers(selection.data(), selection.data() + count);
  std::ranges::sort(numbers);
  return numbers;
}

Conjunction::Conjunction(Workplace& place, const std::vector<Predicate>& predicates)
    : place_(place) {
  for (const Predicate& predicate : predicates) {
    terms_.push_back({&predicate, std::make_unique<Evaluator>(place, *predicate.expression)});
  }
}

double Conjunction::Term::Rank() const {
  const double selectivity = (passed + kHintRows * predicate->selectivity) / (seen + kHintRows);
  return RankOf(*predicate, predicate->tokens * (calls + 1) / (seen + 1), selectivity);
}

Gathering* Conjunction::Unsettled() const {
  for (const Term& term : terms_) {
    if (Gathering* gathering = term.evaluator->Unsettled()) return gathering;
  }
  return nullptr;
}

std::vector<const Predicate*> Conjunction::Order() {
  if (place_.Has(Rewrite::kOrderPredicates)) std::ranges::stable_sort(terms_, {}, &Term::Rank);
  std::vector<const Predicate*> predicates;
  for (const Term& term : terms_) predicates.push_back(term.predicate);
  return predicates;
}

void Conjunction::AddCalls(const Predicate& predicate, int64_t calls) {
  std::ranges::find(terms_, &predicate, &Term::predicate)->calls += static_cast<double>(calls);
}

RowNumbers Conjunction::Select(duckdb::DataChunk& rows, bool is_answered) {
  if (!is_answered) Order();
  // Stored answers count too, so that a query that is run again makes the same calls.
  const auto answers = [&] {
    const Stats stats = place_.run->tally().Snapshot();
    return static_cast<double>(stats.model_calls + stats.stored_answers);
  };
  RowNumbers alive = NumbersFrom(0, rows.size());
  // A term that cannot read some row goes again after the others, which may drop that row.
  std::vector<Term*> turns;
  for (Term& term : terms_) turns.push_back(&term);
  for (size_t turn = 0; turn < turns.size() && !alive.empty(); ++turn) {
    Term& term = *turns[turn];
    if (Gathering* gathering = term.evaluator->Unsettled()) {
      place_.visit.may_postpone = false;
      gathering->Add(*PickRows(rows, alive));
      return {};
    }
    const double answers_before = answers();
    RowNumbers passed;
    place_.visit.may_postpone = turn < terms_.size() && turn + 1 < turns.size();
    try {
      passed = term.evaluator->Select(*PickRows(rows, alive));
    } catch (const QueryRun::Postponed&) {
      turns.push_back(&term);
      continue;
    }
    for (duckdb::sel_t& number : passed) number = alive[number];
    term.calls += answers() - answers_before;
    term.seen += static_cast<double>(alive.size());
    term.passed += static_cast<double>(passed.size());
    alive = std::move(passed);
  }
  place_.visit.may_postpone = false;
  return alive;
}

}  // namespace spanwise
