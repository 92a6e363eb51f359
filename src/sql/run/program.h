// A running AI operator, apart from DuckDB's way of calling it.
#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "sql/plan/ai_plan.h"
#include "sql/run/probe.h"
#include "sql/run/window.h"

namespace spanwise {

// A LogicalAi whose expressions read columns by their place in a row. A row is its number in the
// window, the driver's columns, and then those that each stage adds.
struct Program {
  std::vector<Stage> stages;
  duckdb::vector<Expr> outputs;
  Workload workload;
  double driver_rows = 0;
  std::optional<RowLimit> limit;
  bool keeps_order = false;
  // Of a row as it begins, and as it reaches the last join.
  Types driver_types;
  Types last_join_types;
};

// Takes one stream of driver rows through a program. For one thread at a time.
class ProgramRun {
 public:
  // There is a side for each join, in order. This is one of so many `streams`.
  ProgramRun(duckdb::ClientContext& context, const Program& program, std::vector<Partners*> sides,
             size_t streams);

  void Add(duckdb::DataChunk& input);
  void EndInput();
  // Whether enough rows have been added that work should begin before more come.
  bool IsFull() const;
  // Works until there are rows to give. Null once all that were added are done.
  Rows Next();
  // Whether more rows could change nothing: a LIMIT has all that it will read, or every partner
  // that is sought has been found.
  bool IsSatisfied() const;

  // Once every stream has ended: what the last join gives of its partners from `next` on, which
  // this moves forward. Null at their end.
  Rows LateRows(size_t& next);

  const Tally& tally() const { return place_.run->tally(); }

 private:
  struct Step {
    std::unique_ptr<Evaluator> evaluator;  // Of a computation, or of a join's keys.
    std::unique_ptr<Conjunction> condition;

    Gathering* Unsettled() const {
      return evaluator->Unsettled() ? evaluator->Unsettled() : condition->Unsettled();
    }
  };

  // Rows that wait before a stage, or their way through its join.
  struct Errand {
    size_t stage = 0;
    // The first stage whose calls have not been made ahead for them.
    size_t answered = 0;
    Rows rows;
    std::optional<Probe> probe;
  };

  // Does a bounded part of the work. Returns false when there is none left.
  bool Advance();
  // The first cascade that has yet to see the whole input. Until it has, rows stop at its stage,
  // and then they all begin again.
  Gathering* Unsettled() const;
  void OpenWindow();
  void BeginGroup();
  void EndWindow();
  void Resume(Errand& errand);
  void Push(size_t stage, size_t answered, Rows rows);
  // Returns the first stage whose calls the servers have not made. None if the rows have become
  // errands.
  std::optional<size_t> SendAhead(size_t stage, duckdb::DataChunk& rows);
  void Emit(Rows rows);
  size_t StillWanted(size_t tried) const;

  const Program& program_;
  const std::vector<Partners*> sides_;
  const size_t streams_;
  Workplace place_;
  std::vector<Step> steps_;
  Evaluator outputs_;

  // The rows that were added, and how many have been in a window.
  Rows input_;
  size_t windowed_ = 0;
  std::optional<Window> window_;
  // Of the group in hand. The last is the next.
  std::list<Errand> errands_;
  std::set<size_t> unsent_stages_;
  size_t group_rows_ = 0;
  size_t most_group_rows_;
  // The window's results, while they wait to be put back in order.
  Rows results_;
  std::deque<Rows> ready_;

  size_t rows_tried_ = 0;
  size_t pairs_tried_ = 0;
  size_t rows_given_ = 0;
};

}  // namespace spanwise
