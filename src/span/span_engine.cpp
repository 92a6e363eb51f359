#include "span/span_engine.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "span/explain.h"
#include "span/run/bulk.h"
#include "span/run/executor.h"
#include "span/run/prefills.h"
#include "span/run/progress.h"

namespace spanwise {
namespace {

// Of the searches that are made together.
constexpr size_t kMostSearches = 256;
constexpr size_t kMostSearchBytes = 16 << 20;

// Under 2^53, so that it survives every reader of JSON.
uint64_t DrawSeed() { return RandomBits() >> 11; }

void AddParameters(const SpanNode& node, std::set<std::string_view>& seen,
                   std::vector<std::string>& names) {
  if (node.kind == SpanNode::Kind::kParam && seen.insert(node.text).second)
    names.push_back(node.text);
  for (const SpanNode& child : node.children) AddParameters(child, seen, names);
}

bool Searches(const SpanNode& node) {
  return node.kind == SpanNode::Kind::kRetrieve || node.kind == SpanNode::Kind::kAugment ||
         std::ranges::any_of(node.children, Searches);
}

// Binds each row that has all its values with stand-ins for its passages, to learn what it searches
// for, and has `visit` make those searches many at a time.
void SearchAhead(const PreparedPlan& plan, PlanInputs inputs,
                 std::span<const SpanValues* const> rows, Retriever::Visit& visit,
                 const Poll& poll) {
  std::vector<Retriever::Visit::Wanted> searches;
  size_t bytes = 0;
  inputs.search = [&](const SpanNode& node, std::string_view body, std::string_view document) {
    searches.push_back({&node, std::string(body), std::string(document)});
    bytes += body.size() + document.size();
    return std::vector<std::string_view>(node.count, "a");
  };
  for (const SpanValues* values : rows) {
    poll();
    inputs.values = values;
    try {
      plan.Bind(inputs);
    } catch (const Error&) {
      // The row fails when it is bound in earnest.
    }
    if (values != rows.back() && searches.size() < kMostSearches && bytes < kMostSearchBytes)
      continue;
    visit.SearchAhead(searches);
    searches.clear();
    bytes = 0;
  }
}

SpanNode Checked(SpanNode query) {
  CheckSpanQuery(query);
  return query;
}

}  // namespace

PreparedQuery::PreparedQuery(SpanEngine& engine, SpanNode query,
                             const std::optional<QuerySettings>& settings)
    : engine_(engine),
      query_(Checked(std::move(query))),
      cast_(engine.models(), engine.tokens(), settings.value_or(engine.models().settings().query),
            engine.tenant()),
      plan_(query_, cast_.settings().plus_attention) {
  std::set<std::string_view> seen;
  AddParameters(query_, seen, parameters_);
}

void PreparedQuery::CheckValues(const SpanValues& values, bool needs_all) const {
  size_t given = 0;
  for (const std::string& name : parameters_) {
    given += values.count(name);
    if (needs_all && !values.contains(name))
      throw Error("The parameter ", Excerpt(name), " has no value.");
  }
  if (given == values.size()) return;
  for (const auto& [name, _] : values) {
    if (std::ranges::count(parameters_, name) == 0)
      throw Error("The query has no parameter ", Excerpt(name), ".");
  }
}

PlanInputs PreparedQuery::InputsFor(const SpanValues& values, Retriever::Visit& visit) const {
  return {.values = &values,
          .search = std::bind_front(&Retriever::Visit::Search, &visit),
          .seed = DrawSeed(),
          .plus_attention = settings().plus_attention,
          .rewrites = settings().rewrites};
}

void PreparedQuery::Prefill(const SpanWatch& watch) {
  Retriever::Visit visit(engine_.retriever(), *watch.tally, watch.poll);
  const SpanValues none;
  const SpanPlan plan = PlanSpanQuery(query_, InputsFor(none, visit));
  cast_.Check(plan, watch.poll);
  if (cast_.fleet() != nullptr) return;
  const int64_t pages = cast_.Load(*watch.tally, watch.poll);
  Dispatcher dispatcher(watch.tally, watch.poll);
  held_ = HoldKnown(cast_, plan, pages / 2, &dispatcher);
  while (!dispatcher.idle()) dispatcher.Turn();
}

SpanResult PreparedQuery::Run(const SpanValues& values, const SpanWatch& watch) const {
  CheckValues(values, true);
  // To servers, a query on its own is one that someone waits for.
  const bool is_urgent = watch.tally->is_urgent() || !engine_.models().settings().endpoints.empty();
  Retriever::Visit visit(engine_.retriever(), *watch.tally, watch.poll, is_urgent);
  Cast cast = cast_;
  const SpanPlan plan = plan_.Bind(InputsFor(values, visit));
  cast.Check(plan, watch.poll);
  SpanResult result;
  ExecutionHooks hooks = {.poll = watch.poll, .on_result = [&](size_t /*row*/, SpanResult done) {
                            if (!done.error.empty()) throw Error(done.error);
                            result = std::move(done);
                          }};
  size_t last = 0;
  const auto show = [&](size_t /*row*/, size_t number, std::string_view piece) {
    if (watch.on_piece) watch.on_piece(number, piece);
    const std::string text =
        std::string(std::exchange(last, number) < number ? kBetweenResults : "").append(piece);
    if (watch.on_text && !text.empty()) watch.on_text(text);
  };
  if (watch.on_text || watch.on_piece) hooks.on_text = show;
  Execute(cast, std::array{&plan}, watch.tally, hooks);
  return result;
}

std::vector<SpanResult> PreparedQuery::RunMany(std::span<const SpanValues> rows,
                                               const SpanWatch& watch) const {
  Cast cast = cast_;
  Retriever::Visit visit(engine_.retriever(), *watch.tally, watch.poll);
  Bulk bulk(cast, watch.tally, watch.poll);
  std::vector<const SpanValues*> whole;
  for (const SpanValues& values : rows) {
    CheckValues(values, false);
    if (values.size() == parameters_.size()) whole.push_back(&values);
  }
  if (Searches(query_) && !whole.empty())
    SearchAhead(plan_, InputsFor(*whole.front(), visit), whole, visit, watch.poll);
  for (const SpanValues& values : rows) {
    watch.poll();
    if (values.size() < parameters_.size()) {
      bulk.AddNull();
      continue;
    }
    // What stops a search would stop every row's.
    bool is_searching = false;
    PlanInputs inputs = InputsFor(values, visit);
    inputs.search = [&, search = inputs.search](const auto&... arguments) {
      is_searching = true;
      std::vector<std::string_view> passages = search(arguments...);
      is_searching = false;
      return passages;
    };
    std::optional<SpanPlan> plan;
    try {
      plan = plan_.Bind(inputs);
    } catch (const Error& error) {
      if (is_searching) throw;
      bulk.AddFailed(error.what());
    }
    if (plan) bulk.Add(std::move(*plan));
  }
  return std::move(bulk).Run();
}

std::string PreparedQuery::Explain(const SpanValues& values, const SpanWatch& watch) const {
  CheckValues(values, false);
  Retriever::Visit visit(engine_.retriever(), *watch.tally, watch.poll);
  Cast cast = cast_;
  const SpanPlan plan = PlanSpanQuery(query_, InputsFor(values, visit));
  cast.Check(plan, watch.poll);
  return DrawPlan(plan, cast, watch.poll);
}

}  // namespace spanwise
