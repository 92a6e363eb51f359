// A call is started, waits for its prompt's context, and then has its jobs. Handlers only note what
// has happened and add jobs, so nothing here recurses.
#include "span/run/executor.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "engine/runner.h"
#include "span/decoding/constrained.h"
#include "span/decoding/json_schema.h"
#include "span/decoding/label_trie.h"
#include "span/remote/spread.h"
#include "span/run/arrangement.h"
#include "span/run/prefills.h"
#include "span/run/progress.h"
#include "span/run/stops.h"

namespace spanwise {
namespace {

using Call = SpanPlan::Call;
using Kind = SpanNode::Kind;

// Several times what an engine decodes at once.
constexpr size_t kMostStartedCalls = 256;
// A parent reads its children's tokens this many at a time, so that their pages are contiguous.
constexpr size_t kAheadTokens = 16;
// A prompt is laid out again once its children have changed once for each so many of its tokens.
constexpr int64_t kTokensForChange = 4096;
// The spans of this many rows to come are held, so that the cache drops others first.
constexpr size_t kHeldRows = 16;

struct Prompt {
  // While it is being made, with the calls that wait for it.
  std::unique_ptr<Arrangement> arrangement;
  std::vector<size_t> waiting;
  std::optional<Context> context;
  // What has been computed ahead.
  std::vector<Context> ahead;
  int64_t ahead_tokens = 0;
  int64_t changes = 0;
  // Calls that are not yet done with it.
  size_t users = 0;
  int64_t load = 0;
  bool is_started = false;
};

struct Row {
  Row(size_t number, const SpanPlan& plan)
      : index(number), progress(plan), prompts(plan.calls.size()) {
    for (const Call& call : plan.calls) ++prompts[call.prompt].users;
  }

  const size_t index;
  Progress progress;
  std::vector<Prompt> prompts;
  std::string error;
};

// A call of a row.
struct Task {
  std::shared_ptr<Row> row;
  size_t index;

  const SpanPlan& plan() const { return row->progress.plan(); }
  const Call& call() const { return plan().calls[index]; }
  Prompt& prompt() const { return row->prompts[call().prompt]; }
  bool operator<(const Task& other) const {
    return std::pair(row->index, index) < std::pair(other.row->index, other.index);
  }
};

class Execution {
 public:
  Execution(Cast& cast, std::span<const SpanPlan* const> plans, const std::shared_ptr<Tally>& tally,
            const ExecutionHooks& hooks)
      : cast_(cast),
        plans_(plans),
        hooks_(hooks),
        pages_(cast.Load(*tally, hooks.poll)),
        dispatcher_(tally, hooks.poll) {}

  void Run() {
    while (true) {
      StartCalls();
      for (const Task& task : std::exchange(stale_, {})) PrefillAhead(task);
      for (const auto& row : std::exchange(finished_, {}))
        hooks_.on_result(row->index, row->progress.TakeResult());
      if (dispatcher_.idle()) return;
      dispatcher_.Turn();
    }
  }

 private:
  bool On(Rewrite rewrite) const { return cast_.settings().rewrites.Has(rewrite); }
  Engine& EngineOf(const Task& task) { return *cast_.Of(task.call(), hooks_.poll).engine; }

  Layout LayOut(const Task& task) {
    return cast_.Of(task.call(), hooks_.poll)
        .typesetter.Prompt(task.call().input.children, task.row->progress.answers(),
                           !task.call().is(Kind::kMonad));
  }

  // An Error from `action` is the call's. The other calls of its row then end with no work.
  template <class Action>
  void Attempt(const Task& task, const Action& action) {
    try {
      if (task.row->error.empty()) return action();
    } catch (const Error& cause) {
      task.row->error = FailureOf(task.plan(), task.call(), cause.what());
      hooks_.on_result(task.row->index, {.error = task.row->error});
    }
    Finish(task, {});
  }

  void OpenRow() {
    const auto row = std::make_shared<Row>(opened_, *plans_[opened_]);
    for (const size_t call : row->progress.Begin()) ready_.insert({row, call});
    ++opened_;
    if (!held_.empty()) {
      opening_holds_ = std::move(held_.front());
      held_.pop_front();
    }
    while (On(Rewrite::kOrderRows) && held_.size() < kHeldRows &&
           opened_ + held_.size() < plans_.size()) {
      held_.push_back(HoldKnown(cast_, *plans_[opened_ + held_.size()], pages_, nullptr));
    }
  }

  // Prompts with spans take several jobs, between which other prompts could evict them. So those
  // that are under way take about half of the pages at most.
  void StartCalls() {
    while (started_ < kMostStartedCalls && (load_ < pages_ / 2 || started_ == 0)) {
      if (ready_.empty() && opened_ == plans_.size()) return;
      if (ready_.empty()) OpenRow();
      if (ready_.empty()) continue;
      hooks_.poll();
      const Task task = ready_.extract(ready_.begin()).value();
      ++started_;
      Attempt(task, [&] { Start(task); });
    }
  }

