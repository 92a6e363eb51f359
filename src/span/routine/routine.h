// The program of a SQL operator over some rows, in a form that a server can follow with no DuckDB.
// It says which calls each row needs, given the answers to its earlier ones. It gives no rows: the
// operator makes those from the answers, and asks for any that the routine left open.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/poll.h"

namespace spanwise {

// A semi or anti join asks about so many more of a row's partners, once `tried` have not matched.
// Steps stay full, and a row is asked about at most a quarter more pairs than it needs.
inline size_t PartnersInRound(size_t tried) { return std::clamp<size_t>(tried / 4, 1, 2048); }

struct Routine {
  // The number of one of the few values that a step can give. NULL is always 0.
  using Verdict = int32_t;
  static constexpr Verdict kNull = 0;
  static constexpr Verdict kFalse = 1;
  static constexpr Verdict kTrue = 2;
  // It is not known here, so nothing that depends on it is asked.
  static constexpr Verdict kOpen = -1;
  // A verdict, or what CellFor gives.
  using Cell = int32_t;
  static Cell CellFor(size_t prompt) { return -2 - static_cast<Cell>(prompt); }
  static bool HasPrompt(Cell cell) { return cell < kOpen; }
  static size_t PromptIn(Cell cell) { return -2 - int64_t{cell}; }

  // Level 0 is the row itself, and each other is the partners of one join.
  static constexpr size_t kMostLevels = 8;
  static constexpr size_t kMostRows = 2048;
  // Of all the rows, with each list counted as often as it is used.
  static constexpr size_t kMostCells = 1'000'000;

  struct Step {
    enum class Kind {
      // Asks what the columns `numbers` hold, all at once. It gives the first one's verdict.
      kRead,
      // Gives numbers[its one part's verdict].
      kMap,
      // Takes every part, and gives numbers[0].
      kDo,
      // As in SQL. They stop at the first part that decides.
      kAnd,
      kOr,
      // The parts are a condition, what to give if that is true, and what otherwise.
      kIf,
      // Whether its one part is true of any partner of the level numbers[0].
      kAny,
      // The same, and stops at the round that finds one.
      kFirst,
    };
    Kind kind = Kind::kDo;
    std::vector<int32_t> numbers;
    std::vector<Step> parts;
  };

  // It has a cell for each row, or for each row and each of its partners.
  struct Column {
    size_t level = 0;
    // In order. An answer's verdict is 1 more than the count of those below its score, or below the
    // number of its label.
    std::vector<double> cuts;

    Verdict VerdictOf(std::optional<double> answer) const;
  };

  // Heads, tails and forms are numbered by whoever has them.
  struct Prompt {
    // Among the row's, so that all rows can have one list of a join's prompts.
    size_t head = 0;
    size_t tail = 0;
    size_t form = 0;
    uint64_t seed = 0;
  };

  struct Row {
    // -1 for one whose prompts are left open.
    std::vector<int64_t> heads;
    // For each level, how many cells it has.
    std::vector<size_t> counts;
    // For each column, the number of the list that has them.
    std::vector<size_t> lists;
  };

  Step root;
  std::vector<Column> columns;
  std::vector<Prompt> prompts;
  std::vector<std::vector<Cell>> lists;
  std::vector<Row> rows;
};

struct RoutineCall {
  size_t row = 0;
  size_t column = 0;
  size_t prompt = 0;
};

// Gives each call's score or the number of its label, or none.
using AskAll = std::function<std::vector<std::optional<double>>(std::span<const RoutineCall>)>;

// Takes all the rows through each step together. A call that is needed again is asked again. If
// nested joins make too many tuples, the rest is left open.
void Follow(const Routine& routine, const AskAll& ask, const Poll& poll);

// Whether it is within its limits and Follow can take it, with so many heads, tails and forms.
bool IsWellFormed(const Routine& routine, size_t heads, size_t tails, size_t forms);

}  // namespace spanwise
