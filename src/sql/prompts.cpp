// PROMPT gives a plain struct of its template and its values, so that it goes wherever a value can,
// a table or a Parquet file included.
#include "sql/prompts.h"

#include <algorithm>
#include <duckdb/function/scalar_function.hpp>
#include <duckdb/planner/expression.hpp>
#include <utility>

#include "sql/errors.h"

namespace spanwise {
namespace {

using duckdb::LogicalType;
using duckdb::LogicalTypeId;
using duckdb::Value;

LogicalType PromptType() {
  return LogicalType::STRUCT({{"prompt_template", LogicalType::VARCHAR},
                              {"prompt_values", LogicalType::LIST(LogicalType::VARCHAR)}});
}

Value MakePrompt(const LogicalType& type, Value text, duckdb::vector<Value> values) {
  return Value::STRUCT(type,
                       {std::move(text), Value::LIST(LogicalType::VARCHAR, std::move(values))});
}

bool HasNull(const duckdb::vector<Value>& values) {
  return std::any_of(values.begin(), values.end(), [](const Value& v) { return v.IsNull(); });
}

void CastValuesToText(duckdb::ResolveScalarFunctionTypesInput& input) {
  for (LogicalType& type : input.GetBoundFunction().GetArguments()) type = LogicalType::VARCHAR;
}

duckdb::unique_ptr<duckdb::FunctionData> BindPrompt(duckdb::BindScalarFunctionInput& input) {
  const auto text = input.TryGetConstant(duckdb::idx_t{0});
  if (text && !text->IsNull()) {
    Translating<duckdb::BinderException>(
        [&] { ParsePromptTemplate(text->ToString(), input.GetArguments().size() - 1); });
  }
  return nullptr;
}

void RunPrompt(duckdb::DataChunk& arguments, duckdb::ExpressionState& /*state*/,
               duckdb::Vector& result) {
  for (duckdb::idx_t row = 0; row < arguments.size(); ++row) {
    Value text = arguments.GetValue(0, row);
    duckdb::vector<Value> values;
    for (duckdb::idx_t column = 1; column < arguments.ColumnCount(); ++column) {
      values.push_back(arguments.GetValue(column, row));
    }
    result.SetValue(row, text.IsNull() || HasNull(values)
                             ? Value(result.GetType())
                             : MakePrompt(result.GetType(), std::move(text), std::move(values)));
  }
}

bool CastTextToPrompt(duckdb::Vector& source, duckdb::Vector& result, duckdb::idx_t count,
                      duckdb::CastParameters& /*parameters*/) {
  for (duckdb::idx_t row = 0; row < count; ++row) {
    const Value text = source.GetValue(row);
    if (text.IsNull()) {
      result.SetValue(row, Value(result.GetType()));
      continue;
    }
    std::string escaped;
    for (const char c : duckdb::StringValue::Get(text)) {
      escaped.append(c == '{' || c == '}' ? 2 : 1, c);
    }
    result.SetValue(row, MakePrompt(result.GetType(), std::move(escaped), {}));
  }
  return true;
}

std::string AsText(duckdb::ClientContext& context, const Value& value) {
  return duckdb::StringValue::Get(value.CastAs(context, LogicalType::VARCHAR));
}

Prompt ReadTuple(duckdb::ClientContext& context, const duckdb::vector<Value>& fields,
                 const TupleShape& shape) {
  if (shape.size() != fields.size()) {
    throw Error(
        "Cannot tell which fields of this tuple are the question, since the query does not spell "
        "them out. Build the prompt with PROMPT('… {0} …', value).");
  }
  Prompt prompt{.literals = {""}};
  for (size_t i = 0; i < fields.size(); ++i) {
    if (shape[i] == kText) {
      prompt.literals.back() += AsText(context, fields[i]);
    } else {
      prompt.slots.push_back(static_cast<int>(prompt.values.size()));
      prompt.values.push_back(AsText(context, fields[i]));
      prompt.literals.emplace_back();
    }
  }
  return prompt;
}

}  // namespace

void RegisterPrompt(duckdb::ExtensionLoader& loader) {
  duckdb::FunctionSignature signature;
  signature.AddParameter("template", LogicalType::VARCHAR).AddArgs("values", LogicalType::ANY);
  signature.SetReturnType(PromptType());
  duckdb::ScalarFunction prompt("prompt", signature, RunPrompt);
  prompt.SetResolveTypesCallback(CastValuesToText);
  prompt.SetBindCallback(BindPrompt);
  prompt.SetNullHandling(duckdb::FunctionNullHandling::SPECIAL_HANDLING);
  loader.RegisterFunction(prompt);
  loader.RegisterCastFunction(LogicalType::VARCHAR, PromptType(), CastTextToPrompt, 200);
}

void CheckPromptType(std::string_view function, const LogicalType& type) {
  constexpr std::array kOthers = {LogicalTypeId::VARCHAR, LogicalTypeId::ENUM, LogicalTypeId::TUPLE,
                                  LogicalTypeId::SQLNULL};
  if (type == PromptType() || std::count(kOthers.begin(), kOthers.end(), type.id()) > 0) return;
  throw Error(function, " takes PROMPT(...), a tuple or a string, not ", type.ToString(), ".");
}

std::optional<Prompt> ReadPrompt(duckdb::ClientContext& context, const Value& value,
                                 const TupleShape& shape) {
  if (value.IsNull()) return std::nullopt;
  if (value.type().InternalType() != duckdb::PhysicalType::STRUCT) {
    return Prompt{.literals = {AsText(context, value)}};
  }
  const duckdb::vector<Value>& fields = duckdb::StructValue::GetChildren(value);
  if (HasNull(fields)) return std::nullopt;
  if (value.type().id() == LogicalTypeId::TUPLE) return ReadTuple(context, fields, shape);

  const duckdb::vector<Value>& values = duckdb::ListValue::GetChildren(fields[1]);
  if (HasNull(values)) return std::nullopt;
  Prompt prompt = ParsePromptTemplate(duckdb::StringValue::Get(fields[0]), values.size());
  for (const Value& each : values) prompt.values.push_back(duckdb::StringValue::Get(each));
  return prompt;
}

}  // namespace spanwise
