// Takes plans through servers.
#pragma once

#include "engine/turns.h"
#include "span/run/executor.h"

namespace spanwise {

// Execute, for a cast whose models are on servers.
void Spread(Cast& cast, std::span<const SpanPlan* const> plans, const std::shared_ptr<Tally>& tally,
            const ExecutionHooks& hooks);

}  // namespace spanwise
