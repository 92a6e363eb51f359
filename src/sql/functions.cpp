// The AI functions as DuckDB sees them. Our operators call the scalars too, with chunks of their
// own choosing.
#include "sql/functions.h"

#include <duckdb/execution/expression_executor_state.hpp>
#include <duckdb/function/function_binder.hpp>
#include <duckdb/planner/expression/bound_constant_expression.hpp>
#include <duckdb/planner/expression/bound_function_expression.hpp>
#include <utility>

#include "sql/aggregate.h"
#include "sql/answers.h"
#include "sql/connection.h"
#include "sql/errors.h"
#include "sql/plan/tuples.h"

namespace spanwise {
namespace {

using duckdb::LogicalType;

bool TakesPrompt(const AiFunction& function) {
  if (function.kind == AiFunction::Kind::kReduce) return false;
  return function.asks() || function.kind == AiFunction::Kind::kPromptText;
}

// Its type has the model's width, so the model is the one that is set now.
LogicalType BindEmbedding(AiCall& call) {
  const Settings settings = CurrentSettings(*call.context);
  if (call.model.empty()) call.model = settings.embedding_model;
  call.options["model"] = call.model;
  const int width = EmbeddingWidth(ConnectionState::Of(*call.context).pool(), settings, call.model);
  return LogicalType::ARRAY(LogicalType::FLOAT, width);
}

duckdb::unique_ptr<duckdb::FunctionData> BindScalar(duckdb::BindScalarFunctionInput& input) {
  duckdb::BoundScalarFunction& bound = input.GetBoundFunction();
  auto [call, type] = BindCall(input, FindAiFunction(bound.GetName()));
  bound.SetReturnType(type);
  // The binder would take two copies of it for one value.
  if (call->is_random()) bound.SetVolatile();
  return std::move(call);
}

duckdb::unique_ptr<duckdb::FunctionData> ReadScalar(duckdb::Deserializer& in,
                                                    duckdb::BoundScalarFunction& function) {
  function.SetVolatile();
  return AiCall::Read(in);
}

// Runs even where no row arrives, so that spanwise_stats() then shows zeros.
duckdb::unique_ptr<duckdb::FunctionLocalState> BeginScalar(
    duckdb::ExpressionState& state, const duckdb::BoundFunctionExpression& /*expression*/,
    duckdb::FunctionData* call) {
  if (state.HasContext()) BeginCall(call->Cast<AiCall>());
  return nullptr;
}

void RunScalar(duckdb::DataChunk& arguments, duckdb::ExpressionState& state,
               duckdb::Vector& result) {
  duckdb::ClientContext& context = state.GetContext();
  const auto& call = state.expr.Cast<duckdb::BoundFunctionExpression>().BindInfo()->Cast<AiCall>();
  // TRY lets this kind through. It would otherwise turn a missing model into NULLs.
  Translating<duckdb::ExecutorException>(
      [&] { AnswerChunk(call, *ConnectionState::Of(context).Run(context), arguments, result); });
}

duckdb::FunctionSignature SignatureOf(const AiFunction& function) {
  duckdb::FunctionSignature signature;
  for (const std::string& name : function.parameters) {
    const LogicalType text =
        name == "texts" ? LogicalType::LIST(LogicalType::VARCHAR) : LogicalType::VARCHAR;
    signature.AddParameter(duckdb::Identifier(name),
                           TakesPrompt(function) ? LogicalType::ANY : text);
  }
  signature.AddParameter("options", LogicalType::ANY, duckdb::Value())
      .AddKwargs("named_options", LogicalType::ANY)
      .SetReturnType(LogicalType::ANY);
  return signature;
}

duckdb::ScalarFunction MakeScalar(const AiFunction& function) {
  duckdb::ScalarFunction scalar(duckdb::Identifier("ai_" + function.name), SignatureOf(function),
                                RunScalar);
  scalar.SetBindCallback(BindScalar);
  scalar.SetInitStateCallback(BeginScalar);
  scalar.SetSerializeCallback(AiCall::WriteScalar);
  scalar.SetDeserializeCallback(ReadScalar);
  scalar.SetNullHandling(duckdb::FunctionNullHandling::SPECIAL_HANDLING);
  scalar.SetFallible();
  // Made volatile once the query is bound; see plan/passes.cpp.
  scalar.SetStability(duckdb::FunctionStability::CONSISTENT_WITHIN_QUERY);
  return scalar;
}

}  // namespace

std::pair<duckdb::unique_ptr<AiCall>, LogicalType> BindCall(const duckdb::BindFunctionInput& input,
                                                            const AiFunction& function) {
  return Translating<duckdb::BinderException>([&] {
    const auto& arguments = input.GetArguments();
    for (size_t i = 0; (function.asks() || TakesPrompt(function)) && i < function.parameters.size();
         ++i) {
      // A parameter's value may be of any kind, so the call is bound again with it.
      if (arguments[i]->HasParameter()) throw duckdb::ParameterNotResolvedException();
    }
    if (TakesPrompt(function)) CheckPromptType(function.Spelled(), arguments[0]->GetReturnType());
    std::optional<duckdb::Value> second;
    if (function.takes_document()) {
      CheckSecondType(function, arguments[1]->GetReturnType());
      if (const auto given = input.TryGetConstant(duckdb::idx_t{1}); given && !given->IsNull())
        second = *given;
    }
    if (function.reduces() && !second)
      throw Error(function.Spelled(), " needs its instruction as a constant text.");
    auto call = BindOptions(input, function);
    const Request request(*call, second);
    if (function.reduces()) call->instruction = second->ToString();
    if (TakesPrompt(function)) call->shape = FindTupleShape(*arguments[0]);
    call->questions = std::max(static_cast<int>(request.fields().size()), 1);
    call->brief_bytes = request.BriefBytes();
    call->instruction_bytes = request.InstructionBytes();
    LogicalType type =
        call->is(AiFunction::Kind::kEmbed) ? BindEmbedding(*call) : ResultTypeOf(*call, request);
    return std::pair(std::move(call), std::move(type));
  });
}

duckdb::unique_ptr<duckdb::Expression> ReductionOf(const AiCall& aggregate,
                                                   duckdb::unique_ptr<duckdb::Expression> texts) {
  duckdb::vector<duckdb::unique_ptr<duckdb::Expression>> arguments;
  arguments.push_back(std::move(texts));
  arguments.push_back(
      duckdb::make_uniq<duckdb::BoundConstantExpression>(duckdb::Value(aggregate.instruction)));
  duckdb::ErrorData error;
  auto reduction =
      duckdb::FunctionBinder(*aggregate.context)
          .BindScalarFunction(duckdb::Identifier::DefaultSchema(), duckdb::Identifier("ai_reduce"),
                              std::move(arguments), error);
  if (!reduction) error.Throw();
  auto& call = reduction->Cast<duckdb::BoundFunctionExpression>().BindInfo()->Cast<AiCall>();
  const AiFunction* function = call.function;
  call = aggregate;
  call.function = function;
  return reduction;
}

void BeginCall(const AiCall& call) {
  ConnectionState& state = ConnectionState::Of(*call.context);
  if (call.function->uses_model()) state.MarkAiQuery();
  if (!call.models.empty()) state.Run(*call.context)->ShareMemory(call.models);
}

std::vector<std::string> RegisterAiFunctions(duckdb::ExtensionLoader& loader) {
  std::vector<std::string> names;
  for (const AiFunction& function : AiFunctions()) {
    if (function.kind == AiFunction::Kind::kAggregate) {
      loader.RegisterFunction(MakeAggregate(SignatureOf(function)));
    } else {
      loader.RegisterFunction(MakeScalar(function));
    }
    names.push_back(function.name);
  }
  return names;
}

}  // namespace spanwise
