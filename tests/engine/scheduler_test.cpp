#include "engine/scheduler.h"

#include "backend/sampler.h"
#include "support/testing.h"
#include "support/trivial_model.h"

namespace spanwise {
namespace {

constexpr int kVocabulary = 3;
constexpr Token kEnd = 2;

std::vector<float> LogitsOf(uint64_t kv) {
  std::vector<float> logits = {float(kv & 0xFFFF), float(kv >> 16 & 0xFFFF)};
  logits.push_back(float(kv >> 32 & 0x7FFF));
  return logits;
}

Outcome PlainOutcome(PlainContext context, const decltype(Job::task)& task) {
  if (std::holds_alternative<Read>(task)) return {.logits = LogitsOf(context.tokens.back().kv)};
  Outcome outcome = {.finish_reason = FinishReason::kLength};
  while (std::ssize(outcome.tokens) < std::get<Generate>(task).max_tokens) {
    const std::vector<float> logits = LogitsOf(context.tokens.back().kv);
    const auto best = static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
    if (best == kEnd) return {.tokens = outcome.tokens, .finish_reason = FinishReason::kStop};
    outcome.tokens.push_back(best);
    context.Extend({&best, 1});
  }
  return outcome;
}

// A scheduler with the trivial model behind it.
struct Bench {
  Bench(int pages, int step_tokens, int spare_pages = 0)
      : forest(std::make_shared<Forest>(pages, 1000)),
        scheduler(*forest, cost, {step_tokens, 1000, {kEnd}, spare_pages}),
        model(pages) {}

  // Returns the step's tokens.
  int RunStep() {
    if (abandons) {
      scheduler.Plan();
      scheduler.Abandon();
    }
    const Step step = scheduler.Plan();
    std::vector<Token> tokens = step.batch.tokens;
    for (Token& token : tokens) token = token < 0 ? last.readings.at(~token).drawn : token;
    std::vector<uint64_t> last_kvs;
    for (std::span rest(tokens); const Chunk& chunk : step.batch.chunks) {
      last_kvs.push_back(model.Run(rest.first(chunk.rows), chunk.context, chunk.position));
      rest = rest.subspan(chunk.rows);
    }
    last = {};
    for (const Readout& readout : step.batch.readouts) {
      const std::vector<float> logits =
          LogitsOf(last_kvs.at(step.batch.read_chunks.at(readout.row)));
      last.readings.push_back({logits, Sample(logits, 0, 0)});
    }
    scheduler.Launch([result = last] { return result; });
    idle = step.idle;
    while (scheduler.launched() > (idle ? 0 : ahead)) scheduler.Commit();
    forest->Audit();
    return static_cast<int>(step.batch.tokens.size());
  }

  std::vector<int> RunAll() {
    std::vector<int> sizes;
    do {
      if (const int size = RunStep()) sizes.push_back(size);
    } while (!idle);
    return sizes;
  }

  Context Run(Token token, int count) const {
    return forest->Root().Extend(std::vector(count, token));
  }

  std::shared_ptr<Forest> forest;
  const CostModel cost{{1, 8, 8, 1, 1, 8, kVocabulary}, {{1, 1, 1}}};
  Scheduler scheduler;
  TrivialModel model;
  // How many steps stay launched while the next is planned.
  size_t ahead = 0;
  // Whether each step is first planned in vain.
  bool abandons = false;
  StepResult last;
  bool idle = true;
  std::shared_ptr<Mailbox> mailbox = std::make_shared<Mailbox>(std::make_shared<Tally>());
  std::shared_ptr<Mailbox> urgent = std::make_shared<Mailbox>(std::make_shared<Tally>(0, true));
};

TEST(Scheduler, RandomJobsGetThePlainAnswersInAnyStepSizeAndMemory) {
  for (const auto& [pages, step_tokens, ahead] : {std::array{100, 1, 0},
                                                  {100, 7, 0},
                                                  {130, 64, 0},
                                                  {9000, 512, 0},
                                                  {100, 1, 1},
                                                  {100, 7, 1},
                                                  {130, 64, 1},
                                                  {9000, 512, 1}}) {
    Bench bench(pages, step_tokens);
    bench.ahead = ahead;
    RandomContexts random(bench.forest->Root(), step_tokens);
    std::vector<Twins> held;
    std::vector<Outcome> expected;
    for (size_t tag = 0; tag < 400; ++tag) {
      const Twins prompt = random.Next(held);
      Job job = {tag, prompt.context, Read{}};
      const auto shaping = random.Below(3) == 0 ? std::make_shared<Shaping>() : nullptr;
      if (random.Below(2) == 0)
        job.task = Generate{.max_tokens = 1 + random.Below(9), .shaping = shaping};
      expected.push_back(PlainOutcome(prompt.plain, job.task));
      bench.scheduler.Add(job, random.Below(4) == 0 ? bench.urgent : bench.mailbox);
      bench.abandons = step_tokens > 1 && random.Below(5) == 0;
      held.push_back(prompt);
      if (held.size() > 5) held.erase(held.begin() + random.Below(5));
      if (random.Below(3) == 0) {
        ASSERT_LE(bench.RunStep(), step_tokens);
      }
    }
    bench.RunAll();
    for (size_t i = 0; i < expected.size(); ++i) {
      const Outcome outcome =
          (bench.urgent->Wait({}) ? bench.urgent : bench.mailbox)->Take().value();
      ASSERT_EQ(outcome.logits, expected[outcome.tag].logits);
      ASSERT_EQ(outcome.tokens, expected[outcome.tag].tokens);
      ASSERT_EQ(outcome.finish_reason, expected[outcome.tag].finish_reason);
    }
    held.clear();
    EXPECT_EQ(bench.forest->Audit().held, 0);
  }
}

// Grows a random tree in its slots, and checks each reading against the plain model.
class TreePilot final : public Pilot {
 public:
  static constexpr int kSlots = 30;

