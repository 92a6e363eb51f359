#pragma once

#include <atomic>
#include <thread>

namespace spanwise {

// For sections so short that going to sleep would cost more than waiting.
class BriefMutex {
 public:
  void lock() {
    for (int tries = 0; locked_.exchange(true, std::memory_order_acquire);) {
      while (locked_.load(std::memory_order_relaxed)) {
        if (++tries > 2000) std::this_thread::yield();
      }
    }
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> locked_ = false;
};

}  // namespace spanwise
