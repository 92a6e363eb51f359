#include "engine/whereabouts.h"

#include <algorithm>

namespace spanwise {
namespace {

constexpr size_t kLatestCalls = 256;

}  // namespace

int64_t Whereabouts::CachedTokens(size_t server, std::span<const Part> parts) const {
  const std::lock_guard lock(mutex_);
  const auto cache = caches_.find(server);
  if (cache == caches_.end()) return 0;
  int64_t tokens = 0;
  for (const Part& part : parts)
    tokens += cache->second.places.contains(part.key) ? part.tokens : 0;
  return tokens;
}

int64_t Whereabouts::LatestCalls(size_t server) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::count(latest_, server);
}

void Whereabouts::NoteSent(size_t server, std::span<const Part> parts, int64_t pages) {
  const std::lock_guard lock(mutex_);
  latest_.push_back(server);
  if (latest_.size() > kLatestCalls) latest_.pop_front();
  Cache& cache = caches_[server];
  for (const Part& part : parts) {
    if (const auto known = cache.places.find(part.key); known != cache.places.end()) {
      cache.parts.splice(cache.parts.end(), cache.parts, known->second);
    } else {
      cache.places[part.key] = cache.parts.insert(cache.parts.end(), part);
      cache.tokens += part.tokens;
    }
  }
  for (; cache.tokens > pages; cache.parts.pop_front()) {
    cache.tokens -= cache.parts.front().tokens;
    cache.places.erase(cache.parts.front().key);
  }
}

void Whereabouts::Clear(size_t server) {
  const std::lock_guard lock(mutex_);
  caches_.erase(server);
}

}  // namespace spanwise
