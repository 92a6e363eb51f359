// What is known of one AI call in a query before it runs.
#pragma once

#include <cstdint>
#include <duckdb/function/scalar_function.hpp>
#include <initializer_list>
#include <string>
#include <string_view>

#include "sql/prompts.h"

namespace spanwise {

class Visit;

struct AiCall final : duckdb::FunctionData {
  // Whether it runs the model, and not just the tokenizer.
  bool asks = false;
  // Empty: the setting's, like the next.
  std::string model;
  std::string on_error;
  double threshold = 0.5;
  // As in Question.
  int anchor = -1;
  // A hint of the share of rows that pass, or -1.
  double selectivity = -1;
  // Empty unless the prompt is a tuple whose making can be seen.
  TupleShape shape;
  // The planner's estimate of the rows that reach the call, or 0.
  int64_t expected_rows = 0;
  // While one of our operators evaluates the call, the documents that it has in hand.
  Visit* visit = nullptr;

  duckdb::unique_ptr<FunctionData> Copy() const override;
  bool Equals(const FunctionData& other) const override;

  // The optimizer copies parts of a plan this way.
  static void Write(duckdb::Serializer& out, duckdb::optional_ptr<FunctionData> data,
                    const duckdb::BoundScalarFunction& function);
  static duckdb::unique_ptr<FunctionData> Read(duckdb::Deserializer& in,
                                               duckdb::BoundScalarFunction& function);
};

// Reads the options of a call whose arguments are its input, a struct of options or NULL, and named
// options. Throws an Error that names `function` for one that is bad or is not `accepted`.
// Leaves a NULL in the struct's place, by which the call is never taken for a constant.
duckdb::unique_ptr<AiCall> BindOptions(const duckdb::BindScalarFunctionInput& input,
                                       std::string_view function,
                                       std::initializer_list<std::string_view> accepted);

}  // namespace spanwise
