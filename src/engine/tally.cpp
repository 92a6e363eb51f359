#include "engine/tally.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "engine/least_work.h"

namespace spanwise {
namespace {

constexpr std::array kCounts = {
    &Stats::model_calls,   &Stats::requested_tokens, &Stats::fresh_tokens,
    &Stats::regret_tokens, &Stats::generated_tokens, &Stats::stored_answers,
    &Stats::failed_rows,   &Stats::cut_answers,      &Stats::embedded_texts};
constexpr std::array kTimes = {&Stats::seconds, &Stats::load_seconds, &Stats::model_seconds,
                               &Stats::speed_of_light_seconds};

}  // namespace

std::vector<std::pair<std::string_view, std::variant<int64_t, double>>> Stats::Named() const {
  return {
      {"model_calls", model_calls},           {"requested_tokens", requested_tokens},
      {"fresh_tokens", fresh_tokens},         {"regret_tokens", regret_tokens},
      {"generated_tokens", generated_tokens}, {"stored_answers", stored_answers},
      {"failed_rows", failed_rows},           {"cut_answers", cut_answers},
      {"embedded_texts", embedded_texts},     {"seconds", seconds},
      {"load_seconds", load_seconds},         {"first_token_seconds", first_token_seconds},
      {"model_seconds", model_seconds},       {"speed_of_light_seconds", speed_of_light_seconds}};
}

void Stats::Add(const Stats& later) {
  if (model_calls == 0 && later.model_calls > 0) {
    first_token_seconds = seconds + later.first_token_seconds;
  }
  for (const auto count : kCounts) this->*count += later.*count;
  for (const auto time : kTimes) this->*time += later.*time;
}

Stats Stats::Since(const Stats& earlier) const {
  Stats change = *this;
  for (const auto count : kCounts) change.*count -= earlier.*count;
  for (const auto time : kTimes) change.*time -= earlier.*time;
  return change;
}

Tally::Tally(int64_t token_budget, bool is_urgent)
    : token_budget_(token_budget), is_urgent_(is_urgent), least_(std::make_unique<LeastWork>()) {}
Tally::~Tally() = default;

double Tally::Elapsed() const { return watch_.Seconds() - stats_.load_seconds; }

Stats Tally::Snapshot() const {
  const std::lock_guard lock(mutex_);
  Stats stats = stats_;
  stats.seconds = finished_.value_or(Elapsed());
  const int64_t least = least_->prompt_tokens();
  stats.regret_tokens =
      stats.fresh_tokens - least > least_->doubt() ? stats.fresh_tokens - least : 0;
  const bool warm = stats.fresh_tokens < least;
  stats.speed_of_light_seconds =
      least_->Seconds(warm ? static_cast<double>(stats.fresh_tokens) / double(least) : 1);
  stats.Add(served_);
  return stats;
}

void Tally::Finish() {
  const std::lock_guard lock(mutex_);
  if (!finished_) finished_ = Elapsed();
}

void Tally::CheckBudget() const {
  if (token_budget_ == 0) return;
  const std::lock_guard lock(mutex_);
  const auto computed = [](const Stats& s) { return s.fresh_tokens + s.generated_tokens; };
  if (computed(stats_) + computed(served_) <= token_budget_) return;
  throw Error("The query has gone past its token_budget of ", FormatCount(token_budget_),
              " tokens. To go on, raise that.");
}

void Tally::AddStoredAnswer() {
  const std::lock_guard lock(mutex_);
  ++stats_.stored_answers;
}

void Tally::AddFailedRow() {
  const std::lock_guard lock(mutex_);
  ++stats_.failed_rows;
}

void Tally::AddCutAnswer() {
  const std::lock_guard lock(mutex_);
  ++stats_.cut_answers;
}

void Tally::AddEmbedded() {
  const std::lock_guard lock(mutex_);
  ++stats_.embedded_texts;
}

void Tally::AddLoad(double seconds) {
  const std::lock_guard lock(mutex_);
  stats_.load_seconds += seconds;
}

void Tally::AddStep(int64_t fresh_tokens, double seconds) {
  const std::lock_guard lock(mutex_);
  stats_.fresh_tokens += fresh_tokens;
  stats_.model_seconds += seconds;
}

void Tally::AddGenerated(int64_t tokens) {
  const std::lock_guard lock(mutex_);
  stats_.generated_tokens += tokens;
}

void Tally::AddServed(const Stats& change) {
  const std::lock_guard lock(mutex_);
  served_.Add(change);
}

void Tally::AddServedCall() {
  const std::lock_guard lock(mutex_);
  ++stats_.model_calls;
}

void Tally::NoteAnswer() {
  const std::lock_guard lock(mutex_);
  if (stats_.first_token_seconds == 0) stats_.first_token_seconds = Elapsed();
}

void Tally::AddPreparation(const Context& context, int64_t unkept, const CostModel& cost) {
  const std::lock_guard lock(mutex_);
  least_->Add(context, 0, cost);
  least_->AddUnkept(unkept, context.size(), cost);
}

void Tally::AddCall(const Context& prompt, int64_t generated, const CostModel& cost) {
  const std::lock_guard lock(mutex_);
  ++stats_.model_calls;
  stats_.requested_tokens += prompt.size();
  if (stats_.first_token_seconds == 0) stats_.inputs_ready_seconds = Elapsed();
  least_->Add(prompt, generated, cost);
}

}  // namespace spanwise
