// PROMPT gives a plain struct of its template and its values, so that it goes wherever a value can,
// a table or a Parquet file included.
#include "sql/prompts.h"

#include <algorithm>
#include <duckdb/common/vector/list_vector.hpp>
#include <duckdb/common/vector/string_vector.hpp>
#include <duckdb/common/vector/struct_vector.hpp>
#include <duckdb/common/vector_operations/vector_operations.hpp>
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

// No text is copied: a join makes a prompt of one document for each of its partners.
void RunPrompt(duckdb::DataChunk& arguments, duckdb::ExpressionState& /*state*/,
               duckdb::Vector& result) {
  using duckdb::FlatVector;
  using duckdb::string_t;
  const size_t rows = arguments.size();
  const size_t count = arguments.ColumnCount() - 1;
  duckdb::Vector& templates = duckdb::StructVector::GetEntries(result)[0];
  duckdb::Vector& lists = duckdb::StructVector::GetEntries(result)[1];
  duckdb::ListVector::Reserve(lists, rows * count);
  duckdb::ListVector::SetListSize(lists, rows * count);
  for (size_t row = 0; row < rows; ++row) {
    FlatVector::GetDataMutable<duckdb::list_entry_t>(lists)[row] = {row * count, count};
  }
  for (size_t column = 0; column <= count; ++column) {
    duckdb::Vector& target = column == 0 ? templates : duckdb::ListVector::GetChildMutable(lists);
    duckdb::StringVector::AddHeapReference(target, arguments.data[column]);
    duckdb::UnifiedVectorFormat source;
    arguments.data[column].ToUnifiedFormat(source);
    auto* out = FlatVector::GetDataMutable<string_t>(target);
    for (size_t row = 0; row < rows; ++row) {
      const size_t index = source.sel->get_index(row);
      const bool valid = source.validity.RowIsValid(index);
      out[column == 0 ? row : row * count + column - 1] =
          valid ? duckdb::UnifiedVectorFormat::GetData<string_t>(source)[index] : string_t("");
      if (!valid) FlatVector::SetNull(result, row, true);
    }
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

PromptReader::PromptReader(duckdb::ClientContext& context, const duckdb::Vector& prompts,
                           size_t rows, const TupleShape& shape)
    : prompts_(duckdb::Vector::Ref(prompts)), shape_(shape) {
  if (prompts.GetType().InternalType() != duckdb::PhysicalType::STRUCT) {
    AddTexts(context, prompts_, rows);
    return;
  }
  prompts_.Flatten();
  const duckdb::vector<duckdb::Vector>& fields = duckdb::StructVector::GetEntries(prompts_);
  if (prompts.GetType().id() == LogicalTypeId::TUPLE) {
    for (const duckdb::Vector& field : fields) AddTexts(context, field, rows);
    return;
  }
  AddTexts(context, fields[0], rows);
  AddTexts(context, duckdb::ListVector::GetChild(fields[1]), 0);
  fields[1].ToUnifiedFormat(lists_);
}

void PromptReader::AddTexts(duckdb::ClientContext& context, const duckdb::Vector& values,
                            size_t rows) {
  duckdb::Vector source = duckdb::Vector::Ref(values);
  const bool is_text = values.GetType().id() == LogicalTypeId::VARCHAR;
  texts_.push_back({is_text ? duckdb::Vector::Ref(source) : duckdb::Vector(LogicalType::VARCHAR)});
  Texts& texts = texts_.back();
  if (!is_text) duckdb::VectorOperations::Cast(context, source, texts.vector, rows);
  texts.vector.ToUnifiedFormat(texts.format);
}

std::optional<std::string_view> PromptReader::Texts::At(size_t row) const {
  const size_t index = format.sel->get_index(row);
  if (!format.validity.RowIsValid(index)) return std::nullopt;
  const duckdb::string_t& text =
      duckdb::UnifiedVectorFormat::GetData<duckdb::string_t>(format)[index];
  return std::string_view(text.GetData(), text.GetSize());
}

const PromptTemplate& PromptReader::FormOf(std::string_view text, size_t values) {
  const auto known = forms_.find({text, values});
  if (known != forms_.end()) return known->second;
  return forms_[{text, values}] = ParsePromptTemplate(text, values);
}

std::optional<Question> PromptReader::ReadTuple(size_t row) {
  if (!std::ranges::all_of(texts_, [&](const Texts& field) { return field.At(row).has_value(); })) {
    return std::nullopt;
  }
  if (shape_.size() != texts_.size()) {
    throw Error(
        "Cannot tell which fields of this tuple are the question, since the query does not spell "
        "them out. Build the prompt with PROMPT('… {0} …', value).");
  }
  PromptTemplate& form = tuple_forms_.emplace_back(PromptTemplate{.literals = {""}});
  Question question = {&form};
  for (size_t i = 0; i < texts_.size(); ++i) {
    if (shape_[i] == kText) {
      form.literals.back() += *texts_[i].At(row);
    } else {
      form.slots.push_back(static_cast<int>(question.values.size()));
      form.literals.emplace_back();
      question.values.push_back(*texts_[i].At(row));
    }
  }
  return question;
}

std::optional<Question> PromptReader::Read(size_t row) {
  if (prompts_.GetType().InternalType() != duckdb::PhysicalType::STRUCT) {
    const auto text = texts_[0].At(row);
    return text ? std::optional(Question{.values = {*text}}) : std::nullopt;
  }
  if (duckdb::FlatVector::IsNull(prompts_, row)) return std::nullopt;
  if (prompts_.GetType().id() == LogicalTypeId::TUPLE) return ReadTuple(row);

  const auto text = texts_[0].At(row);
  const size_t index = lists_.sel->get_index(row);
  if (!text || !lists_.validity.RowIsValid(index)) return std::nullopt;
  const auto list = duckdb::UnifiedVectorFormat::GetData<duckdb::list_entry_t>(lists_)[index];
  Question question;
  question.values.reserve(list.length);
  for (size_t i = 0; i < list.length; ++i) {
    const auto value = texts_[1].At(list.offset + i);
    if (!value) return std::nullopt;
    question.values.push_back(*value);
  }
  question.form = &FormOf(*text, list.length);
  return question;
}

}  // namespace spanwise
