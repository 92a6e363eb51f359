#include "engine/tally.h"

#include <algorithm>

#include "engine/least_work.h"

namespace spanwise {

std::vector<std::pair<std::string_view, std::variant<int64_t, double>>> Stats::Named() const {
  return {{"model_calls", model_calls},
          {"requested_tokens", requested_tokens},
          {"fresh_tokens", fresh_tokens},
          {"regret_tokens", regret_tokens},
          {"generated_tokens", generated_tokens},
          {"seconds", seconds},
          {"load_seconds", load_seconds},
          {"first_token_seconds", first_token_seconds},
          {"speed_of_light_seconds", speed_of_light_seconds}};
}

Tally::Tally() : least_(std::make_unique<LeastWork>()) {}
Tally::~Tally() = default;

double Tally::Elapsed() const {
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start_;
  return time.count() - stats_.load_seconds;
}

Stats Tally::Snapshot() const {
  const std::lock_guard lock(mutex_);
  Stats stats = stats_;
  stats.seconds = finished_.value_or(Elapsed());
  const int64_t least = least_->prompt_tokens();
  stats.regret_tokens = std::max<int64_t>(stats.fresh_tokens - least, 0);
  const bool warm = stats.fresh_tokens < least;
  stats.speed_of_light_seconds =
      least_->Seconds(warm ? static_cast<double>(stats.fresh_tokens) / double(least) : 1);
  return stats;
}

void Tally::Finish() {
  const std::lock_guard lock(mutex_);
  if (!finished_) finished_ = Elapsed();
}

void Tally::AddLoad(double seconds) {
  const std::lock_guard lock(mutex_);
  stats_.load_seconds += seconds;
}

void Tally::AddFresh(int64_t tokens) {
  const std::lock_guard lock(mutex_);
  stats_.fresh_tokens += tokens;
}

void Tally::AddGenerated() {
  const std::lock_guard lock(mutex_);
  ++stats_.generated_tokens;
  if (stats_.first_token_seconds == 0) stats_.first_token_seconds = Elapsed();
}

void Tally::AddCall(const Context& prompt, int64_t generated, const CostModel& cost) {
  const std::lock_guard lock(mutex_);
  ++stats_.model_calls;
  stats_.requested_tokens += prompt.size();
  if (stats_.first_token_seconds == 0) stats_.first_token_seconds = Elapsed();
  least_->Add(prompt, generated, cost);
}

}  // namespace spanwise
