// Hashes that are the same in every process and release.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace spanwise {

uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed = 0);

// A hash of the ordered pair.
inline uint64_t HashPair(uint64_t first, uint64_t second) {
  return HashBytes(std::as_bytes(std::span(&second, 1)), first);
}

}  // namespace spanwise
