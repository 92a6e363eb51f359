// The figures of one query.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/stopwatch.h"

namespace spanwise {

class Context;
class CostModel;
class LeastWork;

struct Stats {
  // Jobs that the model finished.
  int64_t model_calls = 0;
  // Their prompt tokens, as if nothing were shared.
  int64_t requested_tokens = 0;
  // The prompt tokens that went through the model.
  int64_t fresh_tokens = 0;
  // Fresh tokens beyond the least that unlimited KV memory would need for the same calls.
  int64_t regret_tokens = 0;
  int64_t generated_tokens = 0;
  // Calls that an earlier query had answered.
  int64_t stored_answers = 0;
  int64_t failed_rows = 0;
  // Texts that max_tokens ended. Span queries report that with each generation instead.
  int64_t cut_answers = 0;
  int64_t embedded_texts = 0;
  // Since the query began, and until its first answer or generated token, less `load_seconds`.
  double seconds = 0;
  double first_token_seconds = 0;
  // Until the last call before that first token had ended. It has no name in SQL.
  double inputs_ready_seconds = 0;
  double load_seconds = 0;
  // The part of `seconds` in which forward passes ran for this query.
  double model_seconds = 0;
  // The least time in which this machine could do the query's arithmetic and read its weights.
  double speed_of_light_seconds = 0;

  // Every figure under the name that users see.
  std::vector<std::pair<std::string_view, std::variant<int64_t, double>>> Named() const;

  // Adds the figures of a query that ran after these.
  void Add(const Stats& later);
  // What has been added to the counts and times since `earlier`.
  Stats Since(const Stats& earlier) const;
};

// Counts a query's work as it happens. Its clock starts when it is made.
// Safe to share between threads.
class Tally {
 public:
  // `token_budget` is as in the settings. Someone waits for an urgent query, so its jobs go first.
  explicit Tally(int64_t token_budget = 0, bool is_urgent = false);
  ~Tally();

  bool is_urgent() const { return is_urgent_; }

  Stats Snapshot() const;
  // Stops the clock.
  void Finish();

  // Throws an Error if more tokens have been computed than the budget allows.
  void CheckBudget() const;

  // For the engine.
  void AddStoredAnswer();
  void AddFailedRow();
  void AddCutAnswer();
  void AddEmbedded();
  void AddLoad(double seconds);
  void AddStep(int64_t fresh_tokens, double seconds);
  void AddGenerated(int64_t tokens);
  // What a server has done, but for its calls, which are counted as their answers arrive.
  void AddServed(const Stats& change);
  void AddServedCall();
  // An answer, or a token of one, is ready.
  void NoteAnswer();
  // Work that answers nothing: a context, and some tokens after it that are not kept.
  void AddPreparation(const Context& context, int64_t unkept, const CostModel& cost);
  void AddCall(const Context& prompt, int64_t generated, const CostModel& cost);

 private:
  double Elapsed() const;

  const int64_t token_budget_;
  const bool is_urgent_;
  mutable std::mutex mutex_;
  const Stopwatch watch_;
  std::optional<double> finished_;
  Stats stats_;
  Stats served_;
  std::unique_ptr<LeastWork> least_;
};

}  // namespace spanwise
