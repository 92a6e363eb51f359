#pragma once

#include <array>
#include <deque>
#include <exception>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/cost_model.h"
#include "engine/job.h"
#include "engine/mailbox.h"
#include "kv/disk_tier.h"
#include "kv/forest.h"
#include "model/batch.h"

namespace spanwise {

struct Step {
  Batch batch;
  // No job is left. Otherwise the batch can still be empty, if all that they need is cached or is
  // in the step before.
  bool idle = false;
  // It is all bulk work, which has not just waited, and should be abandoned if an urgent job comes.
  bool yields = false;
};

// Decides what each forward pass holds. A mailbox's jobs start in the order given, each once its
// worst case has pages, so that none is ever preempted. Those of urgent tallies go first, the
// shortest prompts before the longer. While there are any, and for a time after, the other
// mailboxes get a small part of each step, in turns. It runs no model. For one thread at a time.
class Scheduler {
 public:
  // The most running jobs that read the whole vocabulary's logits: so many urgent, and so many
  // bulk.
  static constexpr int kMostStreams = 64;

  struct Rules {
    int step_tokens = 0;
    int context_length = 0;
    std::vector<Token> end_tokens;
    // Bulk jobs leave this many pages for urgent ones, unless none of them could run.
    int spare_pages = 0;
  };

  // `forest`, `cost` and `disk`, if there is one, must outlive this.
  Scheduler(Forest& forest, const CostModel& cost, Rules rules, DiskTier* disk = nullptr);

  // The pages that `job` can need beyond those of its context.
  static int ExtraPages(const Job& job, int context_length);

  // The job must fit in the forest on its own.
  void Add(Job job, std::shared_ptr<Mailbox> mailbox);

  // The next step. Launch, Abandon or Fail must follow. One step may be launched and not committed.
  // A token that it draws is then in the batch as DrawnBy gives it. `is_crowded` is as in a
  // Turn: bulk work then gets a small part, as it does beside this model's urgent jobs.
  Step Plan(bool is_crowded = false);
  // Whether every job in the step has been cancelled.
  bool Unwanted() const;
  // The device has all of the step, and will do it before anything else.
  void Launch(StepFuture result);
  // It has not. What it held will be planned again.
  void Abandon();
  // The groups of all running jobs fail, and launched steps are forgotten.
  void Fail(const std::exception_ptr& failure);

  bool HasUrgent() const;
  // Numbers of jobs.
  size_t waiting() const { return Count(&Queue::waiting); }
  size_t running() const { return Count(&Queue::running); }

  // The steps that are launched and not committed.
  size_t launched() const { return launched_.size(); }
  // Waits for the oldest, and takes its jobs on.
  void Commit();

 private:
  // Of a Steer: whether its context has been packed, the next move to pack, and how much of it is.
  struct Packed {
    bool has_context = false;
    size_t next_move = 0;
    int tokens = 0;
  };
  struct Task {
    Job job;
    std::shared_ptr<Mailbox> mailbox;
    std::unique_ptr<Lease> lease;
    std::vector<Token> generated;
    std::vector<TokenOdds> odds;
    // Of a Survey: the tokens that are done, and their sums.
    int surveyed = 0;
    std::vector<uint64_t> attention;
    // Of a Steer: this turn's moves, and their logits.
    int turns = 0;
    std::vector<Pilot::Move> moves;
    Packed packed;
    std::vector<std::vector<float>> logits;
    // The launched steps whose results it waits for, and its readout in the last of them.
    int awaited = 0;
    int readout = 0;
    bool is_over = false;
  };
  // Who waits for what in one step. A task may end before the step does: the device's order keeps
  // its pages safe for whoever gets them next.
  struct Flight {
    StepFuture result;
    // Those of the step's readouts, in order.
    std::vector<std::weak_ptr<Task>> readers;
    // With the tokens that each has in the step.
    std::vector<std::pair<std::weak_ptr<Task>, int>> surveyors;
    std::vector<std::weak_ptr<Task>> prefilled;
    // With how far each was before the step.
    std::vector<std::pair<std::weak_ptr<Task>, Packed>> steered;
    struct Tokens {
      int fresh = 0;
      int steered = 0;
    };
    std::map<std::shared_ptr<Mailbox>, Tokens> tokens;
  };
  using Tasks = std::list<std::shared_ptr<Task>>;
  // One mailbox's jobs.
  struct Queue {
    std::shared_ptr<Mailbox> mailbox;
    Tasks waiting;
    Tasks running;
    // If it is urgent, about how many prompt tokens it has still to compute, less its age.
    int64_t backlog = 0;
    // Whether the first that waits has been refused its pages.
    bool lacks_pages = false;
  };
  using Lane = std::list<Queue>;
  class Packing;

  Lane& bulk() { return lanes_[0]; }
  Lane& urgent() { return lanes_[1]; }
  size_t Count(Tasks Queue::*tasks) const;
  void Fill(Lane& lane, bool admits, Packing& packing);
  bool StartNext(Queue& queue, int spare_pages, int& streams);
  bool Admit(Task& task, int spare_pages);
  void Pack(const std::shared_ptr<Task>& task, Packing& packing);
  void PackReadout(const std::shared_ptr<Task>& task, Packing& packing);
  void PackMoves(const std::shared_ptr<Task>& task, Packing& packing);
  void PackSurvey(const std::shared_ptr<Task>& task, Packing& packing);
  bool UsesDisk(const Job& job) const;
  void FinishPrefill(Task& task);
  // Each returns whether the task is over.
  bool AdvanceSurvey(Task& task, int tokens, std::span<const uint64_t> attention);
  bool AdvanceSteering(Task& task, std::vector<float> logits);
  bool Advance(Task& task, Reading reading);
  static Token Draw(Task& task, Reading reading);
  void Finish(Task& task, Outcome outcome);

  Forest& forest_;
  const CostModel& cost_;
  const Rules rules_;
  DiskTier* const disk_;
  std::array<Lane, 2> lanes_;
  // For so many more steps, bulk work gets only a small part.
  int small_steps_ = 0;
  // Whether it got none of the last.
  bool owes_bulk_ = false;
  // For so many steps, there have been bulk jobs and none has run.
  int starved_steps_ = 0;
  Flight planned_;
  std::deque<Flight> launched_;
  std::map<std::shared_ptr<Mailbox>, std::vector<Outcome>> finished_;
};

}  // namespace spanwise
