// A call goes out once its input is known, with its sampler's seed, so that it gives the same
// answer on any server and can be sent again if one dies.
#include "span/remote/spread.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "engine/courier.h"
#include "span/remote/affinity.h"
#include "span/remote/wire.h"
#include "span/run/progress.h"

namespace spanwise {
namespace {

using Call = SpanPlan::Call;
using Kind = SpanNode::Kind;
using Parts = std::vector<Whereabouts::Part>;

// The start of a prompt is remembered in blocks of this many tokens.
constexpr size_t kBlockTokens = 32;
// A request ends with the call that takes it past this many.
constexpr int64_t kRequestTokens = 500'000;

uint64_t HashOf(std::span<const Token> tokens, uint64_t seed) {
  return HashBytes(std::as_bytes(tokens), seed);
}

// What a server can keep of a prompt for another.
Parts PartsOf(const Layout& layout) {
  Parts parts;
  uint64_t key = 0;
  for (std::span rest(layout.parts[0].tokens); rest.size() >= kBlockTokens;
       rest = rest.subspan(kBlockTokens)) {
    parts.push_back({key = HashOf(rest.first(kBlockTokens), key), kBlockTokens});
  }
  for (const Layout::Part& part : layout.parts) {
    for (const Layout& span : part.spans)
      parts.push_back({HashOf(span.parts[0].tokens, span.Tokens()), span.Tokens()});
  }
  return parts;
}

Json Written(const Term& term, std::span<const AnswerText> answers) {
  if (term.kind == Term::Kind::kAnswer)
    return Written({.kind = Term::Kind::kText, .text = answers[term.call].text}, {});
  Json children = Json::array();
  for (const Term& child : term.children) children.push_back(Written(child, answers));
  return Json::array({term.kind, term.role, term.text, std::move(children)});
}

struct Row {
  Row(size_t number, const SpanPlan& plan) : index(number), progress(plan) {}

  const size_t index;
  Progress progress;
  bool has_failed = false;
};

// A call of a row.
struct Task {
  std::shared_ptr<Row> row;
  size_t index = 0;
  // On its server: the tokens that it is expected to take, and the bytes of its text so far.
  int64_t load = 0;
  size_t bytes = 0;
  // Its text is not the one that an earlier server had begun.
  bool differs = false;

  const Call& call() const { return row->progress.plan().calls[index]; }
  bool operator<(const Task& other) const {
    return std::pair(row->index, index) < std::pair(other.row->index, other.index);
  }
};

class Spreading {
 public:
  Spreading(Cast& cast, std::span<const SpanPlan* const> plans, std::shared_ptr<Tally> tally,
            const ExecutionHooks& hooks)
      : cast_(cast),
        plans_(plans),
        tally_(std::move(tally)),
        hooks_(hooks),
        fleet_(*cast.fleet()),
        loads_(fleet_.urls().size()),
        parcels_(loads_.size()),
        // Twice what the servers decode at once.
        most_sent_(loads_.size() * std::max(128, fleet_.model().step_tokens / 4)),
        courier_(fleet_, tally_, hooks.poll) {}

  void Run() {
    while (!ready_.empty() || opened_ < plans_.size() || !courier_.idle()) {
      // Calls go out many at a time, so that they take few connections.
      if (sent_ <= most_sent_ * 3 / 4) StartCalls();
      if (!ready_.empty() || !courier_.idle()) courier_.Turn();
    }
  }

 private:
  // The calls of one request. Each is taken out as it is answered.
  struct Parcel {
    std::vector<std::optional<Task>> tasks;
    std::vector<WireCall> calls;
    int64_t tokens = 0;
    uint64_t affinity = 0;
  };

  void StartCalls() {
    std::vector<size_t> available;
    while (sent_ < most_sent_ && (!ready_.empty() || opened_ < plans_.size())) {
      hooks_.poll();
      if (ready_.empty()) {
        const auto row = std::make_shared<Row>(opened_, *plans_[opened_]);
        ++opened_;
        for (const size_t call : row->progress.Begin()) ready_.insert({row, call});
        continue;
      }
      if (available.empty()) available = courier_.Available();
      if (available.empty()) break;
      Start(std::move(ready_.extract(ready_.begin()).value()), available);
    }
    for (size_t server = 0; server < parcels_.size(); ++server) Send(server);
  }

  void Start(Task task, const std::vector<size_t>& available) {
    const Call& call = task.call();
    Progress& progress = task.row->progress;
    if (task.row->has_failed) return;
    if (call.is(Kind::kVote)) return Finish(task, progress.CountVotes(call));
    if (call.is(Kind::kMonad) && !call.input.Has(Term::Kind::kText)) return Finish(task, {});
    const auto& [engine, typesetter] = cast_.Of(call, hooks_.poll);
    Layout layout;
    try {
      layout = typesetter.Prompt(call.input.children, progress.answers(), !call.is(Kind::kMonad));
    } catch (const Error& cause) {
      return Fail(task, cause.what());
    }
    const size_t server = Place(task, layout, *engine->fleet(), available);
    const SpanOptions& options = call.node->options;
    const ServedModel& model = engine->fleet()->model();
    Parcel& parcel = parcels_[server];
    if (parcel.calls.empty()) parcel.affinity = AffinityOf(call);
    parcel.calls.push_back({model.name, model.identity,
                            call.generates() ? Kind::kGenerate : call.node->kind,
                            Written(call.input, progress.answers()), options.max_tokens,
                            options.temperature, options.stop, options.schema, call.node->labels,
                            call.stream, hooks_.on_text && call.depth == 0});
    parcel.tasks.emplace_back(std::move(task));
    ++sent_;
    parcel.tokens += layout.Tokens() + std::ssize(options.schema) + std::ssize(call.node->labels);
    if (parcel.tokens > kRequestTokens || parcel.calls.size() == kMostWireCalls) Send(server);
  }

