#include "engine/job_group.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>

#include "base/error.h"
#include "engine/mailbox.h"
#include "engine/runner.h"

namespace spanwise {
namespace {

void CheckTokens(std::span<const Token> tokens, const Engine& engine) {
  for (const Token token : tokens) {
    if (token >= 0 && token < engine.config().vocabulary) continue;
    throw Error("the token ", token, " is not in the vocabulary of ", engine.settings().model);
  }
}

}  // namespace

void CheckJob(const Engine& engine, const Job& job) {
  const int context_length = engine.config().context_length;
  const Read* read = std::get_if<Read>(&job.task);
  const Generate* generate = std::get_if<Generate>(&job.task);
  const bool steers = std::holds_alternative<Steer>(job.task);
  if ((read || generate || steers) && !job.context.ends_in_token())
    throw Error("its prompt does not end in a token");
  if (job.context.position() > context_length) {
    throw Error("its prompt has ", FormatCount(job.context.position()), " tokens and ",
                engine.settings().model, " takes ", FormatCount(context_length));
  }
  CheckTokens(std::array{job.context.extreme_token()}, engine);
  if (generate) {
    if (generate->max_tokens < 1) throw Error("its max_tokens must be at least 1");
    if (!std::isfinite(generate->temperature) || generate->temperature < 0) {
      throw Error("its temperature must be a number from 0 up");
    }
  } else if (read) {
    CheckTokens(read->tokens, engine);
  } else if (const Survey* survey = std::get_if<Survey>(&job.task)) {
    if (survey->tokens.empty()) throw Error("it has no tokens to survey with");
    CheckTokens(survey->tokens, engine);
  } else if (!steers && std::get<Prefill>(job.task).on_disk && job.context.Strands().size() > 1) {
    throw Error("only plain tokens are kept on disk");
  }

  const Runner& runner = engine.runner();
  const int64_t pages = std::max(runner.forest().PagesFor(job.context), job.context.size()) +
                        Scheduler::ExtraPages(job, context_length);
  if (pages > runner.forest().capacity()) {
    const auto bytes = static_cast<int64_t>(runner.cost().machine().page_bytes);
    throw Error("its prompt and answer can take ", FormatCount(pages),
                " tokens, which needs a kv_memory of ", FormatBytes(pages * bytes),
                ", and there is room for ", FormatCount(runner.forest().capacity()));
  }
}

JobGroup::JobGroup(std::shared_ptr<Tally> tally, Poll poll)
    : poll_(std::move(poll)), mailbox_(std::make_shared<Mailbox>(std::move(tally))) {}

JobGroup::JobGroup(Engine& engine, std::shared_ptr<Tally> tally, Poll poll)
    : JobGroup(std::move(tally), std::move(poll)) {
  mailbox_->tally().AddLoad(engine.Load(poll_));
}

JobGroup::~JobGroup() { mailbox_->Close(); }

void JobGroup::Submit(Engine& engine, std::vector<Job> jobs) {
  for (const Job& job : jobs) CheckJob(engine, job);
  pending_ += jobs.size();
  engine.runner().Submit(std::move(jobs), mailbox_);
}

Outcome JobGroup::Next() {
  assert(pending_ > 0);
  while (true) {
    if (since_poll_.Seconds() > 0.01) {
      poll_();
      since_poll_ = {};
    }
    const bool arrived = mailbox_->Wait(std::chrono::milliseconds(20));
    mailbox_->tally().CheckBudget();
    if (arrived) return TryNext().value();
  }
}

bool JobGroup::HasNext() const { return mailbox_->Wait({}); }

std::optional<Outcome> JobGroup::TryNext() {
  std::optional<Outcome> outcome = mailbox_->Take();
  if (outcome && !outcome->partial) --pending_;
  return outcome;
}

}  // namespace spanwise
