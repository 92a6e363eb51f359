// What Jinja's operators, filters, methods and tests do to values. Each function throws an Error,
// or a Json::exception, for anything that it does not support.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace spanwise::jinja {

inline Json Undefined() { return Json::value_t::discarded; }

bool IsTrue(const Json& value);

// What {{ value }} prints.
std::string ToText(const Json& value);

// The items of a list, or the characters of a string.
Json::array_t Items(const Json& value);

// The names are those of Expression. Operators that skip an operand are not among them.
Json ApplyOperator(std::string_view name, const std::vector<Json>& operands);
Json ApplyCall(std::string_view name, const std::vector<Json>& operands);

}  // namespace spanwise::jinja
