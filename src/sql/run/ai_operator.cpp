// Our operator as DuckDB runs it: one that streams, with a pipeline for each join's partners before
// it and, for a right or full join, one after it for the partners that are left.
#include <duckdb/execution/physical_plan_generator.hpp>
#include <duckdb/main/profiler/profiling_node.hpp>
#include <duckdb/parallel/meta_pipeline.hpp>
#include <duckdb/parallel/pipeline.hpp>
#include <duckdb/parallel/thread_context.hpp>
#include <duckdb/planner/expression/bound_reference_expression.hpp>

#include "base/error.h"
#include "sql/connection.h"
#include "sql/errors.h"
#include "sql/run/program.h"

namespace spanwise {
namespace {

using Description = duckdb::InsertionOrderPreservingMap<std::string>;

struct AiState final : duckdb::OperatorState {
  std::optional<ProgramRun> run;
  bool working = false;
  Stats stats;
  // What the last chunk points into.
  Rows given;
};

struct LateRowsState final : duckdb::GlobalSourceState {
  std::optional<ProgramRun> run;
  size_t next = 0;
  Rows given;
};

class PhysicalAi final : public duckdb::PhysicalOperator {
 public:
  PhysicalAi(duckdb::PhysicalPlan& plan, const LogicalAi& logical, std::string name,
             Program program)
      : PhysicalOperator(plan, duckdb::PhysicalOperatorType::EXTENSION, logical.types,
                         logical.estimated_cardinality),
        name_(std::move(name)),
        description_(logical.description),
        program_(std::move(program)) {}

  std::string GetName() const override { return name_; }
  Description ParamsToString() const override {
    Description lines = description_;
    SetEstimatedCardinality(lines, estimated_cardinality);
    return lines;
  }

  void BuildPipelines(duckdb::Pipeline& current, duckdb::MetaPipeline& meta) override {
    op_state.reset();
    meta.GetState().AddPipelineOperator(current, *this);
    duckdb::vector<duckdb::shared_ptr<duckdb::Pipeline>> earlier;
    meta.GetPipelines(earlier, false);
    for (size_t i = 1; i < children.size(); ++i) {
      PhysicalOperator& partners = children[i];
      partners.sink_state.reset();
      meta.CreateChildMetaPipeline(current, partners).Build(partners.children[0]);
    }
    children[0].get().BuildPipelines(current, meta);
    if (IsSource()) meta.CreateChildPipeline(current, *this, *earlier.back());
  }

  duckdb::vector<duckdb::const_reference<PhysicalOperator>> GetSources() const override {
    auto sources = children[0].get().GetSources();
    if (IsSource()) sources.emplace_back(*this);
    return sources;
  }

  duckdb::OrderPreservationType OperatorOrder() const override {
    return IsSource() ? duckdb::OrderPreservationType::NO_ORDER
                      : duckdb::OrderPreservationType::INSERTION_ORDER;
  }
  duckdb::OrderPreservationType SourceOrder() const override { return OperatorOrder(); }

  duckdb::unique_ptr<duckdb::GlobalOperatorState> GetGlobalOperatorState(
      duckdb::ClientContext& context) const override {
    ConnectionState::Of(context).MarkAiQuery();
    return duckdb::make_uniq<duckdb::GlobalOperatorState>();
  }
  duckdb::unique_ptr<duckdb::OperatorState> GetOperatorState(
      duckdb::ExecutionContext& /*context*/) const override {
    return duckdb::make_uniq<AiState>();
  }

  duckdb::OperatorResultType Execute(duckdb::ExecutionContext& context, duckdb::DataChunk& input,
                                     duckdb::DataChunk& chunk, duckdb::GlobalOperatorState&,
                                     duckdb::OperatorState& local) const override {
    auto& state = local.Cast<AiState>();
    if (!state.run) Begin(context.client, state.run);
    if (!state.working) state.run->Add(input);
    state.working = (state.working || state.run->IsFull()) && Give(context, state, chunk);
    if (state.working) return duckdb::OperatorResultType::HAVE_MORE_OUTPUT;
    return state.run->IsSatisfied() ? duckdb::OperatorResultType::FINISHED
                                    : duckdb::OperatorResultType::NEED_MORE_INPUT;
  }

  bool RequiresFinalExecute() const override { return true; }
  duckdb::OperatorFinalizeResultType FinalExecute(duckdb::ExecutionContext& context,
                                                  duckdb::DataChunk& chunk,
                                                  duckdb::GlobalOperatorState&,
                                                  duckdb::OperatorState& local) const override {
    auto& state = local.Cast<AiState>();
    if (state.run) state.run->EndInput();
    return state.run && Give(context, state, chunk)
               ? duckdb::OperatorFinalizeResultType::HAVE_MORE_OUTPUT
               : duckdb::OperatorFinalizeResultType::FINISHED;
  }

  bool IsSource() const override { return program_.stages.back().HasLateRows(); }
  duckdb::unique_ptr<duckdb::GlobalSourceState> GetGlobalSourceState(
      duckdb::ClientContext& /*context*/) const override {
    return duckdb::make_uniq<LateRowsState>();
  }

