#include "span/caller.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "engine/job_group.h"
#include "engine/runner.h"
#include "span/decoding/label_trie.h"
#include "span/wording.h"

namespace spanwise {
namespace {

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

}  // namespace

// Enough that later questions, which go to the survivors only, still fill steps.
int64_t GroupTokens(const Engine& engine, int pages) {
  return engine.servers() * std::min(int64_t{pages} * 3 / 4,
                                     int64_t{32} * std::max(engine.settings().step_tokens, 512));
}

void Visit::MoveOn() {
  if (!held_.empty()) leaving_ = std::exchange(held_, {});
  held_tokens_ = 0;
  round_.reset();
}

std::optional<double> Caller::Reply::NumberFor(const Asking& asking) const {
  if (!asking.task) return score;
  if (asking.form.kind != AnswerForm::Kind::kLabel || is_cut) return std::nullopt;
  return LabelTrie::ChoiceIn(text).label;
}

Caller::Call Caller::Parts::CallOf(const Routine& routine, const RoutineCall& call) const {
  const Routine::Prompt& prompt = routine.prompts[call.prompt];
  const int64_t head = routine.rows[call.row].heads[prompt.head];
  return {heads[head], tails[prompt.tail], askings[prompt.form], documents[head], prompt.seed};
}

class LocalCaller final : public Caller {
 public:
  LocalCaller(Engine& engine, Setup setup) : engine_(engine), setup_(std::move(setup)) {}

  int Prepare() override {
    setup_.tally->AddLoad(engine_.Load(setup_.poll));
    root_ = engine_.Root(setup_.tenant);
    opening_ = root_->Extend(HeadOf(engine_, {}).tokens);
    return pages_ = engine_.Pages(setup_.poll);
  }

  void Run(std::span<const Call> calls, Visit* visit, const Take& take) override {
    JobGroup group(engine_, setup_.tally, setup_.poll);
    std::optional<Context> head;
    const auto job = [&](size_t index) {
      const Call& call = calls[index];
      const Head* before = index > 0 ? calls[index - 1].head : nullptr;
      if (!setup_.shares_prefixes) {
        head = engine_.runner().forest().PrivateRoot().Extend(call.head->tokens);
      } else if (before != call.head) {
        head = root_.value().Extend(call.head->tokens);
        HoldBrief(*call.head, *head);
      }
      Job made = {index, head->Extend(*call.tail), TaskOf(call)};
      if (setup_.shares_prefixes && visit != nullptr) Hold(*visit, call, before, made.context);
      return made;
    };
    const auto give = [&](Outcome outcome) {
      const Asking& asking = *calls[outcome.tag].asking;
      if (!asking.task) return take(outcome.tag, {ProbabilityOfYes(outcome.logits)});
      take(outcome.tag, {0, asking.text(outcome), outcome.finish_reason == FinishReason::kLength});
    };

    // Enough jobs to fill two steps, even if each has only a few tokens of its own.
    const size_t window = std::max(engine_.settings().step_tokens, 64);
    try {
      for (size_t next = 0; next < calls.size() || group.pending() > 0; give(group.Next())) {
        if (next == calls.size() || group.pending() > window / 2) continue;
        std::vector<Job> jobs;
        while (next < calls.size() && jobs.size() < window / 2) jobs.push_back(job(next++));
        if (visit != nullptr) visit->leaving_.clear();
        group.Submit(engine_, std::move(jobs));
      }
    } catch (...) {
      while (std::optional<Outcome> outcome = group.TryNext()) give(std::move(*outcome));
      throw;
    }
  }

  bool Follow(const Routine& routine, const Parts& parts, Visit* visit,
              const TakeFollowed& take) override {
    using Number = std::optional<double>;
    std::map<std::tuple<const void*, const void*, const void*>, Number> known;
    const auto ask = [&](std::span<const RoutineCall> wanted) {
      std::vector<const Number*> places;
      std::vector<std::tuple<Call, RoutineCall, Number*>> unknown;
      for (const RoutineCall& one : wanted) {
        const Call call = parts.CallOf(routine, one);
        const auto [entry, is_new] = known.try_emplace({call.head, call.tail, call.asking});
        places.push_back(&entry->second);
        if (is_new) unknown.emplace_back(call, one, &entry->second);
      }
      std::ranges::sort(unknown, ComesBefore<Call>, [](const auto& all) { return get<0>(all); });
      std::vector<Call> calls;
      calls.reserve(unknown.size());
      for (const auto& all : unknown) calls.push_back(get<0>(all));
      Run(calls, visit, [&](size_t index, Reply reply) {
        const auto& [call, one, place] = unknown[index];
        *place = reply.NumberFor(*call.asking);
        take(one, std::move(reply));
      });
      std::vector<Number> answers;
      answers.reserve(places.size());
      for (const Number* place : places) answers.push_back(*place);
      return answers;
    };
    spanwise::Follow(routine, ask, setup_.poll);
    return true;
  }

  void Forget() override {
    briefs_.clear();
    brief_tokens_ = 0;
  }

 private:
  JobTask TaskOf(const Call& call) {
    if (!call.asking->task) {
      if (yes_or_no_.tokens.empty()) yes_or_no_ = {AnswerTokens(engine_)};
      return yes_or_no_;
    }
    const auto prompt = static_cast<int>(call.head->tokens.size() + call.tail->size());
    const uint64_t own = HashBytes(std::as_bytes(std::span(*call.tail)), call.head->key.low);
    const uint64_t seed = call.asking->form.temperature == 0 ? 0 : HashPair(own, call.seed);
    return call.asking->task(call.document, engine_.config().context_length - prompt, seed);
  }

  int Holders() const { return setup_.holders != nullptr ? std::max<int>(*setup_.holders, 1) : 1; }

  void Hold(Visit& visit, const Call& call, const Head* before, const Context& prompt) const {
    // Two models may lay a document out alike.
    const Digest key = {call.head->key.low ^ reinterpret_cast<uintptr_t>(this),
                        call.head->key.high};
    if (const auto known = visit.held_.find(key); known != visit.held_.end()) {
      known->second = prompt;
      return;
    }
    const std::vector<Token>& head = call.head->tokens;
    const auto own = before ? std::ranges::mismatch(head, before->tokens).in1 : head.begin();
    visit.held_tokens_ += (head.end() - own) + std::ssize(*call.tail);
    const int64_t most =
        std::min<int64_t>((pages_ - pages_ / 8) / Holders(), 2 * GroupTokens(engine_, pages_));
    if (visit.held_tokens_ <= most || visit.held_.empty()) visit.held_.emplace(key, prompt);
  }

  // Other stages' prompts come between two batches that open with it.
  void HoldBrief(const Head& head, const Context& context) {
    if (head.brief_tokens == 0) return;
    if (!briefs_.contains(head.frame)) {
      if (brief_tokens_ + head.brief_tokens > size_t(pages_) / 4 / Holders()) return;
      brief_tokens_ += head.brief_tokens;
    }
    briefs_.insert_or_assign(head.frame, context);
  }

  Engine& engine_;
  const Setup setup_;
  int pages_ = 0;
  std::optional<Context> root_;
  // What all prompts open with.
  std::optional<Context> opening_;
  Read yes_or_no_;
  // For each frame that has a brief, the latest head in it.
  std::unordered_map<Digest, Context, Digest::Hash> briefs_;
  size_t brief_tokens_ = 0;
};

std::unique_ptr<Caller> NewLocalCaller(Engine& engine, Caller::Setup setup) {
  return std::make_unique<LocalCaller>(engine, std::move(setup));
}

}  // namespace spanwise
