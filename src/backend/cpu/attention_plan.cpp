#include "backend/cpu/attention_plan.h"

#include <algorithm>
#include <cmath>

namespace spanwise::cpu {
namespace {

// Enough to make copying a block cheap beside using it, and few enough to stay in the cache.
constexpr int kBandQueries = 192;

CpuAttentionPlan::Context Describe(const Chunk& chunk) {
  CpuAttentionPlan::Context context = {.extents = Joined(chunk.context),
                                       .surveyed = chunk.surveyed};
  for (int size = 0; const Extent& extent : context.extents)
    context.ends.push_back(size += extent.count);
  return context;
}

// The angle is rounded to f32 before its cosine is taken, as it was when the models were trained.
void ExtendRotations(CpuKvStore& kv, int positions) {
  const size_t width = kv.shape.head_width;
  for (size_t position = kv.rotations.size() / width; position < size_t(positions); ++position) {
    kv.rotations.resize(kv.rotations.size() + width);
    float* rotation = &kv.rotations[position * width];
    for (size_t i = 0; i < width / 2; ++i) {
      const double angle = static_cast<float>(position) * kv.shape.rope_frequencies[i];
      rotation[i] = static_cast<float>(std::cos(angle));
      rotation[width / 2 + i] = static_cast<float>(std::sin(angle));
    }
  }
}

}  // namespace

int MostBandRows(const AttentionShape& shape) {
  return std::max(1, kBandQueries / (shape.heads / shape.kv_heads));
}

std::unique_ptr<CpuAttentionPlan> PlanAttention(std::span<const Chunk> chunks, CpuKvStore& kv) {
  auto plan = std::make_unique<CpuAttentionPlan>();
  const int band_rows = MostBandRows(kv.shape);
  for (const Chunk& chunk : chunks) {
    CpuAttentionPlan::Context context = Describe(chunk);
    const int index = static_cast<int>(plan->contexts.size());
    if (index > 0) context.shared = CommonPages(plan->contexts.back().extents, context.extents);

    int least_shift = 0;
    for (const Extent& extent : context.extents) least_shift = std::min(least_shift, extent.shift);
    ExtendRotations(kv, chunk.position + chunk.rows - least_shift);

    // A band copies all of its contexts, so a chunk that shares little of its own starts one.
    const int before = context.ends.back() - chunk.rows;
    const bool is_apart = context.shared < std::max(kBlock, before / 2);

    size_t extent = 0;
    for (int i = 0; i < chunk.rows; ++i) {
      const int visible = before + i + 1;
      while (context.ends[extent] < visible) ++extent;
      const Extent& own = context.extents[extent];
      const int page = own.first + own.count - 1 - (context.ends[extent] - visible);
      const int row = static_cast<int>(plan->rows.size());
      plan->rows.push_back(
          {index, chunk.position + i, page, chunk.sees_ahead ? context.ends.back() : visible});

      const bool alone = i == 0 && is_apart;
      if (alone || row - plan->bands.back().begin == band_rows) plan->bands.push_back({row, row});
      ++plan->bands.back().end;
    }
    plan->contexts.push_back(std::move(context));
  }
  return plan;
}

}  // namespace spanwise::cpu
