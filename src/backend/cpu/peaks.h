#pragma once

#include <span>

#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"

namespace spanwise::cpu {

// The best rates that all threads together reach in about `seconds`. Bandwidth is that of reading
// `memory` in order, again and again.
Peaks MeasurePeaks(const Kernels& kernels, ThreadPool& pool,
                   std::span<const std::span<const std::byte>> memory, double seconds);

}  // namespace spanwise::cpu
