#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/thread_pool.h"

namespace spanwise {

// Zeroed memory, in huge pages where the system has them, that is all returned at destruction.
// A byte takes room only once it has been touched. For one thread at a time.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Aligned to a cache line. Throws an Error if the system refuses.
  std::span<std::byte> Allocate(size_t bytes);

  template <class T>
  T* New(size_t count) {
    return reinterpret_cast<T*>(Allocate(count * sizeof(T)).data());
  }

 private:
  std::vector<std::span<std::byte>> mappings_;
  std::span<std::byte> spare_;
};

// Has the system provide a part of an arena's memory now, each thread its own huge pages. Threads
// that first write one together would each have to wait for all of it.
void Populate(std::span<std::byte> block, ThreadPool& pool);

}  // namespace spanwise
