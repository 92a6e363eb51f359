#include "sql/plan/explain.h"

#include <algorithm>
#include <cmath>
#include <duckdb/common/enum_util.hpp>
#include <duckdb/execution/expression_executor.hpp>
#include <duckdb/planner/expression/bound_aggregate_expression.hpp>
#include <iomanip>

#include "base/error.h"
#include "engine/cost_model.h"
#include "span/reduction.h"
#include "span/wording.h"
#include "sql/connection.h"
#include "sql/request.h"

namespace spanwise {
namespace {

std::string About(double count) { return "~" + FormatCount(std::llround(std::min(count, 1e18))); }

// Of some token sequences: their mean length, and how much of that is left once all that they have
// in common with one another is counted once.
struct Lengths {
  double whole = 0;
  double own = 0;
};

Lengths Measure(std::vector<std::vector<Token>> sequences) {
  std::ranges::sort(sequences);
  sequences.erase(std::unique(sequences.begin(), sequences.end()), sequences.end());
  const auto count = static_cast<double>(sequences.size());
  Lengths mean;
  for (size_t i = 0; i < sequences.size(); ++i) {
    const auto& neighbour = sequences[i > 0 ? i - 1 : std::min<size_t>(1, sequences.size() - 1)];
    const auto own = sequences[i].end() - std::ranges::mismatch(sequences[i], neighbour).in1;
    mean.whole += static_cast<double>(sequences[i].size()) / count;
    mean.own += static_cast<double>(count > 1 ? own : std::ssize(sequences[i])) / count;
  }
  return mean;
}

bool AskTheSame(const duckdb::BoundFunctionExpression& a,
                const duckdb::BoundFunctionExpression& b) {
  const AiCall& first = *CallOf(a);
  const AiCall& second = *CallOf(b);
  const auto is_bare = [](const AiCall& call) {
    return call.function->scores() && call.examples.empty();
  };
  if (!is_bare(first) || !is_bare(second)) return a.Equals(b) && !first.is_random();
  return first.model == second.model && first.anchor == second.anchor &&
         a.GetChildren()[0]->Equals(*b.GetChildren()[0]);
}

// Adds up what the calls of one operator need, stage by stage.
class Estimator {
 public:
  explicit Estimator(Planner& planner)
      : planner_(planner), run_(ConnectionState::Of(planner.context).Run(planner.context)) {}

  // Returns the text that follows the expression's name.
  std::string Add(const Expression& expression, double rows) {
    double calls = 0;
    double tokens = 0;
    double texts = 0;
    for (const auto* call : AsksIn(expression)) {
      const auto same = [&](const duckdb::BoundFunctionExpression* other) {
        return AskTheSame(*call, *other);
      };
      if (planner_.rewrites.Has(Rewrite::kMergeCalls) && std::ranges::any_of(asked_, same))
        continue;
      asked_.push_back(call);
      const double count = planner_.CallsFor(*call, rows);
      const AiCall& options = *CallOf(*call);
      for (size_t i = 0; options.function->embeds() && i < options.function->parameters.size(); ++i)
        texts += std::min(rows, planner_.samples.MostValues(*call->GetChildren()[i]));
      if (options.function->embeds()) continue;
      run_->ShareMemory(options.models);
      Engine& engine = run_->Open(options.model);
      if (options.function->reduces()) {
        const auto [each, read] =
            Reduction(engine, options.instruction, options.sampling).Estimate(options.group_tokens);
        calls += count * each;
        tokens += count * read;
        work_[&engine].tokens += count * read;
        continue;
      }
      for (const Asking& asking : RequestOf(*call).AskingsFor(engine, {})) {
        calls += count;
        tokens += AddCall(*call, asking, count);
        generated_ += count * asking.pages;
      }
    }
    calls_ += calls;
    std::string embedded = texts > 0 ? ", " + About(texts) + " texts to embed" : "";
    if (calls == 0) return embedded;
    has_cascade_ = has_cascade_ || IsCascade(expression);
    return Concatenate(IsCascade(expression) ? ", a cascade: at most " : ": ", About(calls),
                       " calls, ", About(tokens), " tokens", embedded);
  }

