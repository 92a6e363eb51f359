// The three ways to write a prompt in SQL: PROMPT(...), a tuple and a string.
#pragma once

#include <duckdb/common/types/value.hpp>
#include <duckdb/main/extension/extension_loader.hpp>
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

// None if `value`, or anything in it, is NULL. Throws an Error for a bad template.
std::optional<Prompt> ReadPrompt(duckdb::ClientContext& context, const duckdb::Value& value,
                                 const TupleShape& shape);

}  // namespace spanwise
