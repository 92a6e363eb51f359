#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "engine/tally.h"
#include "server/catalog.h"
#include "server/http/refusal.h"

namespace spanwise {

// The prompt tokens that were not computed.
int64_t CachedTokens(const Stats& work);

// What /metrics shows. Safe to share between threads.
class Metrics {
 public:
  // `route` must live for ever. `work` has a first token only if the request had one of its own.
  void Add(std::string_view route, Status status, double seconds, const Stats& work);

  // In Prometheus's text format.
  std::string Show(const Catalog& catalog, int requests) const;

 private:
  static constexpr std::array kBounds = {0.005, 0.01, 0.025, 0.05, 0.1,  0.25,  0.5,  1.0,
                                         2.5,   5.0,  10.0,  30.0, 60.0, 120.0, 600.0};
  struct Histogram {
    void Add(double seconds);

    // The last is for what is past the bounds.
    std::array<int64_t, kBounds.size() + 1> counts = {};
    double sum = 0;
  };
  using Histograms = std::map<std::string_view, Histogram>;

  mutable std::mutex mutex_;
  std::map<std::pair<std::string_view, Status>, int64_t> requests_;
  Histograms durations_;
  Histograms first_tokens_;
  int64_t prompt_tokens_ = 0;
  int64_t cached_tokens_ = 0;
  int64_t generated_tokens_ = 0;
};

}  // namespace spanwise
