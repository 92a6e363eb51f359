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

JobGroup::JobGroup(Engine& engine, std::shared_ptr<Tally> tally, Poll poll)
    : engine_(engine),
      poll_(std::move(poll)),
      mailbox_(std::make_shared<Mailbox>(std::move(tally))) {
  mailbox_->tally().AddLoad(engine_.Load(poll_));
}

JobGroup::~JobGroup() { mailbox_->Close(); }

void JobGroup::Check(const Job& job) const {
  const int context_length = engine_.config().context_length;
  if (!job.context.ends_in_token()) throw Error("its prompt does not end in a token");
  if (job.context.position() > context_length) {
    throw Error("its prompt has ", FormatCount(job.context.position()), " tokens and ",
                engine_.settings().model, " takes ", FormatCount(context_length));
  }
  CheckTokens(std::array{job.context.extreme_token()}, engine_);
  if (const Generate* generate = std::get_if<Generate>(&job.task)) {
    if (generate->max_tokens < 1) throw Error("its max_tokens must be at least 1");
    if (!std::isfinite(generate->temperature) || generate->temperature < 0) {
      throw Error("its temperature must be a number from 0 up");
    }
  } else {
    CheckTokens(std::get<Read>(job.task).tokens, engine_);
  }

  const Runner& runner = engine_.runner();
  const int64_t pages = std::max(runner.forest().PagesFor(job.context), job.context.size()) +
                        Scheduler::MostTokens(job, context_length) - 1;
  if (pages > runner.forest().capacity()) {
    const auto bytes = static_cast<int64_t>(runner.cost().machine().page_bytes);
    throw Error("its prompt and answer can take ", FormatCount(pages),
                " tokens, which needs a kv_memory of ", FormatBytes(pages * bytes),
                ", and there is room for ", FormatCount(runner.forest().capacity()));
  }
}

void JobGroup::Submit(std::vector<Job> jobs) {
  for (const Job& job : jobs) Check(job);
  pending_ += jobs.size();
  engine_.runner().Submit(std::move(jobs), mailbox_);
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

std::optional<Outcome> JobGroup::TryNext() {
  std::optional<Outcome> outcome = mailbox_->Take();
  if (outcome) --pending_;
  return outcome;
}

}  // namespace spanwise
