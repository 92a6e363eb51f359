// The AI functions as scalars: each chunk of rows goes to the engine as one batch.
#include "sql/functions.h"

#include <duckdb/execution/expression_executor_state.hpp>
#include <duckdb/planner/expression/bound_function_expression.hpp>
#include <utility>

#include "sql/call.h"
#include "sql/connection.h"
#include "sql/errors.h"
#include "sql/plan_notes.h"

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
    call->shape = FindTupleShape(prompt);
    return call;
  });
}

duckdb::unique_ptr<duckdb::FunctionData> BindIf(duckdb::BindScalarFunctionInput& input) {
  return BindWithPrompt(input, "AI.IF", {"model", "anchor", "threshold", "selectivity"});
}

duckdb::unique_ptr<duckdb::FunctionData> BindScore(duckdb::BindScalarFunctionInput& input) {
  return BindWithPrompt(input, "AI.SCORE", {"model", "anchor"});
}

duckdb::unique_ptr<duckdb::FunctionData> BindPromptText(duckdb::BindScalarFunctionInput& input) {
  return BindWithPrompt(input, "AI.PROMPT_TEXT", {"model", "anchor"});
}

duckdb::unique_ptr<duckdb::FunctionData> BindCountTokens(duckdb::BindScalarFunctionInput& input) {
  return Translating<duckdb::BinderException>(
      [&] { return BindOptions(input, "AI.COUNT_TOKENS", {"model"}); });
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
std::pair<std::vector<Question>, std::vector<duckdb::idx_t>> ReadQuestions(const Batch& batch) {
  std::vector<Question> questions;
  std::vector<duckdb::idx_t> rows;
  const int anchor = batch.call.anchor;
  for (duckdb::idx_t row = 0; row < batch.arguments.size(); ++row) {
    auto prompt = ReadPrompt(batch.context, batch.arguments.GetValue(0, row), batch.call.shape);
    if (!prompt) continue;
    if (anchor >= std::ssize(prompt->values)) {
      throw Error("The option anchor is ", anchor, ", but the prompt has no {", anchor, "}.");
    }
    questions.push_back({std::move(*prompt), anchor});
    rows.push_back(row);
  }
  return {std::move(questions), std::move(rows)};
}

template <class Answer>
void AnswerRows(const Batch& batch, const Answer& answer) {
  const auto [questions, rows] = ReadQuestions(batch);
  const auto seen = static_cast<int64_t>(batch.arguments.size());
  batch.run.progress().Expect(&batch.call, batch.call.expected_rows, seen);
  batch.run.progress().AddDone(seen - std::ssize(rows));
  const std::vector<double> scores = batch.run.Score(batch.call.model, questions);
  for (size_t i = 0; i < rows.size(); ++i) batch.result.SetValue(rows[i], answer(scores[i]));
}

void RunIf(const Batch& batch) {
  AnswerRows(batch, [&](double score) { return Value::BOOLEAN(score > batch.call.threshold); });
}

void RunScore(const Batch& batch) { AnswerRows(batch, Value::DOUBLE); }

void RunPromptText(const Batch& batch) {
  const auto [questions, rows] = ReadQuestions(batch);
  for (size_t i = 0; i < rows.size(); ++i) {
    const Engine& engine = batch.run.Open(batch.call.model);
    batch.result.SetValue(rows[i], LayOutQuestion(engine.chat(), questions[i]).text);
  }
}

void RunCountTokens(const Batch& batch) {
  for (duckdb::idx_t row = 0; row < batch.arguments.size(); ++row) {
    const Value text = batch.arguments.GetValue(0, row);
    if (text.IsNull()) continue;
    const Tokenizer& tokenizer = batch.run.Open(batch.call.model).tokenizer();
    const std::vector<Token> tokens = tokenizer.Encode(duckdb::StringValue::Get(text));
    batch.result.SetValue(row, Value::BIGINT(std::ssize(tokens)));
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
    const Value null(result.GetType());
    for (duckdb::idx_t row = 0; row < arguments.size(); ++row) result.SetValue(row, null);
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
  // Made volatile once the query is bound; see plan_notes.h.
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
