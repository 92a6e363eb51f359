#include "sql/remote/dispatch.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "span/routine/draft.h"
#include "sql/answers.h"

namespace spanwise {
namespace {

using Place = RoutineDraft::Place;
using Source = Outline::Source;

// A cell with a fact weighs 1.
constexpr size_t kMostWeight = Routine::kMostCells;
constexpr size_t kCallWeight = kMostWeight / RoutineDraft::kMostCalls;
static_assert(kChunkRows <= Routine::kMostRows);

// Thrown if most of a stage's calls have no room in a routine, as when each pair has its own
// document.
struct Unsuited : std::exception {
  explicit Unsuited(size_t at) : stage(at) {}
  size_t stage;
};

// Fills in the cells of a draft.
class Filler {
 public:
  Filler(Workplace& place, const Outline& outline, duckdb::DataChunk& rows, RoutineDraft& draft)
      : place_(place), outline_(outline), rows_(rows), draft_(draft) {
    for (size_t level = 0; level < outline.levels.size(); ++level) {
      auto& reached = reached_.emplace_back();
      for (const Routine::Row& row : outline.routine.rows)
        reached.emplace_back(row.counts[level], true);
    }
  }

  void Fill(const Source& source) {
    std::vector<Place> places;
    for (size_t row = 0; row < rows_.size(); ++row) {
      const std::vector<bool>& reached = reached_[source.level][row];
      for (size_t partner = 0; reached_[0][row][0] && partner < reached.size(); ++partner) {
        if (reached[partner]) places.push_back({row, source.column, partner});
        if (places.size() == kChunkRows) FillChunk(source, std::exchange(places, {}));
      }
    }
    if (!places.empty()) FillChunk(source, places);
  }

 private:
  void FillChunk(const Source& source, const std::vector<Place>& places) {
    place_.run->Check();
    RowNumbers numbers;
    RowNumbers partners;
    for (const Place& place : places) {
      numbers.push_back(static_cast<duckdb::sel_t>(place.row));
      if (source.level > 0)
        partners.push_back(outline_.levels[source.level].candidates[place.row][place.partner]);
    }
    const Rows inputs = outline_.InputsFor(source, rows_, numbers, partners);
    // A row that fails may never get this far. If it does, its stage will fail in the same way.
    const auto leave_open = [&] {
      if (place_.run->failed()) throw;
    };
    try {
      source.call != nullptr ? FillCalls(source, *inputs, places)
                             : FillFacts(source, *inputs, places);
    } catch (const duckdb::Exception&) {
      leave_open();
    } catch (const Error&) {
      leave_open();
    }
  }

  void FillFacts(const Source& source, duckdb::DataChunk& inputs, std::span<const Place> places) {
    duckdb::Vector facts(duckdb::LogicalType::BOOLEAN);
    duckdb::ExpressionExecutor executor(place_.context, *source.expression);
    executor.ExecuteExpression(inputs, facts);
    facts.Flatten();
    for (size_t i = 0; i < places.size(); ++i) {
      const bool is_null = duckdb::FlatVector::IsNull(facts, i);
      const bool holds = !is_null && duckdb::FlatVector::GetData<bool>(facts)[i];
      draft_.Set(places[i], holds ? Routine::kTrue : is_null ? Routine::kNull : Routine::kFalse);
      if (source.narrows && !holds)
        reached_[source.level][places[i].row][places[i].partner] = false;
    }
  }

  void FillCalls(const Source& source, duckdb::DataChunk& inputs, std::span<const Place> places) {
    const auto& children = source.expression->Cast<duckdb::BoundFunctionExpression>().GetChildren();
    Types types;
    for (const Expr& child : children) types.push_back(child->GetReturnType());
    const Rows arguments = NewRows(place_.context, types);
    duckdb::ExpressionExecutor executor(place_.context, children);
    executor.Execute(inputs, *arguments);
    const auto take = [&](std::span<const size_t> askers, std::span<const Question> questions) {
      std::vector<Place> asked;
      for (size_t i = 0, next = 0; i < places.size(); ++i) {
        const bool asks = next < askers.size() && askers[next] == i;
        next += asks ? 1 : 0;
        Place place = places[i];
        for (int field = 0; field < source.call->questions; ++field, ++place.column)
          asks ? asked.push_back(place) : draft_.Set(place, Routine::kNull);
      }
      if (draft_.Ask(questions, asked) > questions.size() / 2) throw Unsuited(source.stage);
    };
    ReadQuestions(*source.call, *place_.run, *arguments, take);
  }

