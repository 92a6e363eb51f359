// The AI functions as scalars: each chunk of rows goes to the engine as one batch. Our operators
// call them too, with chunks of their own choosing.
#include "sql/functions.h"

#include <duckdb/execution/expression_executor_state.hpp>
#include <duckdb/planner/expression/bound_function_expression.hpp>
#include <utility>

#include "sql/call.h"
#include "sql/connection.h"
#include "sql/errors.h"
#include "sql/plan/tuples.h"

namespace spanwise {
namespace {

using duckdb::LogicalType;
using duckdb::Value;

duckdb::unique_ptr<duckdb::FunctionData> BindWithPrompt(
    duckdb::BindScalarFunctionInput& input, std::string_view function,
    std::initializer_list<std::string_view> options) {
  return Translating<duckdb::BinderException>([&] {
    const duckdb::Expression& prompt = *input.GetArguments()[0];
    // A parameter's value may be a prompt of any kind, so the call is bound again with it.
    if (prompt.HasParameter()) throw duckdb::ParameterNotResolvedException();
    CheckPromptType(function, prompt.GetReturnType());
    auto call = BindOptions(input, function, options);
    call->asks = function != "AI.PROMPT_TEXT";
    call->shape = FindTupleShape(prompt);
    return call;
  });
}

duckdb::unique_ptr<duckdb::FunctionData> BindIf(duckdb::BindScalarFunctionInput& input) {
  return BindWithPrompt(input, "AI.IF",
                        {"model", "on_error", "anchor", "threshold", "selectivity"});
}

duckdb::unique_ptr<duckdb::FunctionData> BindScore(duckdb::BindScalarFunctionInput& input) {
  return BindWithPrompt(input, "AI.SCORE", {"model", "on_error", "anchor"});
}

duckdb::unique_ptr<duckdb::FunctionData> BindPromptText(duckdb::BindScalarFunctionInput& input) {
  return BindWithPrompt(input, "AI.PROMPT_TEXT", {"model", "on_error", "anchor"});
}

duckdb::unique_ptr<duckdb::FunctionData> BindCountTokens(duckdb::BindScalarFunctionInput& input) {
  return Translating<duckdb::BinderException>([&] {
    return BindOptions(input, "AI.COUNT_TOKENS", {"model", "on_error"});
  });
}

// Runs even where no row arrives, so that spanwise_stats() then shows zeros.
duckdb::unique_ptr<duckdb::FunctionLocalState> BeginAsking(
    duckdb::ExpressionState& state, const duckdb::BoundFunctionExpression& /*expression*/,
    duckdb::FunctionData* /*call*/) {
  if (state.HasContext()) ConnectionState::Of(state.GetContext()).MarkAiQuery();
  return nullptr;
}

// One chunk of rows at one call.
struct Batch {
  const duckdb::DataChunk& arguments;
  duckdb::ClientContext& context;
  const AiCall& call;
  QueryRun& run;
  // A row is NULL until it is set.
  duckdb::Vector& result;
};

// The questions of the rows whose prompts are not NULL, and those rows.
struct Asked {
  explicit Asked(const Batch& batch)
      : reader(batch.context, batch.arguments.data[0], batch.arguments.size(), batch.call.shape) {
    for (size_t row = 0; row < batch.arguments.size(); ++row) {
      std::optional<Question> question = reader.Read(row);
      if (!question) continue;
      question->anchor = batch.call.anchor;
      questions.push_back(std::move(*question));
      rows.push_back(row);
    }
  }

  PromptReader reader;
  std::vector<Question> questions;
  std::vector<size_t> rows;
};

template <class Result>
void SetResult(const Batch& batch, size_t row, Result value) {
  duckdb::FlatVector::GetDataMutable<Result>(batch.result)[row] = value;
  duckdb::FlatVector::SetNull(batch.result, row, false);
}

template <class Answer>
void AnswerRows(const Batch& batch, const Answer& answer) {
  const Asked asked(batch);
  const AiCall& call = batch.call;
  // An operator reports its own progress.
  if (call.visit == nullptr) {
    const auto seen = static_cast<int64_t>(batch.arguments.size());
    batch.run.progress().Expect(&call, call.expected_rows, seen);
    batch.run.progress().AddDone(seen - std::ssize(asked.rows));
  }
  const auto scores = batch.run.Score(asked.questions, {call.model, call.on_error, call.visit});
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i]) SetResult(batch, asked.rows[i], answer(*scores[i]));
  }
}

