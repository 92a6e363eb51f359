#include "engine/scheduler.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/hash.h"
#include "engine/turns.h"

namespace spanwise {
namespace {

// Jobs that only draw from the whole vocabulary need no room for its logits. They may pass
// kMostStreams, up to this part of a step.
constexpr int kStreamShare = 8;
// After so many steps in which urgent jobs have had all the pages, a bulk job gets the next.
constexpr int kMostStarvedSteps = 64;
// Each step makes an urgent prompt count as this much shorter, so that new ones do not pass it for
// ever.
constexpr int kAgingTokens = 16;

std::span<const Token> WantedBy(const Job& job) {
  const Read* read = std::get_if<Read>(&job.task);
  return read ? std::span(read->tokens) : std::span<const Token>();
}

bool ReadsVocabulary(const Job& job) {
  if (const Steer* steer = std::get_if<Steer>(&job.task)) return steer->reads_vocabulary;
  return std::holds_alternative<Generate>(job.task) ||
         (std::holds_alternative<Read>(job.task) && WantedBy(job).empty());
}

int LastPage(const std::vector<Extent>& context) {
  return context.back().first + context.back().count - 1;
}

}  // namespace

// A step while it is being filled.
class Scheduler::Packing {
 public:
  explicit Packing(int tokens) : budget(tokens) {}

  void Add(Stretch stretch, int surveyed = 0) {
    Batch& batch = step_.batch;
    chunk_ending_at_[LastPage(stretch.context)] = static_cast<int>(batch.chunks.size());
    batch.tokens.insert(batch.tokens.end(), stretch.tokens.begin(), stretch.tokens.end());
    batch.chunks.push_back({.context = std::move(stretch.context),
                            .rows = static_cast<int>(stretch.tokens.size()),
                            .position = stretch.position,
                            .surveyed = surveyed});
  }

  bool EndsChunk(int page) const { return chunk_ending_at_.contains(page); }

  void AddReadout(int page, Readout readout) {
    readout.row = chunk_ending_at_.at(page);
    step_.batch.readouts.push_back(readout);
  }

  // Until now, a readout's row was its chunk.
  Step Finish() {
    std::vector<int>& chunks = step_.batch.read_chunks;
    for (const Readout& readout : step_.batch.readouts) chunks.push_back(readout.row);
    std::ranges::sort(chunks);
    chunks.erase(std::unique(chunks.begin(), chunks.end()), chunks.end());
    for (Readout& readout : step_.batch.readouts) {
      readout.row =
          static_cast<int>(std::ranges::lower_bound(chunks, readout.row) - chunks.begin());
    }
    return std::move(step_);
  }

  int budget;