  Workplace& place_;
  const Outline& outline_;
  duckdb::DataChunk& rows_;
  RoutineDraft& draft_;
  // For each level, row and partner: whether the cheap predicates so far let it through.
  std::vector<std::vector<std::vector<bool>>> reached_;
};

// Returns the number of calls that were made.
int64_t Send(const Stages& stages, const Outline& outline, duckdb::DataChunk& rows) {
  std::vector<int64_t> calls(outline.routine.columns.size());
  // What a server leaves undone is drafted again, with the answers that have come.
  for (bool is_done = false; !is_done;) {
    stages.place.run->WithJudge(outline.model, [&](Judge& judge) {
      RoutineDraft draft(judge, outline.routine);
      Filler filler(stages.place, outline, rows, draft);
      try {
        for (const Source& source : outline.sources) filler.Fill(source);
      } catch (const Unsuited& unsuited) {
        stages.unsuited.insert(unsuited.stage);
        is_done = true;
        return;
      }
      is_done = draft.Send(&stages.place.visit, calls);
    });
  }
  for (const Source& source : outline.sources) {
    if (source.call == nullptr || source.predicate == nullptr) continue;
    for (const int64_t made : std::span(calls).subspan(source.column, source.call->questions))
      stages.conditions[source.stage]->AddCalls(*source.predicate, made);
  }
  return std::reduce(calls.begin(), calls.end());
}

std::vector<size_t> WeightsOf(const Outline& outline) {
  std::vector<size_t> weights;
  for (const Routine::Row& row : outline.routine.rows) {
    size_t& weight = weights.emplace_back();
    for (const Source& source : outline.sources)
      weight += row.counts[source.level] *
                (source.call != nullptr ? source.call->questions * kCallWeight : 1);
  }
  return weights;
}

// Slices of every `stride`th row, as long as they may be.
std::vector<RowNumbers> Slice(std::span<const size_t> weights, size_t stride) {
  std::vector<RowNumbers> slices(1);
  size_t weight = 0;
  for (size_t first = 0; first < stride; ++first) {
    for (size_t row = first; row < weights.size(); row += stride) {
      if ((weight += weights[row]) > kMostWeight) {
        slices.emplace_back();
        weight = weights[row];
      }
      slices.back().push_back(static_cast<duckdb::sel_t>(row));
    }
  }
  return slices;
}

}  // namespace

Dispatched Dispatch(const Stages& stages, size_t begin, duckdb::DataChunk& rows) {
  for (size_t most = stages.program.stages.size();;) {
    const Outline outline = Outline::Of(stages, begin, most, rows);
    // One call for each row is one round trip as it is.
    int rounds = 0;
    for (const Source& source : outline.sources)
      rounds += source.call == nullptr ? 0 : source.level == 0 ? 1 : 2;
    if (rounds < 2) return {begin};

    const std::vector<size_t> weights = WeightsOf(outline);
    const size_t total = std::reduce(weights.begin(), weights.end());
    if (total <= kMostWeight) {
      const size_t unsuited = stages.unsuited.size();
      // With none, the rows may all wait for a document that they share, which one server must
      // read.
      if (Send(stages, outline, rows) > 0) return {outline.end};
      if (stages.unsuited.size() == unsuited) return {begin};
      continue;
    }
    // A large join waits until it is known which rows reach it.
    most = std::ranges::max(outline.levels, {}, &Outline::Level::stage).stage;
    if (most > begin) continue;
    // A slice must have work for every server. Rows that have been asked about are on them in runs.
    const size_t servers = stages.place.run->settings().endpoints.size();
    if (std::ranges::max(weights) * servers > kMostWeight) return {begin};
    return {begin, Slice(weights, begin == 0 ? 1 : total / kMostWeight + 1)};
  }
}

}  // namespace spanwise