void RunIf(const Batch& batch) {
  AnswerRows(batch, [&](double score) { return score > batch.call.threshold; });
}

void RunScore(const Batch& batch) { AnswerRows(batch, std::identity()); }

void RunPromptText(const Batch& batch) {
  const Asked asked(batch);
  for (size_t i = 0; i < asked.rows.size(); ++i) {
    const std::string text =
        batch.run.Show(asked.questions[i], {batch.call.model, batch.call.on_error});
    SetResult(batch, asked.rows[i], duckdb::StringVector::AddString(batch.result, text));
  }
}

void RunCountTokens(const Batch& batch) {
  for (duckdb::idx_t row = 0; row < batch.arguments.size(); ++row) {
    const Value text = batch.arguments.GetValue(0, row);
    if (text.IsNull()) continue;
    const Tokenizer& tokenizer = batch.run.Open(batch.call.model).tokenizer();
    const std::vector<Token> tokens = tokenizer.Encode(duckdb::StringValue::Get(text));
    SetResult<int64_t>(batch, row, std::ssize(tokens));
  }
}

struct AiFunction {
  std::string name;
  LogicalType input;
  LogicalType output;
  duckdb::bind_scalar_function_t bind;
  void (*run)(const Batch&);
  duckdb::init_local_state_t begin = nullptr;
};

duckdb::ScalarFunction MakeScalar(const AiFunction& function) {
  duckdb::FunctionSignature signature;
  signature.AddParameter("input", function.input)
      .AddParameter("options", LogicalType::ANY, Value())
      .AddKwargs("named_options", LogicalType::ANY)
      .SetReturnType(function.output);
  const auto body = [run = function.run](duckdb::DataChunk& arguments,
                                         duckdb::ExpressionState& state, duckdb::Vector& result) {
    duckdb::ClientContext& context = state.GetContext();
    const auto& call = state.expr.Cast<duckdb::BoundFunctionExpression>().BindInfo();
    duckdb::FlatVector::ValidityMutable(result).SetAllInvalid(arguments.size());
    // TRY lets this kind through. It would otherwise turn a missing model into NULLs.
    Translating<duckdb::ExecutorException>([&] {
      const std::shared_ptr<QueryRun> query = ConnectionState::Of(context).Run(context);
      run({arguments, context, call->Cast<AiCall>(), *query, result});
    });
  };
  duckdb::ScalarFunction scalar(duckdb::Identifier("ai_" + function.name), signature, body);
  scalar.SetBindCallback(function.bind);
  scalar.SetInitStateCallback(function.begin);
  scalar.SetSerializeCallback(AiCall::Write);
  scalar.SetDeserializeCallback(AiCall::Read);
  scalar.SetNullHandling(duckdb::FunctionNullHandling::SPECIAL_HANDLING);
  scalar.SetFallible();
  // Made volatile once the query is bound; see plan/passes.cpp.
  scalar.SetStability(duckdb::FunctionStability::CONSISTENT_WITHIN_QUERY);
  return scalar;
}

}  // namespace

std::vector<std::string> RegisterAiFunctions(duckdb::ExtensionLoader& loader) {
  const std::vector<AiFunction> functions = {
      {"if", LogicalType::ANY, LogicalType::BOOLEAN, BindIf, RunIf, BeginAsking},
      {"filter", LogicalType::ANY, LogicalType::BOOLEAN, BindIf, RunIf, BeginAsking},
      {"score", LogicalType::ANY, LogicalType::DOUBLE, BindScore, RunScore, BeginAsking},
      {"prompt_text", LogicalType::ANY, LogicalType::VARCHAR, BindPromptText, RunPromptText},
      {"count_tokens", LogicalType::VARCHAR, LogicalType::BIGINT, BindCountTokens, RunCountTokens},
  };
  std::vector<std::string> names;
  for (const AiFunction& function : functions) {
    loader.RegisterFunction(MakeScalar(function));
    names.push_back(function.name);
  }
  return names;
}

}  // namespace spanwise
