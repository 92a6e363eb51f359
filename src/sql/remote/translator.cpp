#include "sql/remote/translator.h"

#include <algorithm>
#include <cmath>
#include <duckdb/execution/expression_executor.hpp>
#include <duckdb/planner/expression/bound_case_expression.hpp>
#include <duckdb/planner/expression/bound_constant_expression.hpp>
#include <duckdb/planner/expression/bound_reference_expression.hpp>
#include <duckdb/planner/expression_iterator.hpp>
#include <set>
#include <utility>

#include "sql/request.h"

namespace spanwise {
namespace {

using duckdb::ExpressionIterator;
using duckdb::ExpressionType;
using duckdb::LogicalType;
using duckdb::Value;
using Step = Routine::Step;
using Kind = Step::Kind;

// A column that is computed is translated again wherever it is read. This also keeps a routine
// within the nesting that JSON may have.
constexpr int kMostTerms = 100;

std::vector<Value> Truths() {
  return {Value(LogicalType::BOOLEAN), Value::BOOLEAN(false), Value::BOOLEAN(true)};
}

std::vector<const Expression*> ChildrenOf(const Expression& expression) {
  std::vector<const Expression*> children;
  ExpressionIterator::EnumerateChildren(
      expression, [&](const Expression& child) { children.push_back(&child); });
  return children;
}

std::vector<size_t> InputsOf(const Expression& expression) {
  std::vector<size_t> read;
  ExpressionIterator::VisitExpression<duckdb::BoundReferenceExpression>(
      expression, [&](const auto& input) { read.push_back(input.Index()); });
  return read;
}

// Adds it to `values` if need be.
Routine::Verdict VerdictFor(const Value& value, std::vector<Value>& values) {
  const auto place = std::ranges::find_if(
      values, [&](const Value& other) { return Value::NotDistinctFrom(value, other); });
  const auto verdict = static_cast<Routine::Verdict>(place - values.begin());
  if (place == values.end()) values.push_back(value);
  return verdict;
}

Step Opened(std::vector<Step> parts) { return {Kind::kDo, {Routine::kOpen}, std::move(parts)}; }

}  // namespace

Step Translator::Test(const Expression& predicate) { return Gate(predicate, Routine::kFalse); }

Step Translator::Compute(const Expression& expression) {
  return {Kind::kDo, {Routine::kTrue}, {Translate(expression, {}).step}};
}

Types Translator::InputTypes() const {
  Types types;
  for (const Input& input : inputs) types.push_back(input.type);
  return types;
}

bool Translator::Waits(const Expression& expression) const {
  return Asks(expression) || std::ranges::any_of(InputsOf(expression), [&](size_t input) {
           return inputs.at(input).computed != nullptr;
         });
}

std::optional<size_t> Translator::LevelOf(const Expression& expression) const {
  if (Waits(expression) || IsUnsteady(expression)) return std::nullopt;
  std::set<size_t> levels = {0};
  for (const size_t input : InputsOf(expression)) levels.insert(inputs[input].level);
  return levels.size() <= 2 ? std::optional(*levels.rbegin()) : std::nullopt;
}

// None unless it is the same for all rows, and does not fail.
std::optional<Value> Translator::ValueOf(const Expression& expression) const {
  if (expression.IsVolatile() || !InputsOf(expression).empty()) return std::nullopt;
  try {
    return duckdb::ExpressionExecutor::EvaluateScalar(context_, expression, true);
  } catch (const duckdb::Exception&) {
    return std::nullopt;
  }
}

Step Translator::Read(const Source& source, int count, const Cuts& cuts) {
  Step step = {Kind::kRead};
  Source& own = sources.emplace_back(source);
  own.column = columns.size();
  own.types = InputTypes();
  for (int i = 0; i < count; ++i) {
    step.numbers.push_back(static_cast<int32_t>(columns.size()));
    columns.push_back({source.level, cuts});
  }
  return step;
}

Step Translator::Gate(const Expression& condition, Routine::Verdict for_null) {
  Term term = Translate(condition, {});
  is_blind_ = is_blind_ || term.values.empty();
  Step step = {Kind::kMap, {}, {std::move(term.step)}};
  for (const Value& value : term.values) {
    step.numbers.push_back(value.IsNull()           ? for_null
                           : value.GetValue<bool>() ? Routine::kTrue
                                                    : Routine::kFalse);
  }
  return step;
}

Translator::Term Translator::Translate(const Expression& expression, const Cuts& cuts) {
  if (++terms_ > kMostTerms) throw Untranslatable();
  if (!Waits(expression)) return TranslatePlain(expression);
  if (const AiCall* call = CallOf(expression); call && call->function->uses_model())
    return TranslateCall(expression, *call, cuts);
  switch (expression.GetExpressionClass()) {
    case ExpressionClass::BOUND_REF:
      return Translate(*inputs[InputsOf(expression)[0]].computed, cuts);
    case ExpressionClass::BOUND_CONJUNCTION:
      return TranslateConjunction(expression);
    case ExpressionClass::BOUND_CASE:
      return TranslateCase(expression, 0, cuts);
    case ExpressionClass::BOUND_FUNCTION:
    case ExpressionClass::BOUND_OPERATOR:
      return TranslateFunction(expression);
    default:
      throw Untranslatable();
  }
}

Translator::Term Translator::TranslatePlain(const Expression& expression) {
  if (const std::optional<Value> value = ValueOf(expression)) {
    std::vector<Value> values = {Value(expression.GetReturnType())};
    const Routine::Verdict verdict = VerdictFor(*value, values);
    return {{Kind::kDo, {verdict}}, std::move(values)};
  }
  const std::optional<size_t> level = LevelOf(expression);
  if (!level || expression.GetReturnType() != LogicalType::BOOLEAN) return {Opened({})};
  return {Read({.expression = &expression, .level = *level}, 1, {}), Truths()};
}

Translator::Term Translator::TranslateCall(const Expression& expression, const AiCall& call,
                                           Cuts cuts) {
  const std::vector<const Expression*> arguments = ChildrenOf(expression);
  size_t level = 0;
  for (const Expression* argument : arguments) {
    const std::optional<size_t> own = LevelOf(*argument);
    if (!own || (*own > 0 && level > 0 && *own != level)) throw Untranslatable();
    level = std::max(level, *own);
  }
  if (is_blind_ || !call.function->asks() || call.function->reduces() || call.is_random() ||
      call.has_targets() || model.value_or(call.model) != call.model) {
    throw Untranslatable();
  }
  model = call.model;

  std::vector<Value> values = {Value(expression.GetReturnType())};
  const bool has_label = call.is(AiFunction::Kind::kClassify) && !call.classification.several &&
                         !call.classification.with_probabilities;
  const std::optional<Value> labels = has_label ? ValueOf(*arguments[1]) : std::nullopt;
  if (call.is(AiFunction::Kind::kIf)) {
    cuts = {call.threshold};
    values = Truths();
  } else if (call.is(AiFunction::Kind::kScore) && !cuts.empty()) {
    // Each stands for the scores from the cut before it up to itself.
    for (const double cut : cuts) values.push_back(Value::DOUBLE(cut));
    values.push_back(Value::DOUBLE(std::nextafter(cuts.back(), INFINITY)));
  } else if (labels && !labels->IsNull()) {
    cuts.clear();
    const Request request(call, labels);
    for (const Category& category : request.categories()) {
      cuts.push_back(static_cast<double>(cuts.size()));
      values.emplace_back(category.label);
    }
  } else {
    return {Opened({Read({&expression, &call, 0, level}, call.questions, {})})};
  }
  return {Read({&expression, &call, 0, level}, 1, cuts), std::move(values)};
}

// In the order in which Evaluator takes the terms.
Translator::Term Translator::TranslateConjunction(const Expression& expression) {
  if (!short_circuits_ && Asks(expression)) throw Untranslatable();
  std::vector<const Expression*> terms = ChildrenOf(expression);
  std::stable_partition(terms.begin(), terms.end(),
                        [](const Expression* term) { return !Asks(*term); });
  Step step = {expression.GetExpressionType() == ExpressionType::CONJUNCTION_OR ? Kind::kOr
                                                                                : Kind::kAnd};
  const bool was_blind = is_blind_;
  for (const Expression* term : terms) step.parts.push_back(Gate(*term, Routine::kNull));
  if (std::exchange(is_blind_, was_blind)) return {Opened({std::move(step)})};
  return {std::move(step), Truths()};
}

// From its check number `check` on.
Translator::Term Translator::TranslateCase(const Expression& expression, size_t check,
                                           const Cuts& cuts) {
  const auto& choice = expression.Cast<duckdb::BoundCaseExpression>();
  if (check == choice.CaseChecks().size()) return Translate(choice.Else(), cuts);
  const bool was_blind = is_blind_;
  Step step = {Kind::kIf, {}, {Gate(*choice.CaseChecks()[check].when_expr, Routine::kFalse)}};
  std::array branches = {Translate(*choice.CaseChecks()[check].then_expr, cuts),
                         TranslateCase(expression, check + 1, cuts)};
  bool is_open = std::exchange(is_blind_, was_blind);
  std::vector<Value> values = {Value(expression.GetReturnType())};
  for (Term& branch : branches) {
    is_open = is_open || branch.values.empty();
    Step& part = step.parts.emplace_back(Step{Kind::kMap, {}, {std::move(branch.step)}});
    for (const Value& value : branch.values) part.numbers.push_back(VerdictFor(value, values));
  }
  if (is_open) return {Opened({std::move(step)})};
  return {std::move(step), std::move(values)};
}

Translator::Term Translator::TranslateFunction(const Expression& expression) {
  const ExpressionType type = expression.GetExpressionType();
  const std::vector<const Expression*> children = ChildrenOf(expression);
  std::vector<size_t> waiting;
  std::set<double> cuts;
  bool varies = IsUnsteady(expression);
  for (size_t i = 0; i < children.size(); ++i) {
    if (Waits(*children[i])) {
      // DuckDB evaluates all the children of any other function.
      if (i > 0 && type == ExpressionType::OPERATOR_COALESCE) throw Untranslatable();
      waiting.push_back(i);
      continue;
    }
    const std::optional<Value> value = ValueOf(*children[i]);
    varies = varies || !value;
    if (!value || value->IsNull() || value->type() != LogicalType::DOUBLE) continue;
    // Scores are from 0 to 1.
    const auto given = value->GetValue<double>();
    const double bound = std::isnan(given) ? 2 : std::clamp(given, -1.0, 2.0);
    cuts.insert({std::nextafter(bound, -INFINITY), bound});
  }
  if (type < ExpressionType::COMPARE_BOUNDARY_START || type > ExpressionType::COMPARE_BOUNDARY_END)
    cuts.clear();

  std::vector<Step> parts;
  std::vector<Value> given;
  for (const size_t i : waiting) {
    Term term = Translate(*children[i], {cuts.begin(), cuts.end()});
    parts.push_back(std::move(term.step));
    given = std::move(term.values);
  }
  if (varies || parts.size() > 1 || given.empty()) return {Opened(std::move(parts))};

  Term term = {{Kind::kMap, {}, std::move(parts)}, {Value(expression.GetReturnType())}};
  const Expr trial = expression.Copy();
  for (const Value& value : given) {
    size_t i = 0;
    ExpressionIterator::EnumerateChildren(*trial, [&](Expr& child) {
      if (i++ == waiting[0]) child = duckdb::make_uniq<duckdb::BoundConstantExpression>(value);
    });
    const std::optional<Value> result = ValueOf(*trial);
    term.step.numbers.push_back(result ? VerdictFor(*result, term.values) : Routine::kOpen);
  }
  return term;
}

}  // namespace spanwise
