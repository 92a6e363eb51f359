// DuckDB's expressions as the steps of a routine. What needs no answer is left to DuckDB, which
// works it out here for each row or pair. What depends on one answer alone, which has few possible
// values, becomes a table of those. Any other result is open, and no call can stand behind it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "span/routine/routine.h"
#include "sql/plan/expressions.h"
#include "sql/run/rows.h"

namespace spanwise {

class Translator {
 public:
  // Thrown for an expression with a call that a routine cannot make when DuckDB would.
  struct Untranslatable : std::exception {};

  // A column of the rows that expressions read.
  struct Input {
    duckdb::LogicalType type;
    size_t level = 0;
    // If it is made by a stage that has yet to run.
    const Expression* computed = nullptr;
  };
  // What fills a column of the routine, or one for each of a call's questions.
  struct Source {
    // A call, or a condition that makes none.
    const Expression* expression = nullptr;
    const AiCall* call = nullptr;
    size_t column = 0;
    size_t level = 0;
    // Of the inputs.
    Types types;
  };

  Translator(duckdb::ClientContext& context, bool short_circuits)
      : context_(context), short_circuits_(short_circuits) {}

  // True or false, which it is for NULL too. All that is translated later stands behind it.
  Routine::Step Test(const Expression& predicate);
  // True, once the calls are made.
  Routine::Step Compute(const Expression& expression);

  // The one level whose inputs it reads, beside the row's. None if it needs two, or an answer, or
  // can give two results for one row.
  std::optional<size_t> LevelOf(const Expression& expression) const;
  Types InputTypes() const;

  std::vector<Input> inputs;
  std::vector<Source> sources;
  std::vector<Routine::Column> columns;
  // That all the calls name.
  std::optional<std::string> model;

 private:
  struct Term {
    Routine::Step step;
    // What each verdict stands for. With none, the verdict is always open.
    std::vector<duckdb::Value> values;
  };
  // The scores at which the comparison that reads a term may change its mind.
  using Cuts = std::vector<double>;

  Term Translate(const Expression& expression, const Cuts& cuts);
  Term TranslatePlain(const Expression& expression);
  Term TranslateCall(const Expression& expression, const AiCall& call, Cuts cuts);
  Term TranslateConjunction(const Expression& expression);
  Term TranslateCase(const Expression& expression, size_t check, const Cuts& cuts);
  Term TranslateFunction(const Expression& expression);
  Routine::Step Gate(const Expression& condition, Routine::Verdict for_null);
  Routine::Step Read(const Source& source, int count, const Cuts& cuts);
  bool Waits(const Expression& expression) const;
  std::optional<duckdb::Value> ValueOf(const Expression& expression) const;

  duckdb::ClientContext& context_;
  const bool short_circuits_;
  int terms_ = 0;
  // Whether what is being translated stands behind a condition that is always open.
  bool is_blind_ = false;
};

}  // namespace spanwise
