// Notes in each AiCall what only the plan around it can tell. Changes no plan.
#pragma once

#include <duckdb/main/config.hpp>
#include <duckdb/planner/expression.hpp>

#include "sql/prompts.h"

namespace spanwise {

// The shape of the tuple that `tuple` makes. Empty if that cannot be seen from it alone.
TupleShape FindTupleShape(const duckdb::Expression& tuple);

void RegisterPlanNotes(duckdb::DBConfig& config);

}  // namespace spanwise
