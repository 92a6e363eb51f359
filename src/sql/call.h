// What is known of one AI call in a query before it runs.
#pragma once

#include <cstdint>
#include <duckdb/function/scalar_function.hpp>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/settings.h"
#include "span/asking.h"
#include "span/thresholds.h"
#include "sql/output_schema.h"
#include "sql/prompts.h"

namespace spanwise {

class Cascade;
class Visit;

struct AiFunction {
  // Those up to kAggregate run a language model.
  enum class Kind {
    kIf,
    kScore,
    kClassify,
    kExtract,
    kExtractSpan,
    kGenerate,
    kMap,
    kReduce,
    kAggregate,
    kEmbed,
    kSimilarity,
    kPromptText,
    kCountTokens,
  };

  // After "AI." or "ai_".
  std::string name;
  Kind kind;
  // Of its one or two arguments, which the options follow.
  std::vector<std::string> parameters;
  // Beside model and on_error.
  std::vector<std::string_view> options;
  // The SQL type of a typed AI.GENERATE.
  std::string_view type;

  std::string Spelled() const;
  bool asks() const { return kind <= Kind::kAggregate; }
  bool embeds() const { return kind == Kind::kEmbed || kind == Kind::kSimilarity; }
  bool uses_model() const { return asks() || embeds(); }
  bool reduces() const { return kind == Kind::kReduce || kind == Kind::kAggregate; }
  bool scores() const { return kind <= Kind::kScore; }
  bool extracts() const { return kind == Kind::kExtract || kind == Kind::kExtractSpan; }
  // Whether its second argument says what is wanted about its first.
  bool takes_document() const { return asks() && parameters.size() == 2; }
};

std::span<const AiFunction> AiFunctions();

struct GivenExample {
  std::string input;
  duckdb::Value answer;
  std::string explanation;
};

struct AiCall final : duckdb::FunctionData {
  // Throws an Error that names the function, for an option that is bad or is not the function's.
  AiCall(duckdb::ClientContext& client, const AiFunction& called,
         std::map<std::string, duckdb::Value> given);

  duckdb::ClientContext* context;
  const AiFunction* function;
  std::map<std::string, duckdb::Value> options;

  // These follow from the options. An empty `model`, or no `on_error`, stands for the setting.
  std::string model;
  std::optional<OnError> on_error;
  double threshold = 0.5;
  // As in Question.
  int anchor = -1;
  // A hint of the share of rows that pass, or -1.
  double selectivity = -1;
  std::vector<GivenExample> examples;
  CascadeTargets targets;
  // Empty: embeddings.
  std::string proxy;
  // Without its categories.
  Classification classification;
  Sampling sampling;
  std::shared_ptr<const OutputSchema> schema;

  // Empty unless the prompt is a tuple whose making can be seen.
  TupleShape shape;
  // The same in all copies of one call in the query's text.
  uint64_t id = 0;
  // Of AI.AGG and AI.REDUCE, with the tokens that a group is expected to have.
  std::string instruction;
  double group_tokens = 1000;
  // For the planner: the calls for each row, and the bytes of all their briefs and instructions.
  int questions = 1;
  double brief_bytes = 0;
  double instruction_bytes = 0;
  // The language models of the whole query, if it names more than one.
  std::vector<std::string> models;
  // The planner's estimate of the rows that reach the call, or 0.
  int64_t expected_rows = 0;
  // While one of our operators evaluates the call: the documents that it has in hand, and what a
  // cascade has settled.
  Visit* visit = nullptr;
  const Cascade* cascade = nullptr;

  bool is(AiFunction::Kind kind) const { return function->kind == kind; }
  bool is_random() const { return sampling.temperature > 0 && !sampling.seed; }
  bool has_targets() const { return targets.recall || targets.precision; }
  // Makes it a call that asks about every row.
  void DropTargets();

  duckdb::unique_ptr<FunctionData> Copy() const override;
  bool Equals(const FunctionData& other) const override;

  // The optimizer copies parts of a plan this way.
  void Write(duckdb::Serializer& out) const;
  static duckdb::unique_ptr<AiCall> Read(duckdb::Deserializer& in);
  static void WriteScalar(duckdb::Serializer& out, duckdb::optional_ptr<FunctionData> data,
                          const duckdb::BoundScalarFunction& function);
};

// The arguments are the function's own, a struct of options or NULL, and named options. Leaves a
// NULL in the struct's place, by which the call is never taken for a constant.
duckdb::unique_ptr<AiCall> BindOptions(const duckdb::BindFunctionInput& input,
                                       const AiFunction& function);

// By its name in the catalog, which must be one of ours.
const AiFunction& FindAiFunction(const duckdb::Identifier& name);

}  // namespace spanwise