 private:
  Step step_;
  std::unordered_map<int, int> chunk_ending_at_;  // By page.
};

Scheduler::Scheduler(Forest& forest, const CostModel& cost, Rules rules, DiskTier* disk)
    : forest_(forest), cost_(cost), rules_(std::move(rules)), disk_(disk) {}

int Scheduler::ExtraPages(const Job& job, int context_length) {
  if (const Survey* survey = std::get_if<Survey>(&job.task))
    return static_cast<int>(survey->tokens.size());
  if (const Steer* steer = std::get_if<Steer>(&job.task)) return steer->slots;
  const Generate* generate = std::get_if<Generate>(&job.task);
  if (generate == nullptr) return 0;
  // The last token is never read.
  const auto room = static_cast<int>(context_length - job.context.position());
  return std::clamp(room, 1, generate->max_tokens) - 1;
}

void Scheduler::Add(Job job, std::shared_ptr<Mailbox> mailbox) {
  const bool is_urgent = mailbox->tally().is_urgent();
  Lane& lane = is_urgent ? urgent() : bulk();
  const auto known = std::ranges::find(lane, mailbox, &Queue::mailbox);
  Queue& queue = known != lane.end() ? *known : lane.emplace_back(Queue{mailbox});
  if (is_urgent) queue.backlog = std::max<int64_t>(queue.backlog, 0) + job.context.Missing();
  queue.waiting.push_back(std::make_shared<Task>(Task{std::move(job), std::move(mailbox)}));
}

size_t Scheduler::Count(Tasks Queue::*tasks) const {
  size_t count = 0;
  for (const Lane& lane : lanes_) {
    for (const Queue& queue : lane) count += (queue.*tasks).size();
  }
  return count;
}

bool Scheduler::HasUrgent() const {
  return std::ranges::any_of(lanes_[1], [](const Queue& queue) {
    return !queue.mailbox->closed() && !(queue.waiting.empty() && queue.running.empty());
  });
}

Step Scheduler::Plan(bool is_crowded) {
  for (Lane& lane : lanes_) {
    lane.remove_if([](const Queue& queue) {
      return queue.mailbox->closed() || (queue.waiting.empty() && queue.running.empty());
    });
  }
  urgent().sort([](const Queue& a, const Queue& b) { return a.backlog < b.backlog; });
  const bool bulk_runs =
      std::ranges::any_of(bulk(), [](const Queue& q) { return !q.running.empty(); });
  starved_steps_ = bulk_runs || bulk().empty() ? 0 : starved_steps_ + 1;
  const bool starves = starved_steps_ > kMostStarvedSteps;
  small_steps_ = urgent().empty() ? std::max(small_steps_ - 1, 0) : kSmallSteps;
  const int small = std::max(rules_.step_tokens / kBulkShare, 1);
  const int owed = owes_bulk_ ? small : 0;
  Packing packing(rules_.step_tokens - owed);
  Fill(urgent(), !starves, packing);
  // A first token waits for no bulk work, unless that has just waited itself.
  const bool has_prompt = std::ranges::any_of(
      planned_.tokens, [](const auto& entry) { return entry.second.fresh > 0; });
  owes_bulk_ = (has_prompt || packing.budget == 0) && !owes_bulk_ && !bulk().empty();
  if (small_steps_ > 0 || is_crowded)
    packing.budget = owes_bulk_ ? 0 : std::min(packing.budget + owed, small);
  const int budget = packing.budget;
  Fill(bulk(), starves || std::ranges::none_of(urgent(), &Queue::lacks_pages), packing);
  if (packing.budget < budget) starved_steps_ = 0;
  Step step = packing.Finish();
  step.idle = urgent().empty() && bulk().empty();
  step.yields = urgent().empty() && owed == 0;
  return step;
}

// Jobs that decode are served before any prompt. A queue that has had prompt tokens then goes last.
void Scheduler::Fill(Lane& lane, bool admits, Packing& packing) {
  const auto decodes = [](const Task& task) {
    return task.awaited > 0 || !task.generated.empty() || task.packed.has_context;
  };
  int streams = 0;
  bool spares = false;
  for (const Queue& queue : lane) {
    spares |= &lane == &bulk() && !queue.running.empty();
    for (const std::shared_ptr<Task>& task : queue.running) {
      streams += ReadsVocabulary(task->job) ? 1 : 0;
      if (decodes(*task)) Pack(task, packing);
    }
  }
  // While one waits for pages, no other takes them.
  const auto first = std::ranges::find_if(lane, &Queue::lacks_pages);
  const Queue* lacking = first == lane.end() ? nullptr : &*first;
  Lane served;
  for (auto next = lane.begin(); next != lane.end();) {
    const auto queue = next++;
    const int budget = packing.budget;
    for (const std::shared_ptr<Task>& task : queue->running) {
      if (!decodes(*task)) Pack(task, packing);
    }
    if (admits && (lacking == nullptr || lacking == &*queue)) {
      const size_t before = queue->running.size();
      while (packing.budget > 0 && StartNext(*queue, spares ? rules_.spare_pages : 0, streams)) {
        spares = &lane == &bulk();
        Pack(queue->running.back(), packing);
      }
      // One that has just had pages waits behind the others for more.
      if (queue->running.size() > before && lane.size() + served.size() > 1)
        queue->lacks_pages = false;
      lacking = queue->lacks_pages ? &*queue : nullptr;
    }
    queue->backlog -= budget - packing.budget + kAgingTokens;
    if (packing.budget < budget) served.splice(served.end(), lane, queue);
  }
  lane.splice(lane.end(), served);
}

bool Scheduler::StartNext(Queue& queue, int spare_pages, int& streams) {
  if (queue.waiting.empty()) return false;
  Task& next = *queue.waiting.front();
  const Generate* generate = std::get_if<Generate>(&next.job.task);
  const bool draws = generate != nullptr && !generate->shaping;
  const int most = std::max(kMostStreams, draws ? rules_.step_tokens / kStreamShare : 0);
  const bool is_stream = ReadsVocabulary(next.job);
  if (is_stream && streams >= most) return false;
  queue.lacks_pages = !Admit(next, spare_pages);
  if (queue.lacks_pages) return false;
  streams += is_stream ? 1 : 0;
  queue.running.splice(queue.running.end(), queue.waiting, queue.waiting.begin());
  return true;
}

bool Scheduler::Admit(Task& task, int spare_pages) {
  const Job& job = task.job;
  task.lease = forest_.Admit(job.context, ExtraPages(job, rules_.context_length), spare_pages);
  if (task.lease == nullptr) return false;
  if (UsesDisk(job) && job.context.Missing() > 0 &&
      disk_->Load(job.context.Strands()[0].tokens, task.lease->Pages())) {
    task.lease->MarkComputed();
  }
  return true;
}

void Scheduler::Pack(const std::shared_ptr<Task>& task, Packing& packing) {
  int& fresh = planned_.tokens[task->mailbox].fresh;
  const Steer* steer = std::get_if<Steer>(&task->job.task);
  if (steer != nullptr) planned_.steered.emplace_back(task, task->packed);
  if (task->packed.has_context) return PackMoves(task, packing);
  if (task->awaited > 0 || !task->generated.empty()) {
    if (std::holds_alternative<Generate>(task->job.task)) PackReadout(task, packing);
    return;
  }
  const int budget_before = packing.budget;
  std::vector<Stretch> stretches;
  const bool ready = task->lease->Claim(packing.budget, stretches);
  for (Stretch& stretch : stretches) packing.Add(std::move(stretch));
  if (ready && std::holds_alternative<Survey>(task->job.task)) {
    PackSurvey(task, packing);
  } else if (ready && std::holds_alternative<Prefill>(task->job.task)) {
    planned_.prefilled.push_back(task);
  } else if (ready && steer == nullptr) {
    PackReadout(task, packing);
  }
  fresh += budget_before - packing.budget;
  if (!ready || steer == nullptr) return;
  task->packed.has_context = true;
  if (std::exchange(task->turns, 1) == 0) task->moves = steer->pilot->Next({});
  // Even an answer that has no choice in it ends with a step.
  if (task->moves.empty()) task->moves = {{.wanted = {0}}};
  PackMoves(task, packing);
}

void Scheduler::PackMoves(const std::shared_ptr<Task>& task, Packing& packing) {
  for (; task->packed.next_move < task->moves.size();
       ++task->packed.next_move, task->packed.tokens = 0) {
    const Pilot::Move& move = task->moves[task->packed.next_move];
    int page = task->lease->LastPage();
    if (!move.tokens.empty()) {
      const std::span rest = std::span(move.tokens).subspan(task->packed.tokens);
      const int count = std::min(packing.budget, static_cast<int>(rest.size()));
      if (count == 0) return;
      Stretch stretch = {{rest.begin(), rest.begin() + count},
                         task->lease->Pages(),
                         static_cast<int>(task->job.context.position()) + task->packed.tokens};
      const std::vector<Extent>& slots = task->lease->extra_pages();
      for (const Extent& run : move.before) {
        AppendSlice(slots, run.first, run.first + run.count, 0, stretch.context);
        stretch.position += run.count;
      }
      task->packed.tokens += count;
      AppendSlice(slots, move.slot, move.slot + task->packed.tokens, 0, stretch.context);
      page = LastPage(stretch.context);
      packing.Add(std::move(stretch));
      packing.budget -= count;
      planned_.tokens[task->mailbox].steered += count;
      if (count < std::ssize(rest)) return;
    } else if (!packing.EndsChunk(page)) {
      if (packing.budget == 0) return;
      --packing.budget;
      ++planned_.tokens[task->mailbox].fresh;
      packing.Add(task->lease->Last());
    }
    packing.AddReadout(page, {.tokens = move.wanted});
    planned_.readers.push_back(task);
  }
}

void Scheduler::PackReadout(const std::shared_ptr<Task>& task, Packing& packing) {
  const int count = static_cast<int>(task->generated.size()) + task->awaited;
  if (count > ExtraPages(task->job, rules_.context_length)) return;
  const Generate* generate = std::get_if<Generate>(&task->job.task);
  // The device does not know a token that the host is yet to draw.
  if (generate != nullptr && generate->shaping && task->awaited > 0) return;
  int page = task->lease->LastPage();
  // Only KV is cached, so reading after a cached token takes that one token through the model
  // again.
  if (count > 0 || !packing.EndsChunk(page)) {
    if (packing.budget == 0) return;
    --packing.budget;
    Stretch last = task->lease->Last();
    if (count > 0) {
      AppendSlice(task->lease->extra_pages(), 0, count, 0, last.context);
      last.tokens = {task->awaited > 0 ? DrawnBy(task->readout) : task->generated.back()};
      last.position += count;
      page = LastPage(last.context);
    }
    packing.Add(std::move(last));
  }
  Readout readout = {.tokens = WantedBy(task->job)};
  if (generate != nullptr && !generate->shaping) {
    readout.draw = {generate->temperature, HashPair(generate->seed, count)};
  }
  packing.AddReadout(page, readout);
  planned_.readers.push_back(task);
}

void Scheduler::PackSurvey(const std::shared_ptr<Task>& task, Packing& packing) {
  const Context& context = task->job.context;
  const std::span rest = std::span(std::get<Survey>(task->job.task).tokens).subspan(task->surveyed);
  const int count = std::min(packing.budget, static_cast<int>(rest.size()));
  if (count == 0) return;
  Stretch stretch = {{rest.begin(), rest.begin() + count},
                     task->lease->Pages(),
                     static_cast<int>(context.position()) + task->surveyed};
  AppendSlice(task->lease->extra_pages(), 0, task->surveyed + count, 0, stretch.context);
  packing.Add(std::move(stretch), static_cast<int>(context.size()));
  packing.budget -= count;
  planned_.surveyors.emplace_back(task, count);
}

bool Scheduler::Unwanted() const {
  return std::ranges::all_of(lanes_, [](const Lane& lane) {
    return std::ranges::all_of(
        lane, [](const Queue& queue) { return queue.running.empty() || queue.mailbox->closed(); });
  });
}

void Scheduler::Launch(StepFuture result) {
  forest_.EndStep(true);
  for (int readout = 0; const auto& reader : planned_.readers) {
    const std::shared_ptr<Task> task = reader.lock();
    ++task->awaited;
    task->readout = readout++;
  }
  for (const auto& [task, _] : planned_.surveyors) ++task.lock()->awaited;
  for (const auto& task : planned_.prefilled) ++task.lock()->awaited;
  planned_.result = std::move(result);
  launched_.push_back(std::exchange(planned_, {}));
}

void Scheduler::Abandon() {
  forest_.EndStep(false);
  for (const auto& [task, before] : planned_.steered) task.lock()->packed = before;
  planned_ = {};
}

void Scheduler::Fail(const std::exception_ptr& failure) {
  Abandon();
  launched_.clear();
  for (const Lane& lane : lanes_) {
    for (const Queue& queue : lane) {
      if (!queue.running.empty()) queue.mailbox->Fail(failure);
    }
  }
}

bool Scheduler::UsesDisk(const Job& job) const {
  const Prefill* prefill = std::get_if<Prefill>(&job.task);
  return disk_ != nullptr && prefill != nullptr && prefill->on_disk;
}

}  // namespace spanwise
