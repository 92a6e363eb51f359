// Keys that send queries with the same spans to the same server.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>

#include "base/recent.h"
#include "span/plan.h"

namespace spanwise {

// The least hash of the spans that are known before anything runs, so two prompts have the same key
// as often as a span of either is in both. With no such span, a hash of the messages up to the
// user's first, so that a chat keeps its key.
uint64_t AffinityOf(const SpanPlan::Call& call);

// The keys of one client's queries. Safe to share between threads.
class AffinityKeys {
 public:
  // The key under which all its spans last went. Or that of two or more, and at least half, unless
  // it has had more than its share of late. Otherwise one as AffinityOf gives.
  uint64_t Next(const SpanPlan& plan);

 private:
  bool IsCrowded(uint64_t key) const;

  std::mutex mutex_;
  // By a span's hash.
  Recent<uint64_t> last_keys_{size_t{1} << 16, [](uint64_t /*key*/) { return 1; }};
  std::deque<uint64_t> latest_;
};

}  // namespace spanwise
