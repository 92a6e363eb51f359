#include "sql/call.h"

#include <algorithm>
#include <duckdb/common/serializer/deserializer.hpp>
#include <duckdb/common/serializer/serializer.hpp>
#include <duckdb/planner/expression/bound_constant_expression.hpp>
#include <map>
#include <tuple>

#include "base/error.h"

namespace spanwise {
namespace {

// A NULL that keeps the call around it from being run as a constant while the query is planned.
class UnfoldableNull final : public duckdb::BoundConstantExpression {
 public:
  explicit UnfoldableNull(const duckdb::LogicalType& null_type)
      : BoundConstantExpression(duckdb::Value(null_type)) {}
  bool IsFoldable() const override { return false; }
  duckdb::unique_ptr<Expression> Copy() const override {
    return duckdb::make_uniq<UnfoldableNull>(GetReturnType());
  }
};

// Each throws an Error that says what the value must be.
double ReadShare(const duckdb::Value& value) {
  const double share = !value.IsNull() && value.type().IsNumeric() ? value.GetValue<double>() : -1;
  if (!(share >= 0 && share <= 1)) throw Error("a number from 0 to 1");
  return share;
}

int ReadPlace(const duckdb::Value& value) {
  const double place = !value.IsNull() && value.type().IsIntegral() ? value.GetValue<double>() : -1;
  if (place < 0 || place > 1e6) throw Error("the number of a placeholder, such as 0");
  return static_cast<int>(place);
}

std::string ReadName(const duckdb::Value& value) {
  if (value.IsNull() || value.type().id() != duckdb::LogicalTypeId::VARCHAR ||
      duckdb::StringValue::Get(value).empty()) {
    throw Error("a Hugging Face name or a folder");
  }
  return duckdb::StringValue::Get(value);
}

std::string ReadOnError(const duckdb::Value& value) {
  std::string name = duckdb::StringUtil::Lower(value.ToString());
  if (name != "fail" && name != "null" && name != "truncate") throw Error("fail, null or truncate");
  return name;
}

std::map<std::string, duckdb::Value> GivenOptions(const duckdb::BindScalarFunctionInput& input,
                                                  std::string_view function) {
  std::map<std::string, duckdb::Value> options;
  const auto add = [&](const duckdb::Identifier& name, const duckdb::Value& value) {
    const std::string lower = duckdb::StringUtil::Lower(name.GetIdentifierName());
    if (!options.emplace(lower, value).second) {
      throw Error(function, " is given the option ", lower, " twice.");
    }
  };
  const duckdb::LogicalType& type = input.GetArguments()[1]->GetReturnType();
  if (type.id() == duckdb::LogicalTypeId::STRUCT) {
    const duckdb::Value given = input.GetNonNullConstant(duckdb::idx_t{1});
    const auto& values = duckdb::StructValue::GetChildren(given);
    for (size_t i = 0; i < values.size(); ++i) {
      add(duckdb::StructType::GetChildName(type, i), values[i]);
    }
  } else if (type.id() != duckdb::LogicalTypeId::SQLNULL) {
    throw Error(function, " takes its options as name => value or as one struct, not as ",
                type.ToString(), ". Values go inside PROMPT(...).");
  }
  for (duckdb::idx_t i = 2; i < input.GetArguments().size(); ++i) {
    add((*input.GetArgumentNames())[i], input.GetConstant(i));
  }
  return options;
}

}  // namespace

duckdb::unique_ptr<duckdb::FunctionData> AiCall::Copy() const {
  return duckdb::make_uniq<AiCall>(*this);
}

bool AiCall::Equals(const FunctionData& other) const {
  const auto answer_depends_on = [](const AiCall& call) {
    return std::tie(call.model, call.on_error, call.threshold, call.anchor, call.shape);
  };
  return answer_depends_on(*this) == answer_depends_on(other.Cast<AiCall>());
}

void AiCall::Write(duckdb::Serializer& out, duckdb::optional_ptr<FunctionData> data,
                   const duckdb::BoundScalarFunction& /*function*/) {
  const auto& call = data->Cast<AiCall>();
  out.WriteProperty(100, "model", call.model);
  out.WriteProperty(101, "threshold", call.threshold);
  out.WriteProperty(102, "anchor", call.anchor);
  out.WriteProperty(103, "selectivity", call.selectivity);
  out.WriteProperty(104, "shape", call.shape);
  out.WriteProperty(105, "asks", call.asks);
  out.WriteProperty(106, "on_error", call.on_error);
}

duckdb::unique_ptr<duckdb::FunctionData> AiCall::Read(duckdb::Deserializer& in,
                                                      duckdb::BoundScalarFunction& function) {
  function.SetVolatile();
  auto call = duckdb::make_uniq<AiCall>();
  in.ReadProperty(100, "model", call->model);
  in.ReadProperty(101, "threshold", call->threshold);
  in.ReadProperty(102, "anchor", call->anchor);
  in.ReadProperty(103, "selectivity", call->selectivity);
  in.ReadProperty(104, "shape", call->shape);
  in.ReadProperty(105, "asks", call->asks);
  in.ReadProperty(106, "on_error", call->on_error);
  return call;
}

duckdb::unique_ptr<AiCall> BindOptions(const duckdb::BindScalarFunctionInput& input,
                                       std::string_view function,
                                       std::initializer_list<std::string_view> accepted) {
  auto call = duckdb::make_uniq<AiCall>();
  for (const auto& [name, value] : GivenOptions(input, function)) {
    if (std::find(accepted.begin(), accepted.end(), name) == accepted.end()) {
      std::string listed;
      for (const auto each : accepted) listed.append(listed.empty() ? "" : ", ").append(each);
      throw Error(function, " has no option ", Excerpt(name), ". It takes ", listed, ".");
    }
    try {
      if (name == "model") call->model = ReadName(value);
      if (name == "on_error") call->on_error = ReadOnError(value);
      if (name == "threshold") call->threshold = ReadShare(value);
      if (name == "anchor") call->anchor = ReadPlace(value);
      if (name == "selectivity") call->selectivity = ReadShare(value);
    } catch (const Error& wanted) {
      throw Error("The option ", name, " of ", function, " must be ", wanted.what(), ", not ",
                  Excerpt(value.ToSQLString()), ".");
    }
  }
  auto& options = input.GetArguments()[1];
  options = duckdb::make_uniq<UnfoldableNull>(options->GetReturnType());
  return call;
}

}  // namespace spanwise
