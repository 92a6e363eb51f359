#include "span/executor.h"

#include <algorithm>
#include <deque>
#include <random>
#include <span>

#include "base/error.h"
#include "engine/job_group.h"
#include "span/plan.h"

namespace spanwise {
namespace {

using Call = SpanPlan::Call;
using PartKind = PromptPart::Kind;

// Ready calls wait, as indexes only, while the engine holds this many jobs or prompt tokens.
constexpr size_t kMostPendingJobs = 1024;
constexpr int64_t kMostPendingTokens = 4'000'000;

// Under 2^53, so that it survives every reader of JSON.
uint64_t DrawSeed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>(0, (uint64_t{1} << 53) - 1)(device);
}

template <class... Parts>
[[noreturn]] void Fail(const Call& call, const Parts&... cause) {
  throw Error("Cannot run the query's g number ", call.number, ": ", cause..., ".");
}

// Turns the input of a call into a context.
class Prompts {
 public:
  // Tokenizes the messages, and throws for a call that is too long whatever answers it reads.
  Prompts(const Engine& engine, const SpanPlan& plan, const Poll& poll)
      : engine_(engine),
        plan_(plan),
        start_with_system_(engine.chat().Start(true).tokens),
        start_without_system_(engine.chat().Start(false).tokens),
        cue_(engine.chat().Cue().tokens),
        opening_(start_with_system_),
        messages_(plan.messages.size()),
        answers_(plan.calls.size()) {
    const std::vector<Token> empty_system = engine.chat().Turn(Role::kSystem, "").tokens;
    opening_.insert(opening_.end(), empty_system.begin(), empty_system.end());
    for (const Call& call : plan.calls) {
      Tokenize(call, call.input, poll);
      CheckLength(call);
    }
  }

  void SetAnswer(size_t call, std::string_view text) {
    answers_[call] = engine_.chat().Turn(Role::kAssistant, text).tokens;
  }

  // Needs the weights loaded, and the answers that the call reads.
  Context Build(const Call& call) const {
    CheckLength(call);
    const Context opening = engine_.Root().Extend(opening_);
    return Append(engine_.Root().Extend(Start(call)), call.input.children, opening).Extend(cue_);
  }

 private:
  void Tokenize(const Call& call, const PromptPart& part, const Poll& poll) {
    for (const PromptPart& child : part.children) Tokenize(call, child, poll);
    if (part.kind != PartKind::kMessage || !messages_[part.index].empty()) return;
    poll();
    const SpanNode& message = *plan_.messages[part.index];
    const int64_t least = std::ssize(message.text) / engine_.tokenizer().longest_token();
    if (least > engine_.config().context_length) FailTooLong(call, "at least ", least);
    messages_[part.index] = engine_.chat().Turn(message.role, message.text).tokens;
  }

  bool OpensWithSystem(const PromptPart& part) const {
    if (part.kind == PartKind::kMessage) return plan_.messages[part.index]->role == Role::kSystem;
    if (part.kind == PartKind::kOrdered) return OpensWithSystem(part.children.front());
    return std::ranges::any_of(part.children,
                               [&](const PromptPart& span) { return OpensWithSystem(span); });
  }

  const std::vector<Token>& Start(const Call& call) const {
    return OpensWithSystem(call.input) ? start_with_system_ : start_without_system_;
  }

  // Of a message or an answer.
  const std::vector<Token>& Turn(const PromptPart& part) const {
    return part.kind == PartKind::kMessage ? messages_[part.index] : answers_[part.index];
  }

  struct Reach {
    // The last position that a span takes where it is encoded, behind the opening.
    int64_t farthest = 0;
    bool lacks_answers = false;
  };

  // How many positions `part` takes. Spans stand side by side, so a plus takes its longest's.
  int64_t Positions(const PromptPart& part, Reach& reach) const {
    if (part.children.empty()) {
      if (Turn(part).empty()) reach.lacks_answers = true;
      return std::ssize(Turn(part));
    }
    int64_t total = 0;
    for (const PromptPart& child : part.children) {
      const int64_t length = Positions(child, reach);
      total = part.kind == PartKind::kOrdered ? total + length : std::max(total, length);
    }
    if (part.kind == PartKind::kIndependent) {
      reach.farthest = std::max(reach.farthest, std::ssize(opening_) + total);
    }
    return total;
  }

  void CheckLength(const Call& call) const {
    Reach reach;
    const int64_t prompt =
        std::ssize(Start(call)) + Positions(call.input, reach) + std::ssize(cue_);
    const int64_t length = std::max(prompt, reach.farthest);
    if (length > engine_.config().context_length) {
      FailTooLong(call, reach.lacks_answers ? "at least " : "", length);
    }
  }

  [[noreturn]] void FailTooLong(const Call& call, std::string_view bound, int64_t tokens) const {
    Fail(call, "its prompt has ", bound, FormatCount(tokens), " tokens and ",
         engine_.settings().model, " takes ", FormatCount(engine_.config().context_length));
  }

