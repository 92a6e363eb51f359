#pragma once

#include <exception>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/cost_model.h"
#include "engine/job.h"
#include "engine/mailbox.h"
#include "kv/forest.h"
#include "model/batch.h"

namespace spanwise {

// Logits that a step must give.
struct Readout {
  // An index into the batch's `read_chunks`.
  int read = 0;
  // Empty: the whole vocabulary.
  std::span<const Token> tokens;
};

struct Step {
  Batch batch;
  std::vector<Readout> readouts;
};

// Decides what each forward pass holds. Jobs start in the order given, each once its worst case has
// pages, so that none is ever preempted. It runs no model. For one thread at a time.
class Scheduler {
 public:
  struct Rules {
    int step_tokens = 0;
    int context_length = 0;
    std::vector<Token> end_tokens;
  };

  // `forest` and `cost` must outlive this.
  Scheduler(Forest& forest, const CostModel& cost, Rules rules);

  // The most tokens that `job` can generate. All but the last need a page.
  static int MostTokens(const Job& job, int context_length);

  // The job must fit in the forest on its own.
  void Add(Job job, std::shared_ptr<Mailbox> mailbox);

  // The next step, whose batch is empty only if no job is left. Commit, Abandon or Fail must
  // follow.
  Step Plan();
  // Whether every job in the step has been cancelled.
  bool Unwanted() const;
  // The step ran, and gave these logits, one list for each readout.
  void Commit(std::vector<std::vector<float>> logits, double seconds = 0);
  // It did not finish.
  void Abandon();
  // It did not finish, and the groups of its jobs fail.
  void Fail(const std::exception_ptr& failure);

 private:
  struct Task {
    Job job;
    std::shared_ptr<Mailbox> mailbox;
    std::unique_ptr<Lease> lease;
    std::vector<Token> generated;
    // In the step under way.
    int fresh = 0;
  };
  class Packing;

  bool AdmitNext();
  void Pack(std::list<Task>::iterator task, Packing& packing);
  // Returns whether the task is over.
  bool Advance(Task& task, std::vector<float> logits);
  void Finish(Task& task, Outcome outcome);

  Forest& forest_;
  const CostModel& cost_;
  const Rules rules_;
  std::list<Task> waiting_;
  std::list<Task> running_;
  // Those of the step's readouts, in order.
  std::vector<std::list<Task>::iterator> readers_;
  std::map<std::shared_ptr<Mailbox>, std::vector<Outcome>> finished_;
};

}  // namespace spanwise