  void Start(const Task& task) {
    if (task.call().is(Kind::kVote))
      return Finish(task, task.row->progress.CountVotes(task.call()));
    if (task.call().is(Kind::kMonad)) return Warm(task);
    NoteChange(task);
    Prompt& prompt = task.prompt();
    if (!std::exchange(prompt.is_started, true)) Arrange(task);
    if (prompt.context) return Ask(task);
    prompt.waiting.push_back(task.index);
  }

  void Arrange(const Task& task) {
    Engine& engine = EngineOf(task);
    Prompt& prompt = task.prompt();
    Layout layout = LayOut(task);
    const bool shares =
        On(Rewrite::kSharePrefixes) && (On(Rewrite::kShareSamples) || !task.call().samples());
    const Context root = shares ? cast_.RootOf(engine) : engine.runner().forest().PrivateRoot();
    if (engine.settings().kv_disk > 0 && shares) {
      for (const KnownPart& part : KnownParts(layout, root)) {
        if (part.lasts) AddPrefill(dispatcher_, engine, part);
      }
    }
    if (layout.parts.size() > 1) load_ += prompt.load = layout.Tokens();
    prompt.arrangement = std::make_unique<Arrangement>(
        std::move(layout), root, cast_.settings().plus_attention, engine.config().context_length);
    GoOnArranging(task);
  }

  void GoOnArranging(const Task& task) {
    Prompt& prompt = task.prompt();
    if (std::optional<Job> survey = prompt.arrangement->Advance()) {
      return dispatcher_.Add(EngineOf(task), std::move(*survey),
                             [this, task](const Outcome& outcome) { OnSurvey(task, outcome); });
    }
    prompt.context = prompt.arrangement->context();
    prompt.arrangement.reset();
    DropAhead(prompt);
  }

  void OnSurvey(const Task& first, const Outcome& outcome) {
    Prompt& prompt = first.prompt();
    prompt.arrangement->Take(outcome.attention);
    bool goes_on = true;
    for (const size_t index : std::exchange(prompt.waiting, {})) {
      const Task task = {first.row, index};
      Attempt(task, [&] {
        if (std::exchange(goes_on, false)) GoOnArranging(task);
        if (prompt.context) return Ask(task);
        prompt.waiting.push_back(index);
      });
    }
  }

  void Ask(const Task& task) {
    if (!task.call().generates()) return Choose(task);
    task.call().node->options.schema.empty() ? Sample(task) : FillSchema(task);
  }

  void Sample(const Task& task) {
    const SpanOptions& options = task.call().node->options;
    const Tokenizer& tokenizer = EngineOf(task).tokenizer();
    const bool is_shown = hooks_.on_text && task.call().depth == 0;
    Job job = {.context = task.prompt().context.value(),
               .task = Generate{.max_tokens = options.max_tokens,
                                .temperature = options.temperature,
                                .seed = task.call().stream,
                                .stream = is_shown || !Readers(task).empty(),
                                .stops = StopTest(tokenizer, options.stop)},
               .is_inner = task.call().depth > 0};
    auto handler = [this, task, is_shown, &tokenizer, &options, settler = Settler(options.stop),
                    news = std::string(), tokens = size_t{0}](const Outcome& outcome) mutable {
      if (!outcome.partial) {
        return Finish(task, {Settled(tokenizer.Decode(outcome.tokens), options.stop, true),
                             outcome.finish_reason});
      }
      news += settler.Add(tokenizer.Bytes(outcome.tokens[0]));
      ++tokens;
      // What is read now is computed beside the token after next.
      const bool is_due =
          tokens % kAheadTokens == 0 || std::cmp_greater_equal(tokens + 3, options.max_tokens);
      if (is_shown || is_due) task.row->progress.AddText(task.index, std::exchange(news, {}));
      if (is_due) NoteChange(task);
      Show(*task.row);
    };
    dispatcher_.Add(EngineOf(task), std::move(job), std::move(handler));
  }

  // The tokens that the model's context has left after the prompt.
  int RoomAfter(const Task& task) {
    return static_cast<int>(EngineOf(task).config().context_length -
                            task.prompt().context.value().position());
  }

  void AddSteered(const Task& task, Steer steer, Dispatcher::Handler handler) {
    dispatcher_.Add(EngineOf(task),
                    {0, task.prompt().context.value(), std::move(steer), task.call().depth > 0},
                    std::move(handler));
  }

  void FillSchema(const Task& task) {
    const SpanOptions& options = task.call().node->options;
    std::shared_ptr<const Language>& language = schemas_[options.schema];
    if (!language) language = CompileJsonSchema(options.schema);
    const int most = std::clamp(RoomAfter(task), 0, options.max_tokens);
    const Constraint constraint = {language, most, options.temperature, task.call().stream,
                                   On(Rewrite::kDraftAhead)};
    AddSteered(task, Constrain(EngineOf(task).tokenizer(), constraint),
               [this, task, most](const Outcome& outcome) {
                 Attempt(task, [&] {
                   if (outcome.finish_reason == FinishReason::kLength)
                     throw Error(Unfinished(most));
                   Finish(task, {outcome.text});
                 });
               });
  }

