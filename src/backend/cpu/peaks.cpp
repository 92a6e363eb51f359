#include "backend/cpu/peaks.h"

#include <atomic>

#include "base/stopwatch.h"

namespace spanwise::cpu {
namespace {

// Each trial does `tasks` calls of work(), which returns how much it did.
template <class Work>
double BestRate(ThreadPool& pool, int tasks, double seconds, const Work& work) {
  double best = 0;
  for (double spent = 0; spent < seconds;) {
    std::atomic<double> amount = 0;
    const Stopwatch watch;
    pool.Run(tasks, [&](int /*task*/, int /*thread*/) { amount += work(); });
    const double time = watch.Seconds();
    best = std::max(best, amount / time);
    spent += time;
  }
  return best;
}

}  // namespace

Peaks MeasurePeaks(const Kernels& kernels, ThreadPool& pool,
                   std::span<const std::span<const std::byte>> memory, double seconds) {
  const int tasks = 16 * pool.size();
  // Starting from the first, what was loaded last is out of the caches before it is read.
  std::atomic<size_t> next = 0;
  const auto read = [&] {
    return memory.empty() ? 0 : kernels.SpinReads(memory[next++ % memory.size()]);
  };
  return {.products = BestRate(pool, tasks, seconds / 3, [&] { return kernels.SpinProducts(); }),
          .attention = BestRate(pool, tasks, seconds / 3, [&] { return kernels.SpinFloats(); }),
          .bandwidth = BestRate(pool, tasks, seconds / 3, read)};
}

}  // namespace spanwise::cpu
