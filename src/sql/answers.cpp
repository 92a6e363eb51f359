#include "sql/answers.h"

#include <algorithm>
#include <deque>
#include <duckdb/common/vector/array_vector.hpp>
#include <duckdb/common/vector/string_vector.hpp>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "span/cascade.h"
#include "span/decoding/label_trie.h"
#include "sql/values.h"

namespace spanwise {
namespace {

using duckdb::LogicalType;
using duckdb::Value;
using FunctionKind = AiFunction::Kind;

LogicalType SpanType() {
  return LogicalType::STRUCT({{"text", LogicalType::VARCHAR},
                              {"start", LogicalType::BIGINT},
                              {"end", LogicalType::BIGINT}});
}

int64_t CharactersIn(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

struct Batch {
  const AiCall& call;
  QueryRun& run;
  const duckdb::DataChunk& arguments;
  // A row is NULL until it is set.
  duckdb::Vector& result;
  // Whether its questions are only read, and some may never be asked.
  bool is_ahead = false;

  QueryRun::Options options() const { return {call.model, call.on_error, call.visit}; }

  template <class Result>
  void Set(size_t row, Result value) const {
    duckdb::FlatVector::GetDataMutable<Result>(result)[row] = value;
    duckdb::FlatVector::SetNull(result, row, false);
  }
};

// The questions of the rows whose arguments are not NULL. Each such row has call.questions.
class Asked {
 public:
  struct Row {
    size_t number;
    const Request* request;
  };

  explicit Asked(const Batch& batch)
      : reader_(*batch.call.context, batch.arguments.data[0], batch.arguments.size(),
                batch.call.shape) {
    const AiCall& call = batch.call;
    for (size_t row = 0; row < batch.arguments.size(); ++row) {
      std::optional<Question> question = reader_.Read(row);
      const Kept* kept = question ? KeptFor(batch, row, *question) : nullptr;
      if (kept == nullptr) continue;
      question->anchor = call.anchor;
      if (call.function->takes_document() && question->form != nullptr &&
          (call.function->extracts() || !HasDocument(*question)))
        question = {.values = {documents_.emplace_back(InPlace(*question))}};
      for (const Asking& asking : kept->askings) {
        question->asking = &asking;
        questions.push_back(&asking == &kept->askings.back() ? std::move(*question) : *question);
      }
      rows.push_back({row, &kept->request});
    }
    // An operator reports its own progress.
    if (call.visit != nullptr || batch.is_ahead || !call.function->asks()) return;
    const auto seen = static_cast<int64_t>(batch.arguments.size()) * call.questions;
    batch.run.progress().Expect(&call, call.expected_rows * call.questions, seen);
    batch.run.progress().AddDone(seen - std::ssize(questions));
  }

  std::vector<Question> questions;
  std::vector<Row> rows;

 private:
  struct Kept {
    Request request;
    std::vector<Asking> askings;
  };

  // Null if the row's second argument is NULL, or is bad and `on_error` allows that.
  const Kept* KeptFor(const Batch& batch, size_t row, const Question& question) {
    const AiCall& call = batch.call;
    std::optional<Value> second;
    if (!call.function->takes_document()) {
      if (last_ != nullptr) return last_;
    } else if (last_ != nullptr &&
               batch.arguments.data[1].GetVectorType() == duckdb::VectorType::CONSTANT_VECTOR) {
      return last_;
    } else if ((second = batch.arguments.GetValue(1, row))->IsNull()) {
      return nullptr;
    }
    const std::string key = second ? second->ToSQLString() : "";
    auto found = kept_.find(key);
    if (found == kept_.end()) {
      const Engine& engine = batch.run.Open(call.model);
      try {
        Request request(call, second);
        auto askings = request.AskingsFor(engine, batch.run.settings().query.rewrites);
        found = kept_.emplace(key, Kept{std::move(request), std::move(askings)}).first;
      } catch (const Error& error) {
        if (batch.is_ahead) throw;
        const std::string_view sentence = error.what();
        batch.run.Fail({std::string(Shorten(InPlace(question), 200)),
                        std::string(sentence.substr(0, sentence.size() - 1))},
                       batch.options());
        return nullptr;
      }
    }
    return last_ = &found->second;
  }

  PromptReader reader_;
  std::deque<std::string> documents_;
  std::unordered_map<std::string, Kept> kept_;
  const Kept* last_ = nullptr;
};

void RunScores(const Batch& batch) {
  Asked asked(batch);
  if (const Cascade* cascade = batch.call.cascade) {
    std::vector<Question> questions = std::exchange(asked.questions, {});
    for (size_t i = 0; const Asked::Row& row : std::exchange(asked.rows, {})) {
      Question& question = questions[i++];
      if (const std::optional<bool> answer = cascade->AnswerTo(question)) {
        batch.Set(row.number, *answer);
      } else {
        asked.questions.push_back(std::move(question));
        asked.rows.push_back(row);
      }
    }
  }
  for (size_t i = 0; const auto& score : batch.run.Score(asked.questions, batch.options())) {
    const size_t row = asked.rows[i++].number;
    if (score && batch.call.is(FunctionKind::kIf)) batch.Set(row, *score > batch.call.threshold);
    if (score && batch.call.is(FunctionKind::kScore)) batch.Set(row, *score);
  }
}

Value LabelValue(const AiCall& call, const Request& request, const std::string& answer,
                 const LogicalType& type) {
  if (call.classification.several) return ValueOf(Json::parse(answer), type);
  const LabelTrie::Choice choice = LabelTrie::ChoiceIn(answer);
  Value label(request.categories().at(choice.label).label);
  if (!call.classification.with_probabilities) return label;
  duckdb::vector<Value> labels;
  for (const Category& category : request.categories()) labels.emplace_back(category.label);
  const duckdb::vector<Value> shares(choice.probabilities.begin(), choice.probabilities.end());
  return Value::STRUCT(
      type, {label, Value::MAP(LogicalType::VARCHAR, LogicalType::DOUBLE, labels, shares)});
}

Value QuotedValue(const AiCall& call, std::string_view document, const std::string& answer) {
  const bool with_place = call.is(FunctionKind::kExtractSpan);
  const auto place = QuotedIn(answer);
  if (!place) return Value(with_place ? SpanType() : LogicalType::VARCHAR);
  const std::string text(document.substr(place->first, place->second));
  if (!with_place) return {text};
  const int64_t before = CharactersIn(document.substr(0, place->first));
  return Value::STRUCT(
      SpanType(), {text, Value::BIGINT(before + 1), Value::BIGINT(before + CharactersIn(text))});
}

Value WrittenValue(const AiCall& call, const std::string& answer, const LogicalType& type) {
  if (!call.schema) return {answer};
  const Json json = Json::parse(answer);
  return ValueOf(call.function->type.empty() ? json : json.front(), type);
}

void RunTexts(const Batch& batch) {
  const AiCall& call = batch.call;
  const LogicalType& type = batch.result.GetType();
  const Asked asked(batch);
  const auto answers = batch.run.Answer(asked.questions, batch.options());
  std::vector<Value> values(batch.arguments.size(), Value(type));
  for (size_t i = 0; const auto& [row, request] : asked.rows) {
    if (!request->fields().empty()) {
      duckdb::vector<Value> fields;
      for (const size_t end = i + request->fields().size(); i < end; ++i) {
        if (answers[i])
          fields.push_back(QuotedValue(call, asked.questions[i].values[0], *answers[i]));
      }
      // A field that is NULL is absent, so one that has failed makes the whole NULL.
      if (fields.size() == request->fields().size())
        values[row] = Value::STRUCT(type, std::move(fields));
    } else if (const std::optional<std::string>& answer = answers[i++]) {
      values[row] = call.is(FunctionKind::kClassify) ? LabelValue(call, *request, *answer, type)
                                                     : WrittenValue(call, *answer, type);
    }
  }
  for (size_t row = 0; row < values.size(); ++row) batch.result.SetValue(row, values[row]);
}

void RunReduce(const Batch& batch) {
  std::vector<Value> lists;
  std::vector<Reduction::Texts> groups(batch.arguments.size());
  lists.reserve(groups.size());
  for (Reduction::Texts& group : groups) {
    const Value& list = lists.emplace_back(batch.arguments.GetValue(0, lists.size()));
    if (list.IsNull()) continue;
    for (const Value& text : duckdb::ListValue::GetChildren(list)) {
      if (!text.IsNull()) group.emplace_back(duckdb::StringValue::Get(text));
    }
  }
  for (size_t row = 0; const Value& value : ReduceGroups(batch.call, batch.run, groups))
    batch.result.SetValue(row++, value);
}

// Of the rows in which no argument is NULL: their texts in turn, and their numbers.
struct GivenTexts {
  explicit GivenTexts(const Batch& batch) {
    const size_t count = batch.call.function->parameters.size();
    std::vector<duckdb::UnifiedVectorFormat> columns(count);
    for (size_t i = 0; i < count; ++i) batch.arguments.data[i].ToUnifiedFormat(columns[i]);
    for (size_t row = 0; row < batch.arguments.size(); ++row) {
      const auto has = [&](const auto& column) {
        return column.validity.RowIsValid(column.sel->get_index(row));
      };
      if (!std::ranges::all_of(columns, has)) continue;
      for (const duckdb::UnifiedVectorFormat& column : columns) {
        const auto& text = duckdb::UnifiedVectorFormat::GetData<duckdb::string_t>(
            column)[column.sel->get_index(row)];
        texts.emplace_back(text.GetData(), text.GetSize());
      }
      rows.push_back(row);
    }
  }

  std::vector<std::string_view> texts;
  std::vector<size_t> rows;
};

void RunEmbed(const Batch& batch) {
  const GivenTexts given(batch);
  const std::vector<float> vectors = batch.run.Embed(given.texts, batch.options());
  const size_t width = duckdb::ArrayType::GetSize(batch.result.GetType());
  if (vectors.size() != width * given.rows.size())
    throw Error("The embedding model has changed since the query was prepared.");
  float* out =
      duckdb::FlatVector::GetDataMutable<float>(duckdb::ArrayVector::GetChildMutable(batch.result));
  for (size_t row = 0, next = 0; row < batch.arguments.size(); ++row) {
    const bool is_given = next < given.rows.size() && given.rows[next] == row;
    if (is_given) std::copy_n(&vectors[width * next++], width, out + width * row);
    duckdb::FlatVector::SetNull(batch.result, row, !is_given);
  }
}

void RunSimilarity(const Batch& batch) {
  const GivenTexts given(batch);
  for (size_t i = 0; const double cosine : batch.run.Cosines(given.texts, batch.options()))
    batch.Set(given.rows[i++], cosine);
}

void RunPromptText(const Batch& batch) {
  const Asked asked(batch);
  for (size_t i = 0; const Asked::Row& row : asked.rows) {
    const std::string text = batch.run.Show(asked.questions[i++], batch.options());
    batch.Set(row.number, duckdb::StringVector::AddString(batch.result, text));
  }
}

void RunCountTokens(const Batch& batch) {
  const GivenTexts given(batch);
  for (size_t i = 0; const std::string_view text : given.texts) {
    const Tokenizer& tokenizer = batch.run.Open(batch.call.model).tokenizer();
    batch.Set<int64_t>(given.rows[i++], std::ssize(tokenizer.Encode(text)));
  }
}

}  // namespace

LogicalType ResultTypeOf(const AiCall& call, const Request& request) {
  if (call.is(FunctionKind::kIf)) return LogicalType::BOOLEAN;
  if (call.is(FunctionKind::kScore) || call.is(FunctionKind::kSimilarity))
    return LogicalType::DOUBLE;
  if (call.is(FunctionKind::kCountTokens)) return LogicalType::BIGINT;
  if (call.classification.several) return LogicalType::LIST(LogicalType::VARCHAR);
  if (call.classification.with_probabilities) {
    return LogicalType::STRUCT(
        {{"label", LogicalType::VARCHAR},
         {"probabilities", LogicalType::MAP(LogicalType::VARCHAR, LogicalType::DOUBLE)}});
  }
  if (call.schema) {
    const LogicalType& type = call.schema->type;
    return call.function->type.empty() ? type : duckdb::StructType::GetChildType(type, 0);
  }
  duckdb::child_list_t<LogicalType> fields;
  for (const Field& field : request.fields()) {
    fields.emplace_back(duckdb::Identifier(field.name),
                        call.is(FunctionKind::kExtractSpan) ? SpanType() : LogicalType::VARCHAR);
  }
  return fields.empty() ? LogicalType::VARCHAR : LogicalType::STRUCT(fields);
}

void AnswerChunk(const AiCall& call, QueryRun& run, const duckdb::DataChunk& arguments,
                 duckdb::Vector& result) {
  duckdb::FlatVector::ValidityMutable(result).SetAllInvalid(arguments.size());
  const Batch batch = {call, run, arguments, result};
  if (call.function->scores()) return RunScores(batch);
  if (call.function->reduces()) return RunReduce(batch);
  if (call.function->asks()) return RunTexts(batch);
  if (call.is(FunctionKind::kEmbed)) return RunEmbed(batch);
  if (call.is(FunctionKind::kSimilarity)) return RunSimilarity(batch);
  call.is(FunctionKind::kPromptText) ? RunPromptText(batch) : RunCountTokens(batch);
}

void ReadQuestions(
    const AiCall& call, QueryRun& run, const duckdb::DataChunk& arguments,
    const std::function<void(std::span<const size_t>, std::span<const Question>)>& take) {
  duckdb::Vector unused(LogicalType::BOOLEAN);
  const Asked asked({call, run, arguments, unused, true});
  std::vector<size_t> rows;
  for (const Asked::Row& row : asked.rows) rows.push_back(row.number);
  take(rows, asked.questions);
}

std::vector<Value> ReduceGroups(const AiCall& call, QueryRun& run,
                                std::span<const Reduction::Texts> groups) {
  std::vector<Value> values(groups.size(), Value(LogicalType::VARCHAR));
  if (std::ranges::all_of(groups, &Reduction::Texts::empty)) return values;
  const auto answer = [&](std::span<const Question> questions) {
    if (call.visit == nullptr) run.progress().Expect(&call, 0, std::ssize(questions));
    return run.Answer(questions, {call.model, call.on_error, call.visit});
  };
  const Reduction reduction(run.Open(call.model), call.instruction, call.sampling);
  for (size_t i = 0; const auto& text : reduction.Run(groups, answer, [&] { run.Check(); })) {
    if (text) values[i] = *text;
    ++i;
  }
  return values;
}

}  // namespace spanwise
