#include "engine/turns.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace spanwise {

Turns::Turn::Turn(Turns& turns, Claim claim, const Poll& poll)
    : turns_(turns), claim_(std::move(claim)) {
  std::unique_lock lock(turns_.mutex_);
  const auto place = turns_.line_.insert(turns_.line_.end(), this);
  const auto is_granted = [&] { return turns_.holder_ == this; };
  turns_.GrantIfFree();
  if (!poll) granted_.wait(lock, is_granted);
  while (!granted_.wait_for(lock, std::chrono::milliseconds(50), is_granted)) {
    is_polling_ = true;
    lock.unlock();
    try {
      poll();
    } catch (...) {
      lock.lock();
      turns_.line_.erase(place);
      throw;
    }
    lock.lock();
    is_polling_ = false;
    turns_.GrantIfFree();
  }
}

Turns::Turn::~Turn() {
  const std::lock_guard lock(turns_.mutex_);
  // Those who wait for the same model, with the same kind of work, go behind the others.
  const auto is_kin = [&](const Turn* other) {
    return other->claim_.model == claim_.model && other->claim_.is_urgent() == is_urgent_;
  };
  std::list<Turn*>& line = turns_.line_;
  auto next = line.begin();
  for (size_t left = line.size(); left > 0; --left) {
    if (const auto other = next++; is_kin(*other)) line.splice(line.end(), line, other);
  }
  turns_.holder_ = nullptr;
  turns_.GrantIfFree();
}

bool Turns::Turn::ShouldYield() const {
  if (!yields_) return false;
  const std::lock_guard lock(turns_.mutex_);
  return std::ranges::any_of(turns_.line_,
                             [](const Turn* other) { return other->claim_.is_urgent(); });
}

size_t Turns::waiting() const {
  const std::lock_guard lock(mutex_);
  return line_.size();
}

void Turns::GrantIfFree() {
  if (holder_ != nullptr) return;
  const bool owes_bulk = since_urgent_ == 0;
  auto next = std::ranges::find_if(line_, [&](const Turn* turn) {
    return !turn->is_polling_ && turn->claim_.is_urgent() != owes_bulk;
  });
  if (next == line_.end()) next = std::ranges::find(line_, false, &Turn::is_polling_);
  if (next == line_.end()) return;
  Turn& turn = **next;
  line_.erase(next);
  turn.is_urgent_ = turn.claim_.is_urgent();
  turn.is_crowded_ = turn.is_urgent_ || since_urgent_ < kSmallSteps;
  turn.yields_ = !turn.is_urgent_ && !owes_bulk;
  since_urgent_ = turn.is_urgent_ ? 0 : std::min(since_urgent_ + 1, kSmallSteps);
  holder_ = &turn;
  turn.granted_.notify_one();
}

}  // namespace spanwise
