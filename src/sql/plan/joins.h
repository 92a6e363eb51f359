// Turns filters and joins that make calls into stages of our operator.
#pragma once

#include <functional>

#include "sql/plan/planner.h"

namespace spanwise {

// Whether `op` is a filter, an inner join or a cross product, and it or such operators directly
// beneath it make a call. Those form a region, within which all may be reordered.
bool IsAiRegion(LogicalOperator& op);

// Plans the region again: cheap predicates first, then ordinary joins, then calls and AI joins by
// cost. Calls `lift` on each of the region's inputs.
void PlanRegion(Planner& planner, Plan& region, const std::function<void(Plan&)>& lift);

// Whether `op` is an outer, semi or anti join that makes a call.
bool IsOtherAiJoin(LogicalOperator& op);
void PlanOtherJoin(Planner& planner, Plan& join);

}  // namespace spanwise
