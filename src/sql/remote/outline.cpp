#include "sql/remote/outline.h"

#include <algorithm>

namespace spanwise {
namespace {

using Step = Routine::Step;
using Kind = Step::Kind;

class Outliner {
 public:
  Outliner(const Stages& stages, size_t end, duckdb::DataChunk& rows)
      : stages_(stages),
        rows_(rows),
        translator_(stages.place.context, stages.place.Has(Rewrite::kShortCircuit)) {
    outline_.end = end;
    for (const duckdb::LogicalType& type : rows.GetTypes()) translator_.inputs.push_back({type});
  }

  // Throws Untranslatable, and then stage() is the one at fault.
  Outline Write(size_t begin) {
    outline_.routine.root = Chain(begin, {Kind::kAnd});
    outline_.routine.columns = std::move(translator_.columns);
    outline_.model = translator_.model.value_or("");
    for (size_t row = 0; row < rows_.size(); ++row) {
      std::vector<size_t>& counts = outline_.routine.rows.emplace_back().counts;
      for (const Outline::Level& level : outline_.levels)
        counts.push_back(level.partners != nullptr ? level.candidates[row].size() : 1);
    }
    return std::move(outline_);
  }

  size_t stage() const { return stage_; }

 private:
  // Adds the stages from `first` on to the parts of `all`.
  Step Chain(size_t first, Step all) {
    for (stage_ = first; stage_ < outline_.end; ++stage_) {
      if (stages_.unsuited.contains(stage_)) throw Translator::Untranslatable();
      const Stage& stage = stages_.program.stages[stage_];
      if (stage.kind == Stage::Kind::kFilter) {
        AddTests(all, std::nullopt);
      } else if (stage.kind == Stage::Kind::kCompute) {
        all.parts.push_back(translator_.Compute(*stage.expression));
        TakeSources(nullptr);
        translator_.inputs.push_back(
            {stage.expression->GetReturnType(), 0, stage.expression.get()});
      } else {
        all.parts.push_back(Join(stage));
        // Any other join has the later stages inside it.
        if (!stage.OnlyFilters()) break;
      }
    }
    return all;
  }

  void AddTests(Step& all, std::optional<size_t> level) {
    for (const Predicate* predicate : stages_.conditions[stage_]->Order()) {
      all.parts.push_back(translator_.Test(*predicate->expression));
      const size_t first = outline_.sources.size();
      TakeSources(predicate);
      for (Outline::Source& source : std::span(outline_.sources).subspan(first)) {
        source.narrows = source.expression == predicate->expression.get() &&
                         level.value_or(source.level) == source.level;
      }
    }
  }

  void TakeSources(const Predicate* predicate) {
    for (Translator::Source& source : std::exchange(translator_.sources, {}))
      outline_.sources.push_back({std::move(source), stage_, predicate});
  }

  Step Join(const Stage& stage) {
    // Whether a partner is still sought, or a pair still wanted, depends on the other rows.
    const bool stops = stages_.place.Has(Rewrite::kFirstMatch);
    if ((stage.OnlyFiltersPartners() && stops) || (stages_.program.limit && !stage.OnlyFilters()))
      throw Translator::Untranslatable();
    const size_t level = AddLevel(stage);
    std::vector<Translator::Input>& inputs = translator_.inputs;
    const size_t first = inputs.size();
    const size_t next = stage_ + 1;
    for (const duckdb::LogicalType& type : outline_.levels[level].partners->rows->GetTypes())
      inputs.push_back({type, level});
    const size_t last = inputs.size();
    Step pair = {Kind::kAnd};
    AddTests(pair, level);
    const std::vector<int32_t> numbers = {static_cast<int32_t>(level)};

    if (stage.OnlyFilters()) {
      inputs.resize(first);
      Step any = {stops ? Kind::kFirst : Kind::kAny, numbers, {std::move(pair)}};
      if (stage.join_type == JoinType::SEMI) return any;
      return {Kind::kMap, {Routine::kNull, Routine::kTrue, Routine::kFalse}, {std::move(any)}};
    }
    pair.parts.push_back({Kind::kDo, {Routine::kTrue}, {Chain(next, {Kind::kAnd})}});
    Step any = {Kind::kAny, numbers, {std::move(pair)}};
    if (!duckdb::IsLeftOuterJoin(stage.join_type)) return any;
    // A row with no partner goes on with NULLs.
    inputs.resize(last);
    for (Translator::Input& input : std::span(inputs).subspan(first)) input.level = 0;
    return {Kind::kOr, {}, {std::move(any), Chain(next, {Kind::kAnd})}};
  }

  size_t AddLevel(const Stage& stage) {
    if (outline_.levels.size() == Routine::kMostLevels ||
        std::ranges::any_of(stage.driver_keys,
                            [&](const Expr& key) { return translator_.LevelOf(*key) != 0; })) {
      throw Translator::Untranslatable();
    }
    const Partners& partners = *stages_.sides[stage.input - 1];
    const Rows inputs = outline_.InputsFor({.types = translator_.InputTypes()}, rows_,
                                           NumbersFrom(0, rows_.size()), {});
    Rows keys;
    try {
      keys = Evaluator(stages_.place, stage.driver_keys).Evaluate(*inputs);
    } catch (const duckdb::Exception&) {
      // That row may never reach the join.
      throw Translator::Untranslatable();
    }
    outline_.levels.push_back(
        {stage_, &partners, translator_.inputs.size(), partners.Candidates(*keys)});
    return outline_.levels.size() - 1;
  }

  const Stages& stages_;
  duckdb::DataChunk& rows_;
  Translator translator_;
  Outline outline_;
  size_t stage_ = 0;
};

}  // namespace

Outline Outline::Of(const Stages& stages, size_t begin, size_t most, duckdb::DataChunk& rows) {
  for (;;) {
    Outliner outliner(stages, most, rows);
    try {
      return outliner.Write(begin);
    } catch (const Translator::Untranslatable&) {
      most = outliner.stage();
    }
  }
}

Rows Outline::InputsFor(const Translator::Source& source, duckdb::DataChunk& rows,
                        const RowNumbers& numbers, const RowNumbers& partners) const {
  Rows inputs = PickRows(rows, numbers);
  const auto add_nulls = [&](size_t up_to) {
    const auto type = [&](size_t i) { return source.types.begin() + static_cast<int64_t>(i); };
    const Types types(type(inputs->ColumnCount()), type(up_to));
    inputs = Beside(std::move(inputs), NullRows(types, numbers.size()));
  };
  if (const Level& level = levels[source.level]; level.partners != nullptr) {
    add_nulls(level.first_input);
    inputs = Beside(std::move(inputs), PickRows(*level.partners->rows, partners));
  }
  add_nulls(source.types.size());
  return inputs;
}

}  // namespace spanwise