  void Summarize(LogicalAi& ai, const std::string& model) {
    const QuerySettings& settings = run_->settings().query;
    const bool here = settings.explain_machine == ExplainMachine::kThis;
    double tokens = 0;
    double seconds = 0;
    for (const auto& [engine, work] : work_) {
      tokens += work.tokens;
      seconds += (here ? engine->Cost() : H100Cost(engine->config())).Seconds(work);
    }
    auto& lines = ai.description;
    lines["Estimated calls"] = About(calls_) + (ai.limit || has_cascade_ ? " at most" : "");
    lines["Estimated tokens"] = About(tokens) + (sampled_ ? "" : ", if a document has 1,000 bytes");
    if (generated_ > 0) lines["Generated tokens"] = About(generated_) + " at most";
    Engine& engine = run_->Open(model);
    if (here) {
      const int pages = engine.Pages();
      lines["KV budget"] = Concatenate(FormatCount(pages), " tokens, of which ",
                                       FormatCount(GroupTokens(engine, pages)), " for documents");
    }
    lines["Chunk size"] = FormatCount(engine.settings().step_tokens) + " tokens a step";
    lines["Speed of light"] =
        here ? FormatDuration(seconds)
             : Concatenate(FormatDuration(seconds), " and $", std::fixed, std::setprecision(4),
                           seconds / 3600 * settings.dollars_per_hour, " on an H100");
  }

 private:
  struct Prompts {
    Lengths head;
    Lengths tail;
    // Whether most open with their brief, and so share no document with other calls.
    bool brief_first;
  };

  Request RequestOf(const duckdb::BoundFunctionExpression& call) const {
    const AiCall& options = *CallOf(call);
    const Expression& second = *call.GetChildren()[1];
    duckdb::Value value;
    const bool is_known =
        options.function->takes_document() && second.IsFoldable() &&
        duckdb::ExpressionExecutor::TryEvaluateScalar(planner_.context, second, value) &&
        !value.IsNull();
    return {options, is_known ? std::optional(value) : std::nullopt};
  }

  // Of some prompts that the call could make.
  Prompts SamplePrompts(const Engine& engine, const CallParts& parts, const Asking& asking) {
    std::vector<std::vector<std::string>> texts;
    size_t count = 1;
    for (size_t i = 0; i < parts.values.size(); ++i) {
      auto& values = texts.emplace_back(planner_.samples.Texts(*parts.values[i]));
      count = std::max(count, values.size());
      if (!values.empty()) continue;
      sampled_ = false;
      for (const char* word : {"this ", "that "}) {
        for (values.emplace_back(); double(values.back().size()) < parts.lengths[i];) {
          values.back() += word;
        }
      }
    }
    std::vector<std::vector<Token>> heads;
    std::vector<std::vector<Token>> tails;
    size_t briefs = 0;
    for (size_t row = 0; row < std::max<size_t>(count, 2); ++row) {
      Question question = {.form = parts.form ? &*parts.form : nullptr, .asking = &asking};
      for (const auto& values : texts) question.values.emplace_back(values[row % values.size()]);
      if (parts.form && !asking.task) question.anchor = static_cast<int>(parts.anchor);
      const Wording wording = Word(question);
      briefs += wording.before.empty() ? 0 : 1;
      heads.push_back(HeadOf(engine, wording).tokens);
      tails.push_back(TailOf(engine, wording.tail).tokens);
    }
    return {Measure(heads), Measure(tails), 2 * briefs > heads.size()};
  }

  double AddCall(const duckdb::BoundFunctionExpression& call, const Asking& asking, double calls) {
    Engine& engine = run_->Open(CallOf(call)->model);
    const CallParts parts = planner_.PartsOf(call);
    const auto [head, tail, brief_first] = SamplePrompts(engine, parts, asking);
    Work& work = work_[&engine];
    const double before = work.tokens;
    // `count` times, the last `tokens` of the first `end` of a prompt.
    const auto add = [&](double count, double tokens, double end) {
      work.tokens += count * tokens;
      work.pairs += count * tokens * (end - (tokens - 1) / 2);
    };
    const double whole = head.whole + tail.whole;
    if (!planner_.rewrites.Has(Rewrite::kSharePrefixes)) {
      add(calls, whole, whole);
      return work.tokens - before;
    }
    const double documents = std::min(calls, planner_.samples.MostValues(parts.document()));
    const auto same = [&](const auto& read) {
      return read.first == &engine && read.second->Equals(parts.document());
    };
    if (brief_first) add(1, head.whole - head.own, head.whole - head.own);
    if (brief_first || std::ranges::none_of(read_, same)) add(documents, head.own, head.whole);
    if (!brief_first) read_.emplace_back(&engine, &parts.document());
    add(documents, tail.whole - tail.own, whole - tail.own);
    add(calls, tail.own, whole);
    return work.tokens - before;
  }

