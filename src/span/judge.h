// Yes-or-no questions, answered from logits.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/poll.h"
#include "engine/engine.h"
#include "engine/tally.h"
#include "span/prompt.h"

namespace spanwise {

struct Question {
  Prompt prompt;
  // Which of the prompt's values is shown first, as the document. -1: the first placeholder's,
  // unless a later one is more than four times as long.
  int anchor = -1;

  auto operator<=>(const Question&) const = default;
};

// Exactly what the model is shown. Does not need the weights.
Piece LayOutQuestion(const ChatLayout& chat, const Question& question);

// Finds for each question the probability that its answer is yes, given that it is yes or no, and
// calls `answered` with its index and that score, on this thread, in any order. Equal questions are
// asked once. Throws an Error that names the row if one is too long.
void ScoreQuestions(Engine& engine, std::span<const Question> questions,
                    const std::shared_ptr<Tally>& tally, const Poll& poll,
                    const std::function<void(size_t, double)>& answered);

}  // namespace spanwise
