// The logical form of our one operator. Rows of its first input, the driver, go through its stages
// in order. Each other input holds the partners of one join stage.
#pragma once

#include <duckdb/planner/operator/logical_extension_operator.hpp>
#include <limits>
#include <optional>
#include <vector>

#include "sql/plan/expressions.h"
#include "sql/plan/planner.h"

namespace spanwise {

struct Predicate {
  Expr expression;
  double selectivity = 1;
  // What one call of it costs. 0 if it makes none.
  double tokens = 0;
};

// Predicates run from the lowest rank up.
inline double RankOf(double cost, double selectivity) {
  return cost / std::max(1 - selectivity, 0.001);
}

// A cascade comes last, so that its targets hold for the rows that pass all the predicates.
inline double RankOf(const Predicate& predicate, double cost, double selectivity) {
  return IsCascade(*predicate.expression) ? std::numeric_limits<double>::infinity()
                                          : RankOf(cost, selectivity);
}

// Whether such a join gives rows of its partners once the driver has ended.
inline bool GivesLateRows(JoinType type) {
  return type == JoinType::RIGHT || type == JoinType::OUTER || type == JoinType::RIGHT_SEMI ||
         type == JoinType::RIGHT_ANTI;
}

struct Stage {
  enum class Kind { kFilter, kCompute, kJoin };
  Kind kind = Kind::kFilter;
  // Of a filter or a join: all must be true. Those that make no call come first.
  std::vector<Predicate> predicates;

  // Of a computation, which adds a column.
  Expr expression;
  ColumnBinding column;

  // Of a join, whose left side is the driver. Only rows with equal keys can pass the predicates.
  JoinType join_type = JoinType::INNER;
  size_t input = 0;
  duckdb::vector<Expr> driver_keys;
  duckdb::vector<Expr> partner_keys;
  std::vector<bool> null_can_match;

  // Estimates: the rows that arrive, and the pairs that a join makes of them.
  double rows = 0;
  double pairs = 0;

  // Its expressions over the rows that it sees, which leaves out `partner_keys`.
  std::vector<Expr*> Expressions();
  bool HasLateRows() const { return GivesLateRows(join_type); }
  // Whether it is a join that gives each row of the driver at most once, and nothing else.
  bool OnlyFilters() const { return join_type == JoinType::SEMI || join_type == JoinType::ANTI; }
  // The same, for its partners.
  bool OnlyFiltersPartners() const {
    return join_type == JoinType::RIGHT_SEMI || join_type == JoinType::RIGHT_ANTI;
  }
};

struct RowLimit {
  // About this many rows are wanted.
  size_t rows = 0;
  // No more than that will be read.
  bool exact = false;
};

// What one row of the driver gives the model to do.
struct Workload {
  // Its texts that are anchors.
  duckdb::vector<Expr> documents;
  // That reads the first of them. None if only embeddings are computed.
  std::optional<std::string> model;
  // What its questions add, and each of its partners.
  double question_tokens = 0;
  double pair_tokens = 0;
  // The most that one answer can take.
  int answer_tokens = 0;
};

class LogicalAi final : public duckdb::LogicalExtensionOperator {
 public:
  struct Output {
    ColumnBinding column;
    Expr expression;
  };

  // `plan` as an operator that more stages can be added to. That is the one which it ends with, if
  // they can be fused. Only projections and filters may stand between.
  static LogicalAi& Over(Planner& planner, Plan& plan);
  // Puts a new operator, with no stages yet, above `plan`.
  static LogicalAi& Wrap(Plan& plan);
  static bool CanFuse(const Planner& planner, LogicalOperator& plan);
  static LogicalAi* Of(LogicalOperator& op);

  // Each takes expressions over the operator's present outputs.
  void AddFilter(Planner& planner, duckdb::vector<Expr> conjuncts);
  // Returns a new output.
  Expr AddComputation(Planner& planner, Expr expression);
  void AddJoin(Planner& planner, JoinType join_type, Plan partners, duckdb::vector<Expr> conjuncts);
  void KeepOutputs(const Bindings& columns);
  Expr Inlined(Expr expression) const;

  // Spares each computation the rows in which neither a later stage nor one of `results` reads it.
  // Those are expressions over the outputs, or by default the outputs themselves.
  void GuardComputations(std::optional<duckdb::vector<Expr>> results);
  // Weighs the predicates, finds the documents and estimates the rows. Comes after all changes.
  void Finish(Planner& planner);
  double EstimateRows(Planner& planner);
  bool HasJoin() const { return children.size() > 1; }
  // Whether it gives each row of the driver at most once, and so can give them in their order.
  bool KeepsOrder() const;

  std::string GetName() const override;
  std::string GetExtensionName() const override { return "spanwise"; }
  bool SupportSerialization() const override { return false; }
  duckdb::InsertionOrderPreservingMap<std::string> ParamsToString() const override {
    return description;
  }
  Bindings GetColumnBindings() override;
  void ResolveColumnBindings(duckdb::ColumnBindingResolver& resolver, Bindings& bindings) override;
  duckdb::PhysicalOperator& CreatePlan(duckdb::ClientContext& context,
                                       duckdb::PhysicalPlanGenerator& generator) override;

  std::vector<Stage> stages;
  std::vector<Output> outputs;
  std::optional<RowLimit> limit;

  Workload workload;
  double driver_rows = 0;
  duckdb::InsertionOrderPreservingMap<std::string> description;

 protected:
  void ResolveTypes() override;

 private:
  void Absorb(Planner& planner, LogicalOperator& op);
  void AddOutputs(LogicalOperator& input);
  bool TryFilterDriver(const Planner& planner, const Expression& predicate);
};

}  // namespace spanwise
