#include "base/arena.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>

#include "base/error.h"
#include "base/rounding.h"

namespace spanwise {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
// MADV_POPULATE_WRITE, which older C libraries do not name.
constexpr int kPopulateWrite = 23;
constexpr size_t kSmallestMapping = size_t{64} << 20;

}  // namespace

Arena::~Arena() {
  for (const std::span<std::byte> mapping : mappings_) {
    ASAN_UNPOISON_MEMORY_REGION(mapping.data(), mapping.size());
    munmap(mapping.data(), mapping.size());
  }
}

std::span<std::byte> Arena::Allocate(size_t bytes) {
  // The line after each block is a gap in which ASan reports overruns.
  const size_t taken = (bytes + 2 * kLine - 1) / kLine * kLine;
  if (taken > spare_.size()) {
    const size_t size = std::max(taken, kSmallestMapping) + kHugePage;
    void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data == MAP_FAILED) {
      throw Error("Out of memory: the system refused ", FormatBytes(size),
                  " more. Choose a smaller model or kv_memory.");
    }
    madvise(data, size, MADV_HUGEPAGE);
    mappings_.emplace_back(static_cast<std::byte*>(data), size);
    spare_ = mappings_.back().subspan(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  }
  const std::span<std::byte> block = spare_.first(bytes);
  ASAN_POISON_MEMORY_REGION(block.data() + bytes, taken - bytes);
  spare_ = spare_.subspan(taken);
  return block;
}

void Populate(std::span<std::byte> block, ThreadPool& pool) {
  const size_t skew = reinterpret_cast<uintptr_t>(block.data()) % kHugePage;
  const size_t size = skew + block.size();
  pool.Run(static_cast<int>(DivideUp(size, kHugePage)), [&](int page, int /*thread*/) {
    // If this fails, the pages come when they are written.
    const size_t at = page * kHugePage;
    madvise(block.data() - skew + at, std::min(kHugePage, size - at), kPopulateWrite);
  });
}

}  // namespace spanwise
