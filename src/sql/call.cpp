#include "sql/call.h"

#include <algorithm>
#include <cmath>
#include <duckdb/common/serializer/deserializer.hpp>
#include <duckdb/common/serializer/serializer.hpp>
#include <duckdb/planner/expression/bound_constant_expression.hpp>
#include <limits>
#include <utility>

#include "base/error.h"
#include "sql/values.h"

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

int64_t ReadWhole(const duckdb::Value& value, double least, double most, const char* wanted) {
  const double whole = !value.IsNull() && value.type().IsIntegral() ? value.GetValue<double>() : -1;
  if (whole < least || whole > most) throw Error(wanted);
  return value.GetValue<int64_t>();
}

float ReadTemperature(const duckdb::Value& value) {
  const double heat = !value.IsNull() && value.type().IsNumeric() ? value.GetValue<double>() : -1;
  if (!(heat >= 0 && heat <= 100)) throw Error("a number from 0 to 100");
  return static_cast<float>(heat);
}

std::string ReadText(const duckdb::Value& value) {
  if (value.IsNull() || value.type().id() != duckdb::LogicalTypeId::VARCHAR) throw Error("a text");
  return duckdb::StringValue::Get(value);
}

bool ReadFlag(const duckdb::Value& value) {
  if (value.IsNull() || value.type().id() != duckdb::LogicalTypeId::BOOLEAN)
    throw Error("true or false");
  return duckdb::BooleanValue::Get(value);
}

bool ReadIsMulti(const duckdb::Value& value) {
  const std::string name = duckdb::StringUtil::Lower(value.ToString());
  if (name != "single" && name != "multi") throw Error("single or multi");
  return name == "multi";
}

std::vector<GivenExample> ReadExamples(const duckdb::Value& value) {
  const char* wanted = "a list of (input, answer) or of (input, answer, explanation)";
  if (value.IsNull() || value.type().id() != duckdb::LogicalTypeId::LIST) throw Error(wanted);
  std::vector<GivenExample> examples;
  for (const duckdb::Value& example : duckdb::ListValue::GetChildren(value)) {
    const auto parts =
        PartsByName(example, {{"input"}, {"answer", "output", "label", "labels"}, {"explanation"}});
    if (!parts || (*parts)[0].IsNull() || (*parts)[1].IsNull()) throw Error(wanted);
    const duckdb::Value& why = (*parts)[2];
    examples.push_back({(*parts)[0].ToString(), (*parts)[1], why.IsNull() ? "" : why.ToString()});
  }
  return examples;
}

std::string ReadName(const duckdb::Value& value) {
  if (value.IsNull() || value.type().id() != duckdb::LogicalTypeId::VARCHAR ||
      duckdb::StringValue::Get(value).empty()) {
    throw Error("a Hugging Face name or a folder");
  }
  return duckdb::StringValue::Get(value);
}

OnError ReadOnError(const duckdb::Value& value) {
  const std::string name = duckdb::StringUtil::Lower(value.ToString());
  if (name == "fail") return OnError::kFail;
  if (name == "null") return OnError::kNull;
  if (name == "truncate") return OnError::kTruncate;
  throw Error("fail, null or truncate");
}

std::map<std::string, duckdb::Value> GivenOptions(const duckdb::BindFunctionInput& input,
                                                  std::string_view function, duckdb::idx_t place) {
  std::map<std::string, duckdb::Value> options;
  const auto add = [&](const duckdb::Identifier& name, const duckdb::Value& value) {
    const std::string lower = duckdb::StringUtil::Lower(name.GetIdentifierName());
    if (!options.emplace(lower, value).second) {
      throw Error(function, " is given the option ", lower, " twice.");
    }
  };
  const duckdb::LogicalType& type = input.GetArguments()[place]->GetReturnType();
  if (type.id() == duckdb::LogicalTypeId::STRUCT) {
    const duckdb::Value given = input.GetNonNullConstant(place);
    const auto& values = duckdb::StructValue::GetChildren(given);
    for (size_t i = 0; i < values.size(); ++i) {
      add(duckdb::StructType::GetChildName(type, i), values[i]);
    }
  } else if (type.id() != duckdb::LogicalTypeId::SQLNULL) {
    throw Error(function, " takes its options as name => value or as one struct, not as ",
                type.ToString(), ". Values go inside PROMPT(...).");
  }
  for (duckdb::idx_t i = place + 1; i < input.GetArguments().size(); ++i) {
    add((*input.GetArgumentNames())[i], input.GetConstant(i));
  }
  return options;
}

