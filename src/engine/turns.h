#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <list>
#include <mutex>

#include "base/poll.h"

namespace spanwise {

// A request of up to so many calls, or texts to embed, is taken to have someone waiting for it.
inline constexpr size_t kMostUrgentCalls = 16;
// Beside urgent work, bulk work gets this part of a step, and for so many steps after the last. At
// most one long step is then abandoned for the work of sixteen.
inline constexpr int kBulkShare = 8;
inline constexpr int kSmallSteps = 128;

// Gives the cores to one model at a time, for one step, by the rules that a Scheduler has for the
// jobs of one model. Urgent work goes first, but bulk work has at least every other turn. Within
// each kind the models take turns, however many threads wait for each.
// Safe to share between threads.
class Turns {
 public:
  struct Claim {
    // Only tells models apart.
    const void* model = nullptr;
    // It may become true during the wait. Called on any thread, and must not block.
    std::function<bool()> is_urgent;
  };

  // The cores are its holder's while it lives.
  class Turn {
   public:
    // Waits for them. `turns` must outlive this. With no `poll`, nothing ends the wait.
    Turn(Turns& turns, Claim claim, const Poll& poll = {});
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

    // Whether there has been urgent work lately, so that bulk work should take only its share.
    bool is_crowded() const { return is_crowded_; }
    // Whether to abandon the step for urgent work. One that has just waited for some never is.
    bool ShouldYield() const;

   private:
    friend class Turns;

    Turns& turns_;
    const Claim claim_;
    std::condition_variable granted_;
    // A poll may block, so the turn passes over a thread that is in one.
    bool is_polling_ = false;
    // These are set when it is granted.
    bool is_urgent_ = false;
    bool is_crowded_ = false;
    bool yields_ = false;
  };

  size_t waiting() const;

 private:
  // Needs the lock.
  void GrantIfFree();

  mutable std::mutex mutex_;
  std::list<Turn*> line_;
  Turn* holder_ = nullptr;
  // How many bulk turns there have been since the last urgent one, up to kSmallSteps.
  int since_urgent_ = kSmallSteps;
};

}  // namespace spanwise
