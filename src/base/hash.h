// Hashes that are the same in every process and release.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace spanwise {

uint64_t HashBytes(std::span<const std::byte> bytes, uint64_t seed = 0);

// A hash of the ordered pair.
inline uint64_t HashPair(uint64_t first, uint64_t second) {
  return HashBytes(std::as_bytes(std::span(&second, 1)), first);
}

// From the system, and so different in each call.
uint64_t RandomBits();

// Sixteen digits.
std::string Hex(uint64_t bits);

// Wide enough to stand for what was hashed.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;

  bool operator==(const Digest&) const = default;
  struct Hash {
    size_t operator()(const Digest& digest) const noexcept { return digest.low; }
  };
};

// Of `text`, following whatever `before` is the digest of.
Digest DigestOf(std::string_view text, const Digest& before = {});
inline Digest DigestOf(const Digest& digest, const Digest& before) {
  return DigestOf(std::string_view(reinterpret_cast<const char*>(&digest), sizeof digest), before);
}

}  // namespace spanwise