void ReadOption(const std::string& name, const duckdb::Value& value, AiCall& call) {
  if (name == "model") call.model = ReadName(value);
  if (name == "on_error") call.on_error = ReadOnError(value);
  if (name == "threshold") call.threshold = ReadShare(value);
  if (name == "anchor")
    call.anchor = int(ReadWhole(
        value, 0, 1e6,
        "the number of a placeholder, such as 0, or the table of one of PROMPT's columns"));
  if (name == "selectivity") call.selectivity = ReadShare(value);
  if (name == "examples") call.examples = ReadExamples(value);
  if (name == "recall") call.targets.recall = ReadShare(value);
  if (name == "precision") call.targets.precision = ReadShare(value);
  if (name == "proxy") call.proxy = ReadName(value);
  if (name == "task_description") call.classification.task = ReadText(value);
  if (name == "probabilities") call.classification.with_probabilities = ReadFlag(value);
  if (name == "output_mode") call.classification.several = ReadIsMulti(value);
  if (name == "max_tokens")
    call.sampling.max_tokens =
        int(ReadWhole(value, 1, 1e9, "a whole number from 1 to 1,000,000,000"));
  if (name == "temperature") call.sampling.temperature = ReadTemperature(value);
  if (name == "seed")
    call.sampling.seed = call.targets.seed = ReadWhole(value, 0, 9e18, "a whole number from 0 up");
  if (name == "output_schema") ReadText(value);
}

}  // namespace

std::string AiFunction::Spelled() const {
  return name == "filter" ? "AI.IF" : "AI." + duckdb::StringUtil::Upper(name);
}

std::span<const AiFunction> AiFunctions() {
  using Kind = AiFunction::Kind;
  using Names = std::vector<std::string_view>;
  static const Names yes_or_no = {"anchor", "threshold", "selectivity", "examples",
                                  "recall", "precision", "proxy",       "seed"};
  static const Names typed = {"anchor", "examples", "max_tokens", "temperature", "seed"};
  // The parameters have the names that BigQuery or Snowflake gives them.
  static const std::vector<AiFunction> functions = {
      {"if", Kind::kIf, {"prompt"}, yes_or_no},
      {"filter", Kind::kIf, {"prompt"}, yes_or_no},
      {"score", Kind::kScore, {"prompt"}, {"anchor", "examples", "selectivity"}},
      {"classify",
       Kind::kClassify,
       {"input", "categories"},
       {"task_description", "examples", "probabilities", "output_mode", "selectivity"}},
      {"extract", Kind::kExtract, {"text", "responseFormat"}, {"examples", "max_tokens"}},
      {"extract_span", Kind::kExtractSpan, {"text", "responseFormat"}, {"examples", "max_tokens"}},
      {"generate",
       Kind::kGenerate,
       {"prompt"},
       {"anchor", "examples", "max_tokens", "temperature", "seed", "output_schema"}},
      {"generate_bool", Kind::kGenerate, {"prompt"}, typed, "BOOLEAN"},
      {"generate_int", Kind::kGenerate, {"prompt"}, typed, "BIGINT"},
      {"generate_double", Kind::kGenerate, {"prompt"}, typed, "DOUBLE"},
      {"map",
       Kind::kMap,
       {"input", "instruction"},
       {"examples", "max_tokens", "temperature", "seed", "output_schema"}},
      {"agg", Kind::kAggregate, {"input", "instruction"}, {"max_tokens"}},
      {"reduce", Kind::kReduce, {"texts", "instruction"}, {"max_tokens"}},
      {"embed", Kind::kEmbed, {"content"}},
      {"similarity", Kind::kSimilarity, {"content1", "content2"}},
      {"prompt_text", Kind::kPromptText, {"prompt"}, {"anchor", "examples"}},
      {"count_tokens", Kind::kCountTokens, {"input"}},
  };
  return functions;
}

const AiFunction& FindAiFunction(const duckdb::Identifier& name) {
  return *std::ranges::find_if(AiFunctions(), [&](const AiFunction& function) {
    return name == duckdb::Identifier("ai_" + function.name);
  });
}

