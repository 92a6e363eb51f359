#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/poll.h"
#include "engine/engine.h"
#include "engine/job.h"
#include "engine/tally.h"

namespace spanwise {

class Mailbox;

// Throws an Error if the job can never run: it is longer than the model's context or than KV
// memory. The message is a clause, such as "its prompt has 9,412 tokens and M takes 8,192", for the
// caller to put after the name of the row or node.
void CheckJob(const Engine& engine, const Job& job);

// Jobs of one caller. They run on their engine's thread, in shared steps with those of every other
// group. Destroying the group cancels what is unfinished and frees its pages, without waiting.
// For one thread at a time.
class JobGroup {
 public:
  // The group's work is counted in `tally`.
  explicit JobGroup(std::shared_ptr<Tally> tally, Poll poll = NeverStop);
  // The same, and loads `engine`.
  JobGroup(Engine& engine, std::shared_ptr<Tally> tally, Poll poll = NeverStop);
  JobGroup(const JobGroup&) = delete;
  JobGroup& operator=(const JobGroup&) = delete;
  ~JobGroup();

  // Checks the jobs, then queues them all at once, in order. Does not wait.
  void Submit(Engine& engine, std::vector<Job> jobs);

  // Jobs whose outcome has not been taken.
  size_t pending() const { return pending_; }

  // Waits for the next outcome of a pending job, polling meanwhile. Throws if the engine failed, or
  // if the tally is past its budget.
  Outcome Next();
  // Whether Next need not wait.
  bool HasNext() const;
  // An outcome that has arrived already, if there is one.
  std::optional<Outcome> TryNext();

 private:
  Poll poll_;
  std::shared_ptr<Mailbox> mailbox_;
  size_t pending_ = 0;
  Stopwatch since_poll_;
};

}  // namespace spanwise
