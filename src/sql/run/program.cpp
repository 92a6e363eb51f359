#include "sql/run/program.h"

#include <algorithm>

#include "sql/connection.h"
#include "sql/remote/dispatch.h"

namespace spanwise {
namespace {

constexpr size_t kWindowRows = 8192;
constexpr size_t kWindowBytes = 16 << 20;
// Where predicates order themselves, groups grow from this, so that they learn before most rows.
constexpr size_t kFirstGroupRows = 8;

bool HasRivalPredicates(const Stage& stage) {
  return std::ranges::count_if(stage.predicates, [](const auto& p) { return p.tokens > 0; }) > 1;
}

}  // namespace

ProgramRun::ProgramRun(duckdb::ClientContext& context, const Program& program,
                       std::vector<Partners*> sides, size_t streams)
    : program_(program),
      sides_(std::move(sides)),
      streams_(streams),
      place_{context, ConnectionState::Of(context).Run(context)},
      outputs_(place_, program.outputs),
      input_(NewRows(context, program.driver_types)),
      most_group_rows_(std::ranges::any_of(program.stages, HasRivalPredicates) ? kFirstGroupRows
                                                                               : kChunkRows) {
  for (const Stage& stage : program.stages) {
    steps_.push_back({stage.expression ? std::make_unique<Evaluator>(place_, *stage.expression)
                                       : std::make_unique<Evaluator>(place_, stage.driver_keys),
                      std::make_unique<Conjunction>(place_, stage.predicates)});
  }
}

void ProgramRun::Add(duckdb::DataChunk& input) {
  duckdb::DataChunk numbered;
  numbered.data.emplace_back(kRowNumberType);
  numbered.data[0].Sequence(static_cast<int64_t>(input_->size()), 1, input.size());
  numbered.data[0].Flatten();
  for (const duckdb::Vector& column : input.data)
    numbered.data.push_back(duckdb::Vector::Ref(column));
  numbered.SetCardinalityUnsafe(input.size());
  AppendRows(*input_, numbered);
  const auto expected = static_cast<int64_t>(program_.limit ? 0 : program_.driver_rows);
  place_.run->progress().Expect(&program_, expected, static_cast<int64_t>(input.size()));
}

void ProgramRun::EndInput() { place_.run->progress().Expect(&program_, 0, 0); }

Gathering* ProgramRun::Unsettled() const {
  const auto step = std::ranges::find_if(steps_, &Step::Unsettled);
  return step == steps_.end() ? nullptr : step->Unsettled();
}

bool ProgramRun::IsFull() const {
  if (Unsettled()) return false;
  return program_.limit || input_->size() >= kWindowRows ||
         input_->GetAllocationSize() >= kWindowBytes;
}

bool ProgramRun::IsSatisfied() const {
  if (program_.stages.back().OnlyFiltersPartners() && place_.Has(Rewrite::kFirstMatch)) {
    return sides_.back()->matched_count == sides_.back()->matched.size();
  }
  return program_.limit && program_.limit->exact && rows_given_ >= program_.limit->rows;
}

// How many more rows or pairs a LIMIT is likely to need, now that `tried` of them have given the
// rows so far. It never more than doubles the work done.
size_t ProgramRun::StillWanted(size_t tried) const {
  if (!program_.limit || Unsettled()) return std::numeric_limits<size_t>::max();
  const auto wanted = static_cast<double>(program_.limit->rows);
  const auto given = static_cast<double>(rows_given_);
  const auto done = static_cast<double>(tried);
  const double more = given < wanted ? (wanted - given) * (done + 1) / (given + 1) : done / 2;
  return static_cast<size_t>(std::clamp(std::min(more, done + wanted), 1.0, 1e9));
}

Rows ProgramRun::Next() {
  while (ready_.empty() && !IsSatisfied() && Advance()) place_.run->Check();
  place_.run->Save();
  if (ready_.empty()) return nullptr;
  Rows rows = outputs_.Evaluate(*ready_.front());
  ready_.pop_front();
  return rows;
}

bool ProgramRun::Advance() {
  place_.visit.is_rehearsal = Unsettled() != nullptr;
  if (!errands_.empty()) {
    Resume(errands_.back());
    return true;
  }
  place_.visit.MoveOn();
  const auto done = static_cast<int64_t>(std::exchange(group_rows_, 0));
  Gathering* const gathering = Unsettled();
  place_.run->progress().AddDone(gathering ? 0 : done);
  if (window_) {
    window_->empty() ? EndWindow() : BeginGroup();
  } else if (windowed_ < input_->size()) {
    OpenWindow();
  } else if (gathering) {
    gathering->Settle(streams_, place_.visit);
    windowed_ = rows_tried_ = pairs_tried_ = 0;
  } else {
    // What was given out still points into the old rows.
    input_ = NewRows(place_.context, program_.driver_types);
    windowed_ = 0;
    return false;
  }
  return true;
}

void ProgramRun::OpenWindow() {
  const size_t count =
      std::min({input_->size() - windowed_, StillWanted(rows_tried_), kWindowRows + kChunkRows});
  RowNumbers numbers = NumbersFrom(windowed_, windowed_ + count);
  windowed_ += count;
  rows_tried_ += count;
  // A row whose key has no partner is dropped before its document is tokenized.
  const Stage& first = program_.stages.front();
  if (first.kind == Stage::Kind::kJoin && !duckdb::IsLeftOuterJoin(first.join_type) &&
      first.join_type != JoinType::ANTI) {
    RowNumbers kept;
    for (const auto part : InChunks(numbers)) {
      const auto candidates =
          sides_.front()->Candidates(*steps_[0].evaluator->Evaluate(*PickRows(*input_, part)));
      for (size_t i = 0; i < part.size(); ++i) {
        if (!candidates[i].empty()) kept.push_back(part[i]);
      }
    }
    group_rows_ = count - kept.size();
    numbers = std::move(kept);
  }
  window_.emplace(place_, program_.workload, *input_, numbers);
}

void ProgramRun::BeginGroup() {
  const Window::Group group = window_->Take(most_group_rows_);
  most_group_rows_ = std::min(2 * most_group_rows_, kChunkRows);
  group_rows_ = group.numbers.size();
  const double pairs = sides_.empty() ? 0 : sides_.front()->MeanCandidates();
  place_.run->progress().BeginPart(
      int64_t(group_rows_),
      group.tokens + double(group_rows_) * pairs * program_.workload.pair_tokens, tally());
  Push(0, 0, PickRows(*input_, group.numbers));
}

void ProgramRun::Resume(Errand& errand) {
  const size_t stage = errand.stage;
  const size_t answered = errand.answered;
  Rows rows = std::move(errand.rows);
  if (!errand.probe) {
    errands_.pop_back();
    return Push(stage, answered, std::move(rows));
  }
  Probe& probe = *errand.probe;
  const size_t before = probe.pairs_left();
  // A semi or anti join gives nothing until its rows are done, so small batches would not help.
  const bool eager = !program_.stages[stage].OnlyFilters();
  rows = probe.Next(std::min(kChunkRows, eager ? StillWanted(pairs_tried_) : kChunkRows));
  if (eager) pairs_tried_ += before - probe.pairs_left();
  if (probe.done()) errands_.pop_back();
  if (rows && !steps_[stage].Unsettled()) Push(stage + 1, answered, std::move(rows));
}

std::optional<size_t> ProgramRun::SendAhead(size_t stage, duckdb::DataChunk& rows) {
  // The stages find the answers as they find those of equal calls.
  if (place_.run->settings().endpoints.empty() || !place_.Has(Rewrite::kSendPrograms) ||
      !place_.Has(Rewrite::kMergeCalls)) {
    return stage;
  }
  Stages stages = {place_, program_, sides_, unsent_stages_};
  for (const Step& step : steps_) stages.conditions.push_back(step.condition.get());
  const auto [end, slices] = Dispatch(stages, stage, rows);
  for (auto slice = slices.rbegin(); slice != slices.rend(); ++slice)
    errands_.push_back({stage, stage, PickRows(rows, *slice)});
  return slices.empty() ? std::optional(end) : std::nullopt;
}

void ProgramRun::Push(size_t stage, size_t answered, Rows rows) {
  for (; stage < steps_.size() && rows->size() > 0; ++stage) {
    const std::optional<size_t> end = stage < answered ? answered : SendAhead(stage, *rows);
    if (!end) return;
    answered = *end;
    const bool is_answered = stage < answered;
    const Stage& plan = program_.stages[stage];
    const Step& step = steps_[stage];
    if (plan.kind == Stage::Kind::kFilter) {
      rows = PickRows(*rows, step.condition->Select(*rows, is_answered));
      continue;
    }
    if (Gathering* gathering = step.evaluator->Unsettled()) return gathering->Add(*rows);
    Rows values = step.evaluator->Evaluate(*rows);
    if (plan.kind == Stage::Kind::kCompute) {
      rows = Beside(std::move(rows), std::move(values));
      continue;
    }
    const Probe::Join join = {plan,
                              *sides_[plan.input - 1],
                              *step.condition,
                              place_.Has(Rewrite::kFirstMatch),
                              !is_answered && place_.run->settings().endpoints.size() > 1,
                              is_answered};
    errands_.push_back({stage, answered, nullptr, Probe(join, std::move(rows), *values)});
    return;
  }
  if (rows->size() > 0) Emit(std::move(rows));
}

Rows ProgramRun::LateRows(size_t& next) {
  Partners& side = *sides_.back();
  const bool wanted = program_.stages.back().join_type == JoinType::RIGHT_SEMI;
  RowNumbers numbers;
  for (; next < side.matched.size() && numbers.size() < kChunkRows; ++next) {
    if (side.matched[next].exchange(false) == wanted)
      numbers.push_back(static_cast<duckdb::sel_t>(next));
  }
  // A recursive query may use the partners again.
  side.matched_count = 0;
  if (numbers.empty()) return nullptr;
  return outputs_.Evaluate(
      *Beside(NullRows(program_.last_join_types, numbers.size()), PickRows(*side.rows, numbers)));
}

void ProgramRun::Emit(Rows rows) {
  if (!program_.keeps_order) {
    rows_given_ += rows->size();
    ready_.push_back(std::move(rows));
    return;
  }
  if (!results_) results_ = NewRows(place_.context, rows->GetTypes());
  AppendRows(*results_, *rows);
}

void ProgramRun::EndWindow() {
  window_.reset();
  if (!results_) return;
  const Rows results = std::move(results_);
  const auto* places = duckdb::FlatVector::GetData<int64_t>(results->data[0]);
  RowNumbers order = NumbersFrom(0, results->size());
  std::ranges::sort(order, {}, [&](duckdb::sel_t row) { return places[row]; });
  for (const auto part : InChunks(order)) ready_.push_back(PickRows(*results, part));
  rows_given_ += order.size();
}

}  // namespace spanwise
