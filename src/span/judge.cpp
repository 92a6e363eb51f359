#include "span/judge.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "engine/job_group.h"

namespace spanwise {
namespace {

// Jobs in the engine at once: enough to fill several steps.
constexpr size_t kWindow = 128;

// The value that is shown as the document, or -1 for a plain string.
int AnchorOf(const Question& question) {
  const Prompt& prompt = question.prompt;
  if (question.anchor >= std::ssize(prompt.values)) {
    throw Error("The anchor is {", question.anchor, "}, and the prompt has no such value.");
  }
  if (question.anchor >= 0 || prompt.slots.empty()) return question.anchor;
  const auto length = [&](int slot) { return prompt.values[slot].size(); };
  const int first = prompt.slots.front();
  const int longest = *std::ranges::max_element(prompt.slots, {}, length);
  return length(longest) > 4 * length(first) ? longest : first;
}

std::string Wording(const Question& question) {
  const Prompt& prompt = question.prompt;
  const int anchor = AnchorOf(question);
  std::string text = prompt.literals.front();
  if (anchor < 0) return text + " Answer Yes or No.";
  for (size_t i = 0; i < prompt.slots.size(); ++i) {
    text += prompt.slots[i] == anchor ? "the document above" : prompt.values[prompt.slots[i]];
    text += prompt.literals[i + 1];
  }
  return "DOCUMENT:\n" + prompt.values[anchor] + "\n\n" + text + " Answer Yes or No.";
}

// The ways in which a reply can begin: the spellings of yes, then as many of no.
std::vector<Token> AnswerTokens(const Engine& engine) {
  std::vector<Token> tokens;
  for (const char* spelling : {"Yes", "yes", "No", "no"}) {
    const std::vector<Token> spelled = engine.tokenizer().Encode(spelling);
    if (spelled.size() != 1) {
      throw Error(engine.settings().model, " cannot answer yes or no: its tokenizer has no single ",
                  "token for \"", spelling, "\".");
    }
    tokens.push_back(spelled.front());
  }
  return tokens;
}

double ProbabilityOfYes(std::span<const float> logits) {
  const double highest = std::ranges::max(logits);
  double yes = 0;
  double no = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    (i < logits.size() / 2 ? yes : no) += std::exp(logits[i] - highest);
  }
  return yes / (yes + no);
}

Error RowError(const Question& question, std::string_view cause) {
  const int anchor = AnchorOf(question);
  const Prompt& prompt = question.prompt;
  return Error("The model cannot read the row that begins ",
               Excerpt(anchor < 0 ? prompt.literals.front() : prompt.values[anchor]), ": ", cause,
               ".");
}

}  // namespace

Piece LayOutQuestion(const ChatLayout& chat, const Question& question) {
  Piece whole = chat.Start(false);
  for (const Piece& piece : {chat.Turn(Role::kUser, Wording(question)), chat.Cue()}) {
    whole.text += piece.text;
    whole.tokens.insert(whole.tokens.end(), piece.tokens.begin(), piece.tokens.end());
  }
  return whole;
}

void ScoreQuestions(Engine& engine, std::span<const Question> questions,
                    const std::shared_ptr<Tally>& tally, const Poll& poll,
                    const std::function<void(size_t, double)>& answered) {
  if (questions.empty()) return;
  const Read read = {AnswerTokens(engine)};
  // In the order of their tokens, prompts that begin alike are neighbours.
  std::map<std::vector<Token>, std::vector<size_t>> askers;
  for (size_t i = 0; i < questions.size(); ++i) {
    poll();
    askers[LayOutQuestion(engine.chat(), questions[i]).tokens].push_back(i);
  }

  JobGroup group(engine, tally, poll);
  std::vector<decltype(askers)::const_iterator> calls;
  const auto job = [&](size_t call) {
    return Job{call, engine.Root().Extend(calls[call]->first), read};
  };
  for (auto call = askers.cbegin(); call != askers.cend(); ++call) {
    calls.push_back(call);
    try {
      group.Check(job(calls.size() - 1));
    } catch (const Error& cause) {
      throw RowError(questions[call->second.front()], cause.what());
    }
  }

  for (size_t next = 0; next < calls.size() || group.pending() > 0;) {
    std::vector<Job> jobs;
    while (next < calls.size() && group.pending() + jobs.size() < kWindow)
      jobs.push_back(job(next++));
    group.Submit(std::move(jobs));
    const Outcome outcome = group.Next();
    const double score = ProbabilityOfYes(outcome.logits);
    for (const size_t asker : calls[outcome.tag]->second) answered(asker, score);
  }
}

}  // namespace spanwise