  // Where it would end soonest, and among equals where its key prefers. A server that is much
  // busier than that one must have a third more of the prompt, so that a little in common, such as
  // a system message, does not draw all calls to a few.
  size_t Place(Task& task, const Layout& layout, Fleet& fleet,
               const std::vector<size_t>& available) {
    const Parts parts = PartsOf(layout);
    const int64_t tokens = layout.Tokens();
    const auto missing = [&](size_t server) {
      return tokens - fleet.whereabouts().CachedTokens(server, parts);
    };
    std::vector<size_t> ranked = RankServers(AffinityOf(task.call()), fleet.urls());
    std::erase_if(ranked,
                  [&](size_t server) { return !std::ranges::binary_search(available, server); });
    const int64_t busy = fleet.whereabouts().LatestCalls(ranked[0]) * 3 / 2;
    const size_t best = std::ranges::min(ranked, {}, [&](size_t server) {
      const bool is_busy = fleet.whereabouts().LatestCalls(server) > busy;
      return loads_[server] + missing(server) + (is_busy ? tokens / 3 : 0);
    });
    task.load =
        missing(best) + (task.call().generates() ? task.call().node->options.max_tokens : 0);
    loads_[best] += task.load;
    fleet.whereabouts().NoteSent(best, parts, fleet.model().pages);
    return best;
  }

  void Send(size_t server) {
    if (parcels_[server].calls.empty()) return;
    const auto parcel = std::make_shared<Parcel>(std::exchange(parcels_[server], {}));
    const auto take_out = [this, server](std::optional<Task>& sent) {
      Task task = std::exchange(sent, std::nullopt).value();
      loads_[server] -= task.load;
      --sent_;
      return task;
    };
    const auto on_line = [this, parcel, take_out](const Json& line) {
      if (!line.contains("call")) return;
      std::optional<Task>& task = parcel->tasks.at(line["call"]);
      if (line.contains("text")) return Grow(task.value(), line["text"]);
      if (line.contains("cause")) return Fail(take_out(task), line["cause"].get<std::string>());
      TakeAnswer(take_out(task), ResultFromJson(line.at("result").get<std::string>()));
    };
    const auto on_end = [this, parcel, take_out](bool /*is_done*/) {
      for (std::optional<Task>& task : parcel->tasks) {
        if (!task) continue;
        const Task undone = take_out(task);
        ready_.insert({undone.row, undone.index});
      }
    };
    const bool is_urgent = plans_.size() == 1 && plans_[0]->calls.size() <= kMostUrgentCalls;
    courier_.Send({.server = server,
                   .route = "calls",
                   .body = {{"calls", std::exchange(parcel->calls, {})},
                            {"is_urgent", is_urgent},
                            {"plus_attention", cast_.settings().plus_attention},
                            {"rewrites", cast_.settings().rewrites.disabled.to_ullong()}},
                   .affinity = parcel->affinity,
                   .on_line = on_line,
                   .on_end = on_end});
  }

  void Grow(Task& task, const std::string& piece) {
    tally_->NoteAnswer();
    if (task.differs) return;
    // A call that is sent again repeats what has been shown.
    const std::string_view shown = task.row->progress.answers()[task.index].text;
    const std::string_view repeated = shown.substr(task.bytes, piece.size());
    task.bytes += piece.size();
    task.differs = !piece.starts_with(repeated);
    if (task.differs) return;
    task.row->progress.AddText(task.index, std::string_view(piece).substr(repeated.size()));
    Show(*task.row);
  }

  void TakeAnswer(const Task& task, SpanResult result) {
    if (task.call().is(Kind::kMonad)) return Finish(task, {});
    tally_->AddServedCall();
    if (task.call().depth == 0) tally_->NoteAnswer();
    SpanGeneration& generation = result.generations.at(0);
    if (!generation.text.starts_with(task.row->progress.answers()[task.index].text))
      return Fail(task, "its server died while it was streamed, and another gave another text");
    Finish(task, std::move(generation));
  }

  void Show(Row& row) {
    if (hooks_.on_text && !row.has_failed)
      row.progress.ShowNewText(std::bind_front(hooks_.on_text, row.index));
  }

  void Finish(const Task& task, SpanGeneration generation) {
    Row& row = *task.row;
    if (row.has_failed) return;
    for (const size_t call : row.progress.Finish(task.index, std::move(generation)))
      ready_.insert({task.row, call});
    Show(row);
    if (row.progress.done()) hooks_.on_result(row.index, row.progress.TakeResult());
  }

  void Fail(const Task& task, std::string_view cause) {
    if (std::exchange(task.row->has_failed, true)) return;
    hooks_.on_result(task.row->index,
                     {.error = FailureOf(task.row->progress.plan(), task.call(), cause)});
  }

  Cast& cast_;
  const std::span<const SpanPlan* const> plans_;
  const std::shared_ptr<Tally> tally_;
  const ExecutionHooks& hooks_;
  Fleet& fleet_;
  // For each server: the tokens that its calls are expected to take, and those not yet sent.
  std::vector<int64_t> loads_;
  std::vector<Parcel> parcels_;
  const size_t most_sent_;
  size_t sent_ = 0;
  size_t opened_ = 0;
  std::set<Task> ready_;
  Courier courier_;
};

}  // namespace

void Spread(Cast& cast, std::span<const SpanPlan* const> plans, const std::shared_ptr<Tally>& tally,
            const ExecutionHooks& hooks) {
  Spreading(cast, plans, tally, hooks).Run();
}

}  // namespace spanwise
