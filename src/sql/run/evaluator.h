// DuckDB's expressions, evaluated so that they make as few calls as they can.
#pragma once

#include <duckdb/execution/expression_executor.hpp>
#include <memory>
#include <vector>

#include "sql/plan/ai_plan.h"
#include "sql/query_run.h"
#include "sql/run/gathering.h"
#include "sql/run/rows.h"

namespace spanwise {

// What the parts of one running operator share.
struct Workplace {
  duckdb::ClientContext& context;
  std::shared_ptr<QueryRun> run;
  Visit visit;
  // The calls that gather rows for a cascade, in the order of their stages.
  std::vector<const Expression*> cascades;

  bool Has(Rewrite rewrite) const { return run->settings().query.rewrites.Has(rewrite); }
};

// Under AND and OR a call runs only for the rows that need it, as it does under CASE and COALESCE.
class Evaluator {
 public:
  Evaluator(Workplace& place, const Expression& expression);
  Evaluator(Workplace& place, const duckdb::vector<Expr>& expressions);

  // A column for each expression.
  Rows Evaluate(duckdb::DataChunk& rows);
  // Where the one expression is true.
  RowNumbers Select(duckdb::DataChunk& rows);

  // If the one expression is a cascade that is not settled, where its rows must go instead.
  Gathering* Unsettled() const {
    return gathering_ && !gathering_->is_settled() ? gathering_.get() : nullptr;
  }

 private:
  void Add(Workplace& place, const Expression& expression);

  duckdb::ClientContext& context_;
  duckdb::vector<Expr> expressions_;
  Types types_;
  duckdb::ExpressionExecutor executor_;
  std::unique_ptr<Gathering> gathering_;
};

// Predicates that must all be true. Those that make calls go by their cost and selectivity so far.
class Conjunction {
 public:
  Conjunction(Workplace& place, const std::vector<Predicate>& predicates);

  // Puts them in the order that now seems best.
  std::vector<const Predicate*> Order();
  // Counts calls that were made ahead for one of them.
  void AddCalls(const Predicate& predicate, int64_t calls);
  // The rows that pass, in order. None do while a cascade gathers them. If the calls were made
  // ahead, the predicates keep the order that they had then.
  RowNumbers Select(duckdb::DataChunk& rows, bool is_answered);
  // The first that rows reach.
  Gathering* Unsettled() const;

 private:
  struct Term {
    const Predicate* predicate;
    std::unique_ptr<Evaluator> evaluator;
    double seen = 0;
    double passed = 0;
    // Equal rows cost one call between them.
    double calls = 0;

    double Rank() const;
  };

  Workplace& place_;
  std::vector<Term> terms_;
};

}  // namespace spanwise
