#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>

#include "engine/tally.h"

namespace spanwise {

// One line on standard error about a whole query, which it wipes when it is destroyed.
// Safe to share between threads.
class ProgressBar {
 public:
  // Draws nothing unless it is `wanted` and standard error is a terminal.
  explicit ProgressBar(bool wanted);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // The planner expects `rows` to reach the call `site`, of which `seen` more have now done so.
  void Expect(const void* site, int64_t rows, int64_t seen);
  void AddDone(int64_t rows);
  // Until the next AddDone, these rows count as done in step with about this many tokens.
  void BeginPart(int64_t rows, double tokens, const Tally& tally);

  // Redraws, if it is time to.
  void Draw(const Tally& tally);

 private:
  struct Site {
    int64_t expected = 0;
    int64_t seen = 0;
  };

  const bool shown_;
  std::mutex mutex_;
  std::map<const void*, Site> sites_;
  int64_t done_ = 0;
  struct {
    int64_t rows = 0;
    double tokens = 1;
    int64_t fresh_before = 0;
  } part_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point last_drawn_ = std::chrono::steady_clock::now();
};

}  // namespace spanwise
