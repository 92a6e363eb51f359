#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace spanwise::jinja {

// NOLINTNEXTLINE(bugprone-exception-escape): an empty Json throws nothing.
struct Expression {
  enum class Kind {
    kLiteral,   // `value`.
    kVariable,  // `name`.
    kList,      // [operands...].
    kOperator,  // `name`, with one or two operands. "[" is indexing, and "if" and ":" have more.
    kCall,      // A function `name`, or a "|filter", ".method" or "is test" of the first operand.
    kKeyword,   // name=operand, among a call's operands.
  };

  Kind kind = Kind::kLiteral;
  std::string name;
  std::vector<Expression> operands;
  Json value;
};

// The length of the string literal that opens `source`, with its quotes.
size_t StringLength(std::string_view source);

// Throws an Error for bad syntax, and for syntax that chat templates have no need of.
Expression ParseExpression(std::string_view source);

}  // namespace spanwise::jinja
