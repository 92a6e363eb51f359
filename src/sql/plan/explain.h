#pragma once

#include "sql/plan/ai_plan.h"

namespace spanwise {

// Writes the operator's description. With `estimates`, that has its calls, tokens, memory and speed
// of light, which need the model's config and tokenizer but never its weights.
void Describe(Planner& planner, LogicalAi& ai, bool estimates);

}  // namespace spanwise