AiCall::AiCall(duckdb::ClientContext& client, const AiFunction& called,
               std::map<std::string, duckdb::Value> given)
    : context(&client), function(&called), options(std::move(given)) {
  const std::string spelled = called.Spelled();
  for (const auto& [name, value] : options) {
    if (name != "model" && name != "on_error" && std::ranges::count(called.options, name) == 0) {
      std::string listed = "model, on_error";
      for (const std::string_view each : called.options) listed.append(", ").append(each);
      throw Error(spelled, " has no option ", Excerpt(name), ". It takes ", listed, ".");
    }
    try {
      ReadOption(name, value, *this);
    } catch (const Error& wanted) {
      throw Error("The option ", name, " of ", spelled, " must be ", wanted.what(), ", not ",
                  Excerpt(value.ToSQLString()), ".");
    }
  }
  if (classification.several && classification.with_probabilities) {
    throw Error(spelled,
                " gives probabilities only with one label. For each of several, use "
                "AI.SCORE.");
  }
  if (called.scores() && !has_targets() && (!proxy.empty() || sampling.seed))
    throw Error("The options proxy and seed of ", spelled, " need recall or precision.");
  try {
    if (!called.type.empty())
      schema = ReadOutputSchema(client, Concatenate("answer ", called.type));
    if (const auto found = options.find("output_schema"); found != options.end())
      schema = ReadOutputSchema(client, duckdb::StringValue::Get(found->second));
  } catch (const Error& cause) {
    throw Error("The output_schema of ", spelled, " is not supported: ", cause.what(), ".");
  }
}

void AiCall::DropTargets() {
  if (!has_targets()) return;
  for (const char* name : {"recall", "precision", "proxy", "seed"}) options.erase(name);
  targets = {};
  proxy.clear();
}

duckdb::unique_ptr<duckdb::FunctionData> AiCall::Copy() const {
  return duckdb::make_uniq<AiCall>(*this);
}

bool AiCall::Equals(const FunctionData& other) const {
  const auto& call = other.Cast<AiCall>();
  return shape == call.shape &&
         std::ranges::equal(options, call.options, [](const auto& a, const auto& b) {
           return a.first == b.first && a.second.type() == b.second.type() &&
                  duckdb::Value::NotDistinctFrom(a.second, b.second);
         });
}

void AiCall::Write(duckdb::Serializer& out) const {
  out.WriteProperty(100, "function", "ai_" + function->name);
  out.WriteProperty(101, "options", options);
  out.WriteProperty(102, "shape", shape);
  out.WriteProperty(103, "questions", questions);
  out.WriteProperty(104, "brief_bytes", brief_bytes);
  out.WriteProperty(105, "instruction_bytes", instruction_bytes);
  out.WriteProperty(106, "models", duckdb::vector<std::string>(models.begin(), models.end()));
  out.WriteProperty(107, "instruction", instruction);
  out.WriteProperty(108, "id", id);
}

duckdb::unique_ptr<AiCall> AiCall::Read(duckdb::Deserializer& in) {
  const duckdb::Identifier name(in.ReadProperty<std::string>(100, "function"));
  auto call = duckdb::make_uniq<AiCall>(
      in.Get<duckdb::ClientContext&>(), FindAiFunction(name),
      in.ReadProperty<std::map<std::string, duckdb::Value>>(101, "options"));
  in.ReadProperty(102, "shape", call->shape);
  in.ReadProperty(103, "questions", call->questions);
  in.ReadProperty(104, "brief_bytes", call->brief_bytes);
  in.ReadProperty(105, "instruction_bytes", call->instruction_bytes);
  call->models = in.ReadProperty<duckdb::vector<std::string>>(106, "models");
  in.ReadProperty(107, "instruction", call->instruction);
  in.ReadProperty(108, "id", call->id);
  return call;
}

void AiCall::WriteScalar(duckdb::Serializer& out, duckdb::optional_ptr<FunctionData> data,
                         const duckdb::BoundScalarFunction& /*function*/) {
  data->Cast<AiCall>().Write(out);
}

duckdb::unique_ptr<AiCall> BindOptions(const duckdb::BindFunctionInput& input,
                                       const AiFunction& function) {
  const size_t place = function.parameters.size();
  auto call = duckdb::make_uniq<AiCall>(input.GetClientContext(), function,
                                        GivenOptions(input, function.Spelled(), place));
  call->id = RandomBits();
  auto& options = input.GetArguments()[place];
  options = duckdb::make_uniq<UnfoldableNull>(options->GetReturnType());
  return call;
}

}  // namespace spanwise
