#include "span/routine/routine.h"

#include <array>
#include <numeric>

namespace spanwise {
namespace {

using Step = Routine::Step;
using Kind = Step::Kind;
using Verdict = Routine::Verdict;
using Verdicts = std::vector<Verdict>;

constexpr size_t kBatchPairs = 8192;
// Of tuples through steps: about a second's worth.
constexpr size_t kMostWork = 100 * Routine::kMostCells;

// A row, with one partner of each join that is under way.
struct Tuple {
  size_t row = 0;
  std::array<uint32_t, Routine::kMostLevels> places = {};
};

std::vector<size_t> Every(size_t count) {
  std::vector<size_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

class Follower {
 public:
  Follower(const Routine& routine, const AskAll& ask, const Poll& poll)
      : routine_(routine), ask_(ask), poll_(poll) {}

  Verdicts Take(const Step& step, std::span<const Tuple> tuples) {
    if (tuples.empty()) return {};
    if (!Spend(tuples.size())) {
      Verdicts open(tuples.size(), Routine::kOpen);
      return open;
    }
    switch (step.kind) {
      case Kind::kRead:
        return Read(step, tuples);
      case Kind::kMap:
        return Map(step, tuples);
      case Kind::kAnd:
      case Kind::kOr:
        return Connect(step, tuples);
      case Kind::kIf:
        return Choose(step, tuples);
      case Kind::kAny:
      case Kind::kFirst:
        return Search(step, tuples);
      case Kind::kDo:
        break;
    }
    for (const Step& part : step.parts) Take(part, tuples);
    Verdicts verdicts(tuples.size(), step.numbers[0]);
    return verdicts;
  }

 private:
  bool Spend(size_t work) {
    poll_();
    return (work_ += work) <= kMostWork;
  }

  Verdicts TakeSome(const Step& step, std::span<const Tuple> tuples,
                    std::span<const size_t> which) {
    std::vector<Tuple> some;
    for (const size_t i : which) some.push_back(tuples[i]);
    return Take(step, some);
  }

  Verdicts Read(const Step& step, std::span<const Tuple> tuples) {
    Verdicts verdicts;
    const size_t batch = std::max<size_t>(kBatchPairs / step.numbers.size(), 1);
    while (verdicts.size() < tuples.size() && Spend(0)) {
      const size_t count = std::min(batch, tuples.size() - verdicts.size());
      std::ranges::copy(ReadBatch(step, tuples.subspan(verdicts.size(), count)),
                        std::back_inserter(verdicts));
      work_ += count * step.numbers.size();
    }
    verdicts.resize(tuples.size(), Routine::kOpen);
    return verdicts;
  }

  Verdicts ReadBatch(const Step& step, std::span<const Tuple> tuples) const {
    Verdicts verdicts;
    std::vector<RoutineCall> calls;
    std::vector<size_t> askers;
    for (const size_t column : step.numbers) {
      for (const Tuple& tuple : tuples) {
        const Routine::Row& row = routine_.rows[tuple.row];
        const Routine::Cell cell =
            routine_.lists[row.lists[column]][tuple.places[routine_.columns[column].level]];
        verdicts.push_back(std::max(cell, Routine::kOpen));
        if (!Routine::HasPrompt(cell)) continue;
        const size_t prompt = Routine::PromptIn(cell);
        if (row.heads[routine_.prompts[prompt].head] < 0) continue;
        calls.push_back({tuple.row, column, prompt});
        askers.push_back(verdicts.size() - 1);
      }
    }
    const std::vector<std::optional<double>> answers = ask_(calls);
    for (size_t i = 0; i < calls.size(); ++i)
      verdicts[askers[i]] = routine_.columns[calls[i].column].VerdictOf(answers[i]);
    verdicts.resize(tuples.size());
    return verdicts;
  }

  Verdicts Map(const Step& step, std::span<const Tuple> tuples) {
    Verdicts verdicts = Take(step.parts[0], tuples);
    for (Verdict& verdict : verdicts) {
      const bool is_listed = verdict >= 0 && verdict < std::ssize(step.numbers);
      verdict = is_listed ? step.numbers[verdict] : Routine::kOpen;
    }
    return verdicts;
  }

  Verdicts Connect(const Step& step, std::span<const Tuple> tuples) {
    const Verdict neutral = step.kind == Kind::kAnd ? Routine::kTrue : Routine::kFalse;
    Verdicts verdicts(tuples.size(), neutral);
    std::vector<size_t> undecided = Every(tuples.size());
    for (const Step& part : step.parts) {
      const Verdicts found = TakeSome(part, tuples, undecided);
      for (size_t i = 0; i < found.size(); ++i) {
        if (found[i] != neutral) verdicts[undecided[i]] = found[i];
      }
      std::erase_if(undecided, [&](size_t i) {
        return verdicts[i] != neutral && verdicts[i] != Routine::kNull;
      });
    }
    return verdicts;
  }

  Verdicts Choose(const Step& step, std::span<const Tuple> tuples) {
    Verdicts verdicts = Take(step.parts[0], tuples);
    std::array<std::vector<size_t>, 2> sides;
    for (size_t i = 0; i < tuples.size(); ++i) {
      if (verdicts[i] != Routine::kOpen) sides[verdicts[i] == Routine::kTrue ? 0 : 1].push_back(i);
    }
    for (size_t side = 0; side < 2; ++side) {
      const Verdicts found = TakeSome(step.parts[1 + side], tuples, sides[side]);
      for (size_t i = 0; i < found.size(); ++i) verdicts[sides[side][i]] = found[i];
    }
    return verdicts;
  }

  Verdicts Search(const Step& step, std::span<const Tuple> tuples) {
    const size_t level = step.numbers[0];
    const bool stops = step.kind == Kind::kFirst;
    Verdicts verdicts(tuples.size(), Routine::kFalse);
    std::vector<size_t> tried(tuples.size());
    const auto left = [&](size_t i) {
      const bool has_stopped = verdicts[i] != Routine::kFalse && (stops || work_ > kMostWork);
      return has_stopped ? 0 : routine_.rows[tuples[i].row].counts[level] - tried[i];
    };
    for (std::vector<size_t> waiting = Every(tuples.size()); !waiting.empty();) {
      std::vector<Tuple> pairs;
      std::vector<size_t> owners;
      for (const size_t i : waiting) {
        const size_t count = std::min(left(i), stops ? PartnersInRound(tried[i]) : kBatchPairs);
        if (pairs.size() + count > kBatchPairs) break;
        for (const size_t end = tried[i] + count; tried[i] < end; ++tried[i]) {
          pairs.emplace_back(tuples[i]).places[level] = static_cast<uint32_t>(tried[i]);
          owners.push_back(i);
        }
      }
      const Verdicts found = Take(step.parts[0], pairs);
      for (size_t i = 0; i < found.size(); ++i) {
        const bool counts = found[i] == Routine::kTrue || found[i] == Routine::kOpen;
        if (counts && verdicts[owners[i]] != Routine::kTrue) verdicts[owners[i]] = found[i];
      }
      std::erase_if(waiting, [&](size_t i) { return left(i) == 0; });
    }
    return verdicts;
  }

  const Routine& routine_;
  const AskAll& ask_;
  const Poll& poll_;
  size_t work_ = 0;
};

// `entered` has a bit for each level that has a partner in hand.
bool IsWellFormed(const Routine& routine, const Step& step, size_t levels, unsigned entered) {
  const size_t numbers = step.numbers.size();
  const size_t parts = step.parts.size();
  bool is_whole = step.kind == Kind::kAnd || step.kind == Kind::kOr ||
                  (step.kind == Kind::kMap && parts == 1) ||
                  (step.kind == Kind::kDo && numbers == 1) ||
                  (step.kind == Kind::kIf && parts == 3);
  if (step.kind == Kind::kRead) {
    is_whole = numbers > 0 && numbers <= routine.columns.size() &&
               std::ranges::all_of(step.numbers, [&](size_t column) {
                 return column < routine.columns.size() &&
                        (entered >> routine.columns[column].level & 1) != 0;
               });
  } else if (step.kind == Kind::kAny || step.kind == Kind::kFirst) {
    const size_t level = numbers == 1 ? step.numbers[0] : levels;
    if (parts != 1 || level >= levels || (entered >> level & 1) != 0) return false;
    entered |= 1U << level;
    is_whole = true;
  }
  return is_whole && std::ranges::all_of(step.parts, [&](const Step& part) {
           return IsWellFormed(routine, part, levels, entered);
         });
}

}  // namespace

Verdict Routine::Column::VerdictOf(std::optional<double> answer) const {
  if (!answer) return kOpen;
  return static_cast<Verdict>(1 + (std::ranges::lower_bound(cuts, *answer) - cuts.begin()));
}

void Follow(const Routine& routine, const AskAll& ask, const Poll& poll) {
  std::vector<Tuple> tuples(routine.rows.size());
  for (size_t row = 0; row < tuples.size(); ++row) tuples[row].row = row;
  Follower(routine, ask, poll).Take(routine.root, tuples);
}

bool IsWellFormed(const Routine& routine, size_t heads, size_t tails, size_t forms) {
  if (routine.rows.empty() || routine.rows.size() > Routine::kMostRows) return false;
  const size_t levels = routine.rows[0].counts.size();
  if (levels == 0 || levels > Routine::kMostLevels) return false;
  for (const Routine::Column& column : routine.columns) {
    if (column.level >= levels || !std::ranges::is_sorted(column.cuts)) return false;
  }
  // For each list, the last of a row's heads that it names, or -1.
  std::vector<int64_t> last_heads;
  for (const std::vector<Routine::Cell>& list : routine.lists) {
    int64_t& last = last_heads.emplace_back(-1);
    for (const Routine::Cell cell : list) {
      if (!Routine::HasPrompt(cell)) continue;
      if (Routine::PromptIn(cell) >= routine.prompts.size()) return false;
      const Routine::Prompt& prompt = routine.prompts[Routine::PromptIn(cell)];
      if (prompt.head >= INT32_MAX || prompt.tail >= tails || prompt.form >= forms) return false;
      last = std::max(last, static_cast<int64_t>(prompt.head));
    }
  }
  size_t cells = 0;
  for (const Routine::Row& row : routine.rows) {
    if (row.counts.size() != levels || row.counts[0] != 1 ||
        std::ranges::max(row.counts) > UINT32_MAX || row.lists.size() != routine.columns.size() ||
        std::ranges::any_of(row.heads, [&](int64_t head) { return head >= int64_t(heads); })) {
      return false;
    }
    for (size_t column = 0; const size_t list : row.lists) {
      if (list >= routine.lists.size() || last_heads[list] >= std::ssize(row.heads) ||
          routine.lists[list].size() != row.counts[routine.columns[column++].level] ||
          (cells += routine.lists[list].size()) > Routine::kMostCells) {
        return false;
      }
    }
  }
  return IsWellFormed(routine, routine.root, levels, 1);
}

}  // namespace spanwise
