#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <mutex>
#include <span>
#include <unordered_map>

namespace spanwise {

// A guess at what each server has cached: the last that was sent to it, as far as its pages go.
// Safe to share between threads.
class Whereabouts {
 public:
  struct Part {
    uint64_t key = 0;
    int64_t tokens = 0;
  };

  int64_t CachedTokens(size_t server, std::span<const Part> parts) const;
  // How many of the latest calls went to it.
  int64_t LatestCalls(size_t server) const;
  void NoteSent(size_t server, std::span<const Part> parts, int64_t pages);
  void Clear(size_t server);

 private:
  struct Cache {
    // The most recent last.
    std::list<Part> parts;
    std::unordered_map<uint64_t, std::list<Part>::iterator> places;
    int64_t tokens = 0;
  };

  mutable std::mutex mutex_;
  std::unordered_map<size_t, Cache> caches_;
  // The servers of the latest calls.
  std::deque<size_t> latest_;
};

}  // namespace spanwise