 protected:
  duckdb::SourceResultType GetDataInternal(duckdb::ExecutionContext& context,
                                           duckdb::DataChunk& chunk,
                                           duckdb::OperatorSourceInput& input) const override {
    auto& state = input.global_state.Cast<LateRowsState>();
    if (!state.run) Begin(context.client, state.run);
    state.given = state.run->LateRows(state.next);
    if (!state.given) return duckdb::SourceResultType::FINISHED;
    chunk.Reference(*state.given);
    return duckdb::SourceResultType::HAVE_MORE_OUTPUT;
  }

 private:
  void Begin(duckdb::ClientContext& context, std::optional<ProgramRun>& run) const {
    std::vector<Partners*> sides;
    for (size_t i = 1; i < children.size(); ++i) {
      sides.push_back(&children[i].get().Cast<PhysicalPartners>().partners());
    }
    run.emplace(context, program_, std::move(sides), children[0].get().GetSources().size());
  }

  // Returns whether there were rows.
  bool Give(duckdb::ExecutionContext& context, AiState& state, duckdb::DataChunk& chunk) const {
    const Stats before = state.run->tally().Snapshot();
    state.given = Translating<duckdb::ExecutorException>([&] { return state.run->Next(); });
    if (state.given) chunk.Reference(*state.given);
    if (context.thread.profiler.OperatorMetricsIsInitialized(*this)) {
      state.stats.Add(state.run->tally().Snapshot().Since(before));
      context.thread.profiler.GetOperatorMetrics(*this).SetExtraInfo(Actuals(state.stats));
    }
    return state.given != nullptr;
  }

  // For EXPLAIN ANALYZE, whose box for an extension's operator does not have its name.
  Description Actuals(const Stats& stats) const {
    Description lines;
    lines["Operator"] = name_;
    for (const auto& [label, text] : description_) lines[label] = text;
    lines["Model calls"] = FormatCount(stats.model_calls);
    lines["Stored answers"] = FormatCount(stats.stored_answers);
    lines["Fresh tokens"] =
        FormatCount(stats.fresh_tokens) + " of " + FormatCount(stats.requested_tokens);
    lines["Regret tokens"] = FormatCount(stats.regret_tokens);
    lines["Model time"] = FormatDuration(stats.model_seconds) + ", at the speed of light " +
                          FormatDuration(stats.speed_of_light_seconds);
    return lines;
  }

  const std::string name_;
  const Description description_;
  const Program program_;
};

// The columns of a row, in order.
struct RowLayout {
  Bindings columns;
  Types types;

  void Add(LogicalOperator& input) {
    std::ranges::copy(input.GetColumnBindings(), std::back_inserter(columns));
    std::ranges::copy(input.types, std::back_inserter(types));
  }

  Expr Resolved(Expr expression) const {
    return Substitute(std::move(expression), [&](const ColumnBinding& column) -> Expr {
      const size_t place = std::find(columns.begin(), columns.end(), column) - columns.begin();
      return duckdb::make_uniq<duckdb::BoundReferenceExpression>(types[place], place);
    });
  }
};

Program Compile(LogicalAi& ai) {
  Program program = {.workload = std::move(ai.workload),
                     .driver_rows = ai.driver_rows,
                     .limit = ai.limit,
                     .keeps_order = ai.KeepsOrder()};
  RowLayout layout = {{ColumnBinding()}, {kRowNumberType}};
  layout.Add(*ai.children[0]);
  program.driver_types = layout.types;
  for (Expr& document : program.workload.documents) document = layout.Resolved(std::move(document));
  for (Stage& stage : ai.stages) {
    RowLayout seen = layout;
    if (stage.kind == Stage::Kind::kJoin) {
      program.last_join_types = layout.types;
      RowLayout partner;
      partner.Add(*ai.children[stage.input]);
      for (Expr& key : stage.partner_keys) key = partner.Resolved(std::move(key));
      seen.Add(*ai.children[stage.input]);
      if (!stage.OnlyFilters()) layout = seen;
    }
    for (Expr* expression : stage.Expressions())
      *expression = seen.Resolved(std::move(*expression));
    if (stage.kind == Stage::Kind::kCompute) {
      layout.columns.push_back(stage.column);
      layout.types.push_back(stage.expression->GetReturnType());
    }
  }
  for (auto& output : ai.outputs)
    program.outputs.push_back(layout.Resolved(output.expression->Copy()));
  program.stages = std::move(ai.stages);
  return program;
}

}  // namespace

duckdb::PhysicalOperator& LogicalAi::CreatePlan(duckdb::ClientContext& /*context*/,
                                                duckdb::PhysicalPlanGenerator& generator) {
  const std::string name = GetName();
  Program program = Compile(*this);
  std::vector<duckdb::PhysicalOperator*> inputs = {&generator.CreatePlan(*children[0])};
  for (Stage& stage : program.stages) {
    if (stage.kind != Stage::Kind::kJoin) continue;
    inputs.push_back(&generator.Make<PhysicalPartners>(generator.CreatePlan(*children[stage.input]),
                                                       std::move(stage.partner_keys),
                                                       stage.null_can_match));
  }
  duckdb::PhysicalOperator& op = generator.Make<PhysicalAi>(*this, name, std::move(program));
  for (duckdb::PhysicalOperator* input : inputs) op.children.push_back(*input);
  return op;
}

}  // namespace spanwise
