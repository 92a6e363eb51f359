// Notes in each AiCall what only the plan around it can tell, and makes the call volatile, so that
// the optimizer neither moves it into a scan nor ahead of cheaper filters. It cannot be volatile
// sooner: the binder would refuse it in a window's ORDER BY, and its alias in WHERE.
#pragma once

#include <duckdb/main/config.hpp>
#include <duckdb/planner/expression.hpp>

#include "sql/prompts.h"

namespace spanwise {

// The shape of the tuple that `tuple` makes. Empty if that cannot be seen from it alone.
TupleShape FindTupleShape(const duckdb::Expression& tuple);

void RegisterPlanNotes(duckdb::DBConfig& config);

}  // namespace spanwise
