// The three ways to write a prompt in SQL: PROMPT(...), a tuple and a string.
#pragma once

#include <deque>
#include <duckdb/common/types/vector.hpp>
#include <duckdb/main/extension/extension_loader.hpp>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "span/prompt.h"

namespace spanwise {

// For each field of a tuple, kText if it is part of the question, or kValue. A tuple's value does
// not tell: the fields that the query writes as constant strings are the text.
using TupleShape = std::string;
inline constexpr char kText = 't';
inline constexpr char kValue = 'v';

// Adds PROMPT, and the cast by which a string can stand beside one in CASE or UNION.
void RegisterPrompt(duckdb::ExtensionLoader& loader);

// Throws an Error that names `function` unless values of `type` are prompts.
void CheckPromptType(std::string_view function, const duckdb::LogicalType& type);

// The questions in a vector of prompts. They point into the vector and into this object.
class PromptReader {
 public:
  PromptReader(duckdb::ClientContext& context, const duckdb::Vector& prompts, size_t rows,
               const TupleShape& shape);

  // None if the prompt, or anything in it, is NULL. Throws an Error for a bad template.
  std::optional<Question> Read(size_t row);

 private:
  struct Texts {
    duckdb::Vector vector;
    duckdb::UnifiedVectorFormat format;

    std::optional<std::string_view> At(size_t row) const;
  };

  void AddTexts(duckdb::ClientContext& context, const duckdb::Vector& values, size_t rows);
  const PromptTemplate& FormOf(std::string_view text, size_t values);
  std::optional<Question> ReadTuple(size_t row);

  duckdb::Vector prompts_;
  const TupleShape& shape_;
  // A string; each field of a tuple; or the templates and then all the values.
  std::deque<Texts> texts_;
  duckdb::UnifiedVectorFormat lists_;
  std::map<std::pair<std::string_view, size_t>, PromptTemplate> forms_;
  std::deque<PromptTemplate> tuple_forms_;
};

}  // namespace spanwise
