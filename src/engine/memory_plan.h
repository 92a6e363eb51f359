#pragma once

#include <cstdint>

#include "backend/backend.h"
#include "base/resources.h"
#include "base/settings.h"
#include "model/config.h"

namespace spanwise {

// In bytes.
struct MemoryNeeds {
  int64_t weights = 0;
  int64_t buffers = 0;
  int64_t page = 0;
};

// Whether the embedding table is copied from the checkpoint, as a server on a CPU does. Left
// mapped, it would come into memory as tokens are first seen, and could leave it for the disk
// again.
bool CopiesEmbedding(const Settings& settings);

// `settings` must be resolved.
MemoryNeeds NeedsOf(const Settings& settings, const ModelConfig& config, const Backend& backend);

// How many KV pages an engine gets. Throws an Error if the model, or `kv_memory`, does not fit.
int PlanKvPages(const Settings& settings, const MemoryNeeds& needs, const MemoryLimits& limits);
// The same, for the device as it is now.
inline int PlanKvPages(const Settings& settings, const ModelConfig& config,
                       const Backend& backend) {
  return PlanKvPages(settings, NeedsOf(settings, config, backend), backend.Memory());
}

}  // namespace spanwise