  TreePilot(const PlainContext& prompt, uint32_t seed) : random_(seed), ends_{{prompt}} {}

  std::vector<Move> Next(std::span<const std::vector<float>> logits) override {
    EXPECT_TRUE(std::ranges::equal(logits, std::exchange(expected_, {})));
    std::vector<Move> moves;
    for (int count = 1 + int(random_() % 3); count > 0 && used_ + 4 <= kSlots; --count) {
      End end = ends_[random_() % ends_.size()];
      Move move = {end.path, used_,
                   std::vector<Token>(random_() % 4 + (end.path.empty() ? 0 : 1), used_)};
      end.plain.Extend(move.tokens);
      if (!move.tokens.empty()) end.path.push_back({used_, int(move.tokens.size())});
      used_ += int(move.tokens.size());
      expected_.push_back(LogitsOf(end.plain.tokens.back().kv));
      ends_.push_back(std::move(end));
      moves.push_back(std::move(move));
    }
    return moves;
  }
  Outcome Result() const override { return {.text = "done"}; }

 private:
  struct End {
    PlainContext plain;
    std::vector<Extent> path;
  };

  std::mt19937 random_;
  std::vector<End> ends_;
  std::vector<std::vector<float>> expected_;
  int used_ = 0;
};

TEST(Scheduler, APilotReadsThePlainLogitsInAnyStepSize) {
  for (const auto& [step_tokens, ahead] :
       {std::pair{1, 0}, {5, 0}, {200, 0}, {1, 1}, {5, 1}, {200, 1}}) {
    Bench bench(200, step_tokens);
    bench.ahead = ahead;
    bench.abandons = step_tokens > 1;
    RandomContexts random(bench.forest->Root(), step_tokens);
    for (uint32_t seed = 0; seed < 40; ++seed) {
      const Twins prompt = random.Next({});
      const Steer steer = {std::make_shared<TreePilot>(prompt.plain, seed), TreePilot::kSlots};
      bench.scheduler.Add({0, prompt.context, steer}, bench.mailbox);
    }
    bench.RunAll();
    for (int job = 0; job < 40; ++job) ASSERT_EQ(bench.mailbox->Take().value().text, "done");
    EXPECT_EQ(bench.mailbox->tally().Snapshot().model_calls, 40);
  }
}

TEST(Scheduler, UrgentAndBulkJobsEachHaveTheirOwnStreams) {
  Bench bench(5000, 2000);
  for (Token prompt = 0; prompt < 600; ++prompt) {
    bench.scheduler.Add({0, bench.Run(prompt, 1), Read{}},
                        prompt % 2 == 0 ? bench.urgent : bench.mailbox);
  }
  EXPECT_EQ(std::ranges::max(bench.RunAll()), 2 * Scheduler::kMostStreams);
  EXPECT_EQ(bench.mailbox->tally().Snapshot().model_calls, 300);
}

TEST(Scheduler, AParentAndItsChildrenShareAStep) {
  Bench bench(1000, 100);
  for (Token question = 1; question <= 30; ++question) {
    bench.scheduler.Add({0, bench.Run(0, 70).Extend(std::vector(2, question)), Read{}},
                        bench.mailbox);
  }
  EXPECT_EQ(bench.RunAll(), (std::vector{100, 30}));
  const Stats stats = bench.mailbox->tally().Snapshot();
  EXPECT_EQ(stats.requested_tokens, 30 * 72);
  EXPECT_EQ(stats.fresh_tokens, 130);
  EXPECT_EQ(stats.regret_tokens, 0);
}

TEST(Scheduler, DecodingGoesOnBesideALongPrompt) {
  Bench bench(1000, 10);
  bench.scheduler.Add({0, bench.Run(0, 10), Generate{.max_tokens = 4, .ignore_end = true}},
                      bench.mailbox);
  bench.scheduler.Add({1, bench.Run(1, 40), Read{}}, bench.mailbox);
  for (int step = 0; step < 4; ++step) EXPECT_EQ(bench.RunStep(), 10);
  EXPECT_EQ(bench.mailbox->Take().value().tokens.size(), 4);
  EXPECT_EQ(bench.RunAll(), (std::vector{10, 40 - 3 * 9 - 10}));
}

TEST(Scheduler, AnUrgentJobGoesFirstAndBulkWorkGoesOnInSmallSteps) {
  Bench bench(5000, 80);
  bench.scheduler.Add({0, bench.Run(0, 1000), Read{}}, bench.mailbox);
  bench.scheduler.Add({0, bench.Run(1, 1000), Read{}}, bench.mailbox);
  EXPECT_TRUE(bench.scheduler.Plan().yields);
  bench.scheduler.Abandon();
  bench.scheduler.Add({0, bench.Run(2, 30), Generate{.max_tokens = 3, .ignore_end = true}},
                      bench.urgent);
  for (const int tokens : {30, 11, 11}) EXPECT_EQ(bench.RunStep(), tokens);
  EXPECT_EQ(bench.urgent->Take().value().tokens.size(), 3);
  const std::vector<int> sizes = bench.RunAll();
  EXPECT_EQ(std::ranges::find(sizes, 80) - sizes.begin(), 127);
  EXPECT_EQ(bench.mailbox->tally().Snapshot().fresh_tokens, 2000);
}

TEST(Scheduler, UrgentPromptsLeaveBulkWorkAPartOfEveryOtherStep) {
  Bench bench(5000, 80);
  bench.scheduler.Add({0, bench.Run(0, 900), Read{}}, bench.mailbox);
  bench.scheduler.Add({0, bench.Run(1, 900), Read{}}, bench.urgent);
  for (int step = 0; step < 10; ++step) EXPECT_EQ(bench.RunStep(), 80);
  EXPECT_EQ(bench.mailbox->tally().Snapshot().fresh_tokens, 5 * 10);
}

TEST(Scheduler, ChatsFindRoomBesideABulkJobAndLeaveItsHeldPages) {
  Bench bench(200, 64, 25);
  const Context document = bench.Run(0, 100);
  const Generate long_answer = {.max_tokens = 30, .ignore_end = true};
  for (int i = 0; i < 6; ++i) bench.scheduler.Add({0, document, long_answer}, bench.mailbox);
  for (int step = 0; step < 3; ++step) bench.RunStep();
  EXPECT_EQ(bench.scheduler.running(), 2);
  for (int i = 0; i < 9; ++i) bench.scheduler.Add({0, bench.Run(1 + i, 25), Read{}}, bench.urgent);
  bench.RunStep();
  EXPECT_TRUE(bench.urgent->Take().has_value());
  bench.RunAll();
  EXPECT_EQ(bench.urgent->tally().Snapshot().model_calls, 9);
  EXPECT_EQ(document.Missing(), 0);
  EXPECT_LE(bench.mailbox->tally().Snapshot().fresh_tokens, 100 + 5);
}

TEST(Scheduler, AShortChatGoesBeforeLongUrgentPrompts) {
  Bench bench(5000, 80);
  const auto long_ones = std::make_shared<Mailbox>(std::make_shared<Tally>(0, true));
  for (Token i = 0; i < 8; ++i) bench.scheduler.Add({0, bench.Run(i, 300), Read{}}, long_ones);
  bench.RunStep();
  bench.scheduler.Add({0, bench.Run(9, 30), Read{}}, bench.urgent);
  EXPECT_EQ(bench.RunStep(), 80);
  EXPECT_TRUE(bench.urgent->Take().has_value());
}

TEST(Scheduler, ShortChatsDoNotPassALongOneForEver) {
  Bench bench(5000, 80);
  bench.scheduler.Add({0, bench.Run(0, 400), Read{}}, bench.urgent);
  for (Token step = 1; step < 30; ++step) {
    bench.scheduler.Add({0, bench.Run(step, 80), Read{}},
                        std::make_shared<Mailbox>(std::make_shared<Tally>(0, true)));
    bench.RunStep();
  }
  EXPECT_TRUE(bench.urgent->Take().has_value());
}

TEST(Scheduler, BulkJobsTakeTurnsAtStepsAndAtPages) {
  for (const int pages : {5000, 100}) {
    Bench bench(pages, 80);
    const Generate answer = {.max_tokens = 3, .ignore_end = true};
    for (Token i = 0; i < 50; ++i)
      bench.scheduler.Add({0, bench.Run(i, 40), answer}, bench.mailbox);
    for (int step = 0; step < 2; ++step) bench.RunStep();
    const auto other = std::make_shared<Mailbox>(std::make_shared<Tally>());
    bench.scheduler.Add({0, bench.Run(99, 40), Read{}}, other);
    for (int step = 0; step < 6; ++step) bench.RunStep();
    EXPECT_TRUE(other->Take().has_value()) << pages;
  }
}

TEST(Scheduler, ChatsThatWantAllThePagesDoNotStopABulkJob) {
  Bench bench(100, 80);
  const Generate answer = {.max_tokens = 30, .ignore_end = true};
  for (Token i = 0; i < 50; ++i) bench.scheduler.Add({0, bench.Run(i, 15), answer}, bench.urgent);
  bench.scheduler.Add({0, bench.Run(99, 40), Read{}}, bench.mailbox);
  for (int step = 0; step < 110; ++step) bench.RunStep();
  EXPECT_TRUE(bench.mailbox->Take().has_value());
  EXPECT_GT(bench.scheduler.waiting(), 30);
}

TEST(Scheduler, PlanningAheadLeavesNoStepWithoutTheNextToken) {
  Bench bench(1000, 10);
  bench.ahead = 1;
  bench.scheduler.Add({0, bench.Run(0, 10), Generate{.max_tokens = 4, .ignore_end = true}},
                      bench.mailbox);
  for (const int tokens : {10, 1, 1, 1, 0}) EXPECT_EQ(bench.RunStep(), tokens);
  EXPECT_EQ(bench.mailbox->Take().value().tokens.size(), 4);
}

TEST(Scheduler, AWideStepDrawsForManyJobsAndKeepsAllLogitsForFew) {
  using Task = decltype(Job::task);
  for (const auto& [task, readouts] :
       {std::pair{Task(Generate{1}), 200}, {Read{{1}}, 200}, {Read{}, 64}}) {
    Bench bench(1000, 8192);
    for (int i = 0; i < 200; ++i) bench.scheduler.Add({0, bench.Run(0, 3), task}, bench.mailbox);
    EXPECT_EQ(bench.scheduler.Plan().batch.readouts.size(), readouts);
    bench.scheduler.Abandon();
  }
}

TEST(Scheduler, RecomputingAfterEvictionIsRegret) {
  Bench bench(50, 100);
  for (const Token document : {0, 1, 0}) {
    bench.scheduler.Add({0, bench.Run(document, 40), Read{}}, bench.mailbox);
  }
  bench.RunAll();
  EXPECT_EQ(bench.mailbox->tally().Snapshot().regret_tokens, 40);
}

TEST(Scheduler, CancellingStopsTheWorkAndFreesItsPages) {
  Bench bench(1000, 10);
  for (const Token token : {0, 1}) {
    bench.scheduler.Add({0, bench.Run(token, 100), Generate{}}, bench.mailbox);
  }
  EXPECT_EQ(bench.RunStep(), 10);
  bench.mailbox->Close();
  EXPECT_EQ(bench.RunStep(), 0);
  EXPECT_EQ(bench.forest->Audit().held, 0);
}

TEST(Scheduler, LogitsThatAreNotFiniteAreAnErrorAndNoAnswer) {
  Bench bench(10, 10);
  bench.scheduler.Add({0, bench.Run(0, 3), Read{}}, bench.mailbox);
  bench.scheduler.Plan();
  bench.scheduler.Launch([] { return StepResult{{{.is_finite = false}}}; });
  bench.scheduler.Commit();
  EXPECT_TRUE(FailsWith([&] { bench.mailbox->Wait({}); }, "not finite"));
}

}  // namespace
}  // namespace spanwise
