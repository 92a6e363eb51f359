#include "base/hash.h"

#include <array>
#include <iomanip>
#include <random>

#include "base/error.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace spanwise {

uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH64(bytes.data(), bytes.size(), seed);
}

uint64_t RandomBits() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

std::string Hex(uint64_t bits) {
  return Concatenate(std::hex, std::setfill('0'), std::setw(16), bits);
}

Digest DigestOf(std::string_view text, const Digest& before) {
  const XXH128_hash_t own = XXH3_128bits(text.data(), text.size());
  const std::array<uint64_t, 4> both = {before.low, before.high, own.low64, own.high64};
  const XXH128_hash_t hash = XXH3_128bits(both.data(), sizeof both);
  return {hash.low64, hash.high64};
}

}  // namespace spanwise
