// Finds which fields of a tuple are its question.
#pragma once

#include <duckdb/planner/logical_operator.hpp>

#include "sql/prompts.h"

namespace spanwise {

// The shape of the tuple that `tuple` makes. Empty if that cannot be seen from it alone.
TupleShape FindTupleShape(const duckdb::Expression& tuple);

// Gives a shape to each call whose tuple is made elsewhere in the plan. It must come before the
// optimizer, which folds constants and so hides how a tuple was written.
void NoteTupleShapes(duckdb::LogicalOperator& plan);

}  // namespace spanwise
