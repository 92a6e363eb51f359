#include "engine/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "engine/scheduler.h"
#include "model/transformer.h"

namespace spanwise {
namespace {

// For what grows beside the engine: rows, embedding rows that were read, and rounding to huge
// pages.
constexpr int64_t kMargin = 200'000'000;
// For logits, partial attention, and the kernels and workspace of cuBLASLt.
constexpr int64_t kGpuMargin = 1'000'000'000;
constexpr int64_t kFewestPages = 256;
constexpr int64_t kMostPages = int64_t{1} << 24;

// Of the whole vocabulary, on a CPU: for each urgent and each bulk stream, for the drafts that fit
// in a step, and those being computed.
int64_t LogitBytes(const ModelConfig& config, int step_tokens) {
  constexpr int kStreams = 2 * Scheduler::kMostStreams;
  constexpr int kUnderWay = 64;
  const int rows = kStreams + std::min(step_tokens, kStreams * Pilot::kMostDrafts) + kUnderWay;
  return int64_t{4} * rows * config.vocabulary;
}

}  // namespace

bool CopiesEmbedding(const Settings& settings) {
  return settings.is_shared && !settings.Gpu() && settings.device != "null";
}

int PlanKvPages(const Settings& settings, const MemoryNeeds& needs, const MemoryLimits& limits) {
  const bool on_gpu = settings.Gpu().has_value();
  const char* memory = on_gpu ? "the GPU's memory" : "memory";
  const int64_t fixed = needs.weights + needs.buffers + (on_gpu ? kGpuMargin : kMargin);
  const int64_t spare = limits.available - fixed;
  if (spare < kFewestPages * needs.page) {
    throw Error(settings.model, " is too large for ", memory, ": in ",
                settings.Resolved().Get("precision"), " it needs ",
                FormatBytes(fixed + kFewestPages * needs.page), ", and ",
                FormatBytes(limits.available), " is available. Choose a smaller model",
                settings.precision == Precision::kF32 ? " or int8." : ".");
  }
  const int64_t given = settings.kv_memory / settings.kv_sharers;
  if (given > spare) {
    throw Error("kv_memory is ", FormatBytes(settings.kv_memory), ", but beside ", settings.model,
                " only ", FormatBytes(spare), " of ", memory, " is available. Lower it.");
  }
  // On a GPU the other half is left for other models' weights.
  const int64_t share = on_gpu ? spare / 2 : (limits.total - fixed) / 4;
  const int64_t automatic =
      std::min(spare, std::max(share, int64_t{1'000'000'000})) / settings.kv_sharers;
  const int64_t pages = (settings.kv_memory > 0 ? given : automatic) / needs.page;
  if (pages == 0) {
    throw Error("kv_memory is ", FormatBytes(settings.kv_memory), ", and one token of ",
                settings.model, " takes ", FormatBytes(needs.page), ". Raise it.");
  }
  return static_cast<int>(std::min(pages, kMostPages));
}

MemoryNeeds NeedsOf(const Settings& settings, const ModelConfig& config, const Backend& backend) {
  // Nearly all checkpoints have it in 16 bits.
  const int64_t copy =
      CopiesEmbedding(settings) ? int64_t{2} * config.vocabulary * config.width : 0;
  const int64_t logits = settings.Gpu() ? 0 : LogitBytes(config, settings.step_tokens);
  return {.weights = WeightBytes(config, backend) + copy,
          .buffers = Transformer::BufferBytes(config, settings.step_tokens) + logits,
          .page = backend.BytesPerPage(AttentionShapeOf(config))};
}

}  // namespace spanwise