  // `context`, followed by `parts`. Turns that follow one another are added as one run of tokens.
  Context Append(Context context, std::span<const PromptPart> parts, const Context& opening) const {
    std::vector<Token> run;
    const auto flush = [&] {
      if (!run.empty()) context = context.Extend(run);
      run.clear();
    };
    for (const PromptPart& part : parts) {
      if (part.kind != PartKind::kIndependent) {
        run.insert(run.end(), Turn(part).begin(), Turn(part).end());
        continue;
      }
      flush();
      std::vector<Context> spans;
      spans.reserve(part.children.size());
      for (const PromptPart& span : part.children) {
        const bool is_turn = span.children.empty();
        spans.push_back(is_turn ? opening.Extend(Turn(span))
                                : Append(opening, span.children, opening));
      }
      context = context.Combine(opening, spans);
    }
    flush();
    return context;
  }

  const Engine& engine_;
  const SpanPlan& plan_;
  const std::vector<Token> start_with_system_;
  const std::vector<Token> start_without_system_;
  const std::vector<Token> cue_;
  // What every span is encoded behind: a chat's start and an empty system turn. It takes the
  // attention that models give to first tokens, and is the same in every query.
  std::vector<Token> opening_;
  // Whole turns, so empty only while they are not known.
  std::vector<std::vector<Token>> messages_;
  std::vector<std::vector<Token>> answers_;
};

// Gives the engine each call once the steps before it are done.
class Execution {
 public:
  Execution(Engine& engine, const SpanPlan& plan, const std::shared_ptr<Tally>& tally,
            const Poll& poll)
      : engine_(engine),
        plan_(plan),
        poll_(poll),
        prompts_(engine, plan, poll),
        group_(engine, tally, poll),
        prompt_sizes_(plan.calls.size()) {
    for (const SpanPlan::Step& step : plan.steps) waits_for_.push_back(step.waits_for);
  }

  std::vector<SpanGeneration> Run() {
    std::vector<SpanGeneration> generations(plan_.calls.size());
    Finish(0);
    for (size_t done = 0; done < generations.size(); ++done) {
      SubmitReady();
      const Outcome outcome = group_.Next();
      const Call& call = plan_.calls[outcome.tag];
      generations[outcome.tag] = {.text = engine_.tokenizer().Decode(outcome.tokens),
                                  .finish_reason = outcome.finish_reason,
                                  .seed = call.seed,
                                  .depth = call.depth};
      if (call.depth > 0) prompts_.SetAnswer(outcome.tag, generations[outcome.tag].text);
      pending_tokens_ -= prompt_sizes_[outcome.tag];
      Finish(call.step);
    }
    return generations;
  }

 private:
  void Finish(size_t step) {
    std::vector<size_t> done = {step};
    for (size_t i = 0; i < done.size(); ++i) {
      for (const size_t next : plan_.steps[done[i]].next) {
        if (--waits_for_[next] > 0) continue;
        if (const std::optional<size_t> call = plan_.steps[next].call) {
          ready_.push_back(*call);
        } else {
          done.push_back(next);
        }
      }
    }
  }

  void SubmitReady() {
    std::vector<Job> jobs;
    while (!ready_.empty() && group_.pending() + jobs.size() < kMostPendingJobs &&
           pending_tokens_ < kMostPendingTokens) {
      poll_();
      jobs.push_back(MakeJob(ready_.front()));
      prompt_sizes_[ready_.front()] = jobs.back().context.size();
      pending_tokens_ += jobs.back().context.size();
      ready_.pop_front();
    }
    if (!jobs.empty()) group_.Submit(std::move(jobs));
  }

  Job MakeJob(size_t index) const {
    const Call& call = plan_.calls[index];
    Job job{.tag = index,
            .context = prompts_.Build(call),
            .task = Generate{.max_tokens = call.node->options.max_tokens,
                             .temperature = call.node->options.temperature,
                             .seed = call.stream}};
    try {
      group_.Check(job);
    } catch (const Error& error) {
      Fail(call, error.what());
    }
    return job;
  }

  const Engine& engine_;
  const SpanPlan& plan_;
  const Poll& poll_;
  // Made before the group, which loads the weights.
  Prompts prompts_;
  JobGroup group_;
  // For each step, how many before it are not done.
  std::vector<size_t> waits_for_;
  std::deque<size_t> ready_;
  std::vector<int64_t> prompt_sizes_;
  int64_t pending_tokens_ = 0;
};

}  // namespace

SpanResult RunSpanQuery(Engine& engine, const SpanNode& query, const std::shared_ptr<Tally>& tally,
                        const Poll& poll) {
  CheckSpanQuery(query);
  const SpanPlan plan = PlanSpanQuery(query, DrawSeed());
  for (const Call& call : plan.calls) {
    const std::string& model = call.node->options.model;
    if (!model.empty() && model != engine.settings().model) {
      Fail(call, "it asks for the model ", Excerpt(model), " and the model in use is ",
           engine.settings().model, ". Leave the option out, or set the model to match");
    }
  }

  SpanResult result{.generations = Execution(engine, plan, tally, poll).Run()};
  std::string_view separator;
  for (const SpanGeneration& generation : result.generations) {
    if (generation.depth > 0) continue;
    result.text.append(separator).append(generation.text);
    separator = "\n\n";
  }
  return result;
}

}  // namespace spanwise
