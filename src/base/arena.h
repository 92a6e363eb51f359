#pragma once

#include <cstddef>
#include <span>
#include <vector>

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

}  // namespace spanwise
