#pragma once

#include "sql/plan/planner.h"

namespace spanwise {

// Tells each of our operators how many of its rows a LIMIT wants. For ORDER BY … LIMIT on columns
// that need no call, sorts first, so that the calls can stop.
void PushLimits(Planner& planner, Plan& plan);

}  // namespace spanwise