  Planner& planner_;
  const std::shared_ptr<QueryRun> run_;
  std::map<Engine*, Work> work_;
  std::vector<std::pair<const Engine*, const Expression*>> read_;
  std::vector<const duckdb::BoundFunctionExpression*> asked_;
  double calls_ = 0;
  double generated_ = 0;
  bool has_cascade_ = false;
  bool sampled_ = true;
};

// As the query spelled it.
std::string NameOf(const Expression& expression) {
  std::string text = expression.ToString();
  for (const auto* call : AsksIn(expression)) {
    const std::string name = call->Function().GetName().GetIdentifierName();
    const std::string spelled = Concatenate("AI.", duckdb::StringUtil::Upper(name.substr(3)), "(",
                                            call->GetChildren()[0]->ToString(), ")");
    text = duckdb::StringUtil::Replace(text, call->ToString(), spelled);
  }
  return text;
}

}  // namespace

void Describe(Planner& planner, LogicalAi& ai, bool estimates) {
  std::optional<Estimator> estimator;
  if (estimates) estimator.emplace(planner);
  const auto line = [&](const Expression& expression, double rows) {
    return NameOf(expression) + (estimator ? estimator->Add(expression, rows) : "");
  };
  auto& lines = ai.description;
  for (size_t number = 1; Stage & stage : ai.stages) {
    const std::string label = Concatenate("Stage ", number++);
    if (stage.kind == Stage::Kind::kCompute) {
      lines[label + ", compute"] = line(*stage.expression, stage.rows);
      continue;
    }
    const bool orders = planner.rewrites.Has(Rewrite::kOrderPredicates);
    std::ranges::stable_sort(stage.predicates, {}, [&](const Predicate& predicate) {
      return RankOf(predicate, orders ? predicate.tokens : 0, predicate.selectivity);
    });
    const std::string join = duckdb::EnumUtil::ToString(stage.join_type);
    std::string& text = lines[label + (stage.kind == Stage::Kind::kFilter
                                           ? ", filter"
                                           : ", " + duckdb::StringUtil::Lower(join) + " join")];
    for (double rows = stage.pairs; const Predicate& predicate : stage.predicates) {
      text += (text.empty() ? "" : "\n") + line(*predicate.expression, rows);
      if (stage.driver_keys.empty() || predicate.tokens > 0) rows *= predicate.selectivity;
    }
  }
  const std::string kept =
      ListOf(ai.workload.documents, [](const Expr& document) { return document->ToString(); });
  if (ai.workload.model) {
    lines["Kept"] =
        kept.empty() ? "each document, for one batch" : kept + ", until its row is done";
    lines["Rewound"] = ai.HasJoin() ? "each question and partner" : "each question";
  }
  if (ai.limit) lines["Wanted"] = FormatCount(static_cast<int64_t>(ai.limit->rows)) + " rows";
  if (estimator && ai.workload.model) estimator->Summarize(ai, *ai.workload.model);
}

void DescribeAggregates(Planner& planner, LogicalOperator& plan) {
  ForEachAggregate(plan, [&](LogicalOperator& op, Expression& expression, const AiCall& call) {
    if (expression.GetExpressionClass() != ExpressionClass::BOUND_AGGREGATE) return;
    const Expression& input = *expression.Cast<duckdb::BoundAggregateExpression>().GetChildren()[0];
    const Engine& engine =
        ConnectionState::Of(planner.context).Run(planner.context)->Open(call.model);
    const std::vector<std::string> texts = planner.samples.Texts(input);
    // Where there is no sample, as for a document of 1,000 bytes.
    double length = texts.empty() ? 250 : 0;
    for (const std::string& text : texts)
      length += double(engine.tokenizer().Encode(text).size()) / double(texts.size());
    const double rows = planner.RowsOf(*op.children[0]);
    const double groups = std::min(planner.RowsOf(op), rows);
    const double group_tokens = rows * length / groups;
    if (expression.GetReturnType().id() == duckdb::LogicalTypeId::LIST) {
      expression.SetAlias(duckdb::Identifier("list(" + input.ToString() + ")"));
      return ForEachCall(plan, [&](auto&, auto&, AiCall& reduce) {
        if (reduce.id == call.id) reduce.group_tokens = group_tokens;
      });
    }
    const auto [calls, tokens] =
        Reduction(engine, call.instruction, call.sampling).Estimate(group_tokens);
    expression.SetAlias(
        duckdb::Identifier(Concatenate("AI.AGG(", input.ToString(), "): ", About(groups * calls),
                                       " calls, ", About(groups * tokens), " tokens")));
  });
}

}  // namespace spanwise
