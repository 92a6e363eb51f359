#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace spanwise {

uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH64(bytes.data(), bytes.size(), seed);
}

}  // namespace spanwise
