#pragma once

#include <memory>
#include <span>

#include "backend/cpu/layouts.h"

namespace spanwise::cpu {

// The most rows in a band, for heads of this shape.
int MostBandRows(const AttentionShape& shape);

// Also extends the rotations in `kv` to every position that the chunks need.
std::unique_ptr<CpuAttentionPlan> PlanAttention(std::span<const Chunk> chunks, CpuKvStore& kv);

}  // namespace spanwise::cpu
