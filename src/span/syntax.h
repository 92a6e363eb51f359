// The two ways to write a span query. An s-expression becomes JSON, so that one reader gives both
// their meaning.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace spanwise {

struct QuerySyntax {
  // Valid JSON with no repeated key, of bounded size and depth.
  std::string json;
  // Of an s-expression: where in the text each node opens, in the order written.
  std::vector<size_t> node_offsets;
};

// Throws an Error that gives the line and column.
QuerySyntax ReadQuerySyntax(std::string_view text);

// The cause to give, in either syntax, for a node that has this name.
std::string UnknownNode(std::string_view name);

// "line 3, column 14". Columns count characters.
std::string LineAndColumn(std::string_view text, size_t offset);

}  // namespace spanwise
