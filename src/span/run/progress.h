#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "span/layout.h"
#include "span/plan.h"
#include "span/result.h"

namespace spanwise {

// Stands between two results in a query's text.
inline constexpr std::string_view kBetweenResults = "\n\n";

// How far one plan has come: which calls may start, and what they have answered. It runs nothing.
class Progress {
 public:
  // `plan` must outlive this.
  explicit Progress(const SpanPlan& plan);

  const SpanPlan& plan() const { return plan_; }
  std::span<const AnswerText> answers() const { return answers_; }
  bool done() const { return left_ == 0; }

  // Each returns the calls that may start now.
  std::vector<size_t> Begin() { return FinishStep(0); }
  std::vector<size_t> Finish(size_t index, SpanGeneration generation);

  void AddText(size_t call, std::string_view piece) { answers_[call].text += piece; }
  // Gives what the plan's results have gained since the last call, in order, each piece with the
  // number of its result. A result that is empty has one piece.
  void ShowNewText(const std::function<void(size_t, std::string_view)>& show);

  // The answer of a vote that may start.
  SpanGeneration CountVotes(const SpanPlan::Call& vote) const;

  SpanResult TakeResult();

 private:
  std::vector<size_t> FinishStep(size_t step);

  const SpanPlan& plan_;
  // For each step, how many before it are not done.
  std::vector<size_t> waits_for_;
  size_t left_;
  std::vector<AnswerText> answers_;
  // In the order written. A monad has none.
  std::vector<std::optional<SpanGeneration>> generations_;
  // Which of the plan's results is being taken, and how much of it has been.
  size_t shown_results_ = 0;
  size_t shown_bytes_ = 0;
};

}  // namespace spanwise