  void Choose(const Task& task) {
    const std::vector<std::string>& labels = task.call().node->labels;
    const auto trie = std::make_shared<LabelTrie>(EngineOf(task), labels);
    if (trie->depth() > RoomAfter(task) && RoomAfter(task) >= 0)
      throw Error("its prompt leaves the model no room for its labels");
    AddSteered(task, LabelTrie::Reading(trie, true), [this, task, &labels](const Outcome& outcome) {
      const LabelTrie::Choice choice = LabelTrie::ChoiceIn(outcome.text);
      SpanGeneration generation = {labels[choice.label]};
      for (size_t i = 0; i < labels.size(); ++i)
        generation.probabilities.emplace_back(labels[i], choice.probabilities[i]);
      Finish(task, std::move(generation));
    });
  }

  // Without a message of its own, a monad is there for the calls inside it.
  void Warm(const Task& task) {
    if (!task.call().input.Has(Term::Kind::kText)) return Finish(task, {});
    const std::vector<KnownPart> parts = KnownParts(LayOut(task), cast_.RootOf(EngineOf(task)));
    const auto left = std::make_shared<size_t>(parts.size());
    for (const KnownPart& part : parts) {
      AddPrefill(dispatcher_, EngineOf(task), part, [this, task, left](const Outcome& /*outcome*/) {
        if (--*left == 0) Finish(task, {});
      });
    }
  }

  // The calls that read this one's answer as it grows.
  static std::vector<size_t> Readers(const Task& task) {
    std::vector<size_t> readers;
    for (const size_t step : task.plan().steps[task.call().step].next) {
      const std::optional<size_t> call = task.plan().steps[step].call;
      if (call && task.plan().calls[*call].prefills_ahead) readers.push_back(*call);
    }
    return readers;
  }

  void NoteChange(const Task& task) {
    for (const size_t reader : Readers(task)) {
      Prompt& prompt = task.row->prompts[reader];
      if (++prompt.changes * kTokensForChange >= prompt.ahead_tokens)
        stale_.insert({task.row, reader});
    }
  }

  void PrefillAhead(const Task& task) {
    Prompt& prompt = task.prompt();
    if (prompt.is_started || !task.row->error.empty() || ahead_tokens_ > pages_ / 2) return;
    prompt.changes = 0;
    try {
      const Layout layout = LayOut(task);
      ahead_tokens_ += layout.Tokens() - std::exchange(prompt.ahead_tokens, layout.Tokens());
      if (ahead_tokens_ > pages_ / 2) return;
      std::vector<Context> ahead;
      for (const KnownPart& part : KnownParts(layout, cast_.RootOf(EngineOf(task)))) {
        if (prompt.ahead.empty() || prompt.ahead[ahead.size()].size() != part.context.size()) {
          AddPrefill(dispatcher_, EngineOf(task), part);
        }
        ahead.push_back(part.context);
      }
      prompt.ahead = std::move(ahead);
    } catch (const Error&) {
      // The prompt has grown too long. Its call will say so when it starts.
      prompt.changes = std::numeric_limits<int>::min();
    }
  }

  void DropAhead(Prompt& prompt) {
    prompt.ahead.clear();
    ahead_tokens_ -= std::exchange(prompt.ahead_tokens, 0);
  }

  void Show(Row& row) {
    if (!hooks_.on_text || !row.error.empty()) return;
    row.progress.ShowNewText(std::bind_front(hooks_.on_text, row.index));
  }

  void Finish(const Task& task, SpanGeneration generation) {
    Row& row = *task.row;
    for (const size_t call : row.progress.Finish(task.index, std::move(generation)))
      ready_.insert({task.row, call});
    --started_;
    if (Prompt& prompt = task.prompt(); --prompt.users == 0) {
      prompt.context.reset();
      DropAhead(prompt);
      load_ -= prompt.load;
    }
    NoteChange(task);
    Show(row);
    if (row.progress.done() && row.error.empty()) finished_.push_back(task.row);
  }

  Cast& cast_;
  const std::span<const SpanPlan* const> plans_;
  const ExecutionHooks& hooks_;
  const int64_t pages_;
  Dispatcher dispatcher_;
  size_t opened_ = 0;
  // For the row that was opened last, and for each of the next.
  std::vector<Context> opening_holds_;
  std::deque<std::vector<Context>> held_;
  std::set<Task> ready_;
  std::vector<std::shared_ptr<Row>> finished_;
  // Calls whose input has grown since it was last computed ahead.
  std::set<Task> stale_;
  std::map<std::string_view, std::shared_ptr<const Language>> schemas_;
  size_t started_ = 0;
  // The tokens of the prompts with spans that are under way, and of those that are computed ahead.
  int64_t load_ = 0;
  int64_t ahead_tokens_ = 0;
};

}  // namespace

void Execute(Cast& cast, std::span<const SpanPlan* const> plans,
             const std::shared_ptr<Tally>& tally, const ExecutionHooks& hooks) {
  if (cast.fleet() != nullptr) return Spread(cast, plans, tally, hooks);
  Execution(cast, plans, tally, hooks).Run();
}

}  // namespace spanwise
