#include "span/judge.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "span/decoding/constrained.h"

namespace spanwise {
namespace {

constexpr size_t kMostRememberedTokens = 1 << 20;
constexpr char kWhole = 'w';
constexpr char kCut = 'c';
constexpr char kFailed = 'f';

Digest TimedFingerprint(Engine& engine, const Judge::Setup& setup) {
  if (setup.store == nullptr) return {};
  const Stopwatch watch;
  const Digest fingerprint = engine.Fingerprint(setup.poll);
  setup.tally->AddLoad(watch.Seconds());
  return fingerprint;
}

// A text depends on them, and a score does not.
Digest WithEndTokens(const Digest& fingerprint, const Engine& engine) {
  return DigestOf(
      ListOf(engine.config().end_tokens, [](Token token) { return std::to_string(token); }),
      fingerprint);
}

std::unique_ptr<Caller> CallerFor(Engine& engine, const Judge::Setup& setup) {
  const auto poll = [&setup] {
    if (setup.store) setup.store->FlushIfDue();
    setup.poll();
  };
  return (engine.fleet() != nullptr ? NewRemoteCaller : NewLocalCaller)(
      engine, {setup.tally, setup.rewrites.Has(Rewrite::kSharePrefixes), poll});
}

Digest TextKey(const Digest& head, uint64_t key) { return DigestOf(Digest{key}, head); }

RowFailure FailureOf(const Question& question, std::string cause) {
  const Wording whole = Word(question);
  const std::string_view text = whole.plain && !whole.tail.empty() ? whole.tail : whole.document;
  return {std::string(Shorten(text, 200)), std::move(cause)};
}

void Report(const Judge::Batch& batch, const RowFailure& failure) {
  if (!batch.failed)
    throw Error("Cannot read ", Excerpt(failure.document), ": ", failure.cause, ".");
  batch.failed(failure);
}

}  // namespace

Judge::Judge(Engine& engine, Setup setup)
    : engine_(engine),
      setup_(std::move(setup)),
      pages_(engine.Pages(setup_.poll)),
      fingerprint_(TimedFingerprint(engine, setup_)),
      known_(engine.answers(), setup_.store, fingerprint_, *setup_.tally),
      known_texts_(setup_.store, WithEndTokens(fingerprint_, engine), *setup_.tally),
      next_random_(RandomBits()),
      caller_(CallerFor(engine, setup_)) {}

uint64_t Judge::KeyOf(const Digest& tail, const Asking& asking) {
  return asking.task ? DigestOf(tail, asking.identity).low : tail.low;
}

Judge::Frame& Judge::FrameOf(const Wording& wording) {
  const auto [entry, is_new] = frames_.try_emplace(
      DigestOf(wording.after,
               DigestOf(wording.before, {wording.plain ? 1U : 0U, wording.quoted ? 1U : 0U})));
  if (!is_new) return entry->second;
  const Piece opening = HeadOf(engine_, {.plain = wording.plain,
                                         .before = wording.before,
                                         .after = wording.after,
                                         .quoted = wording.quoted});
  remembered_tokens_ += opening.tokens.size();
  return entry->second = {DigestOf(opening.text, DigestOf(TailOf(engine_, "").text)),
                          wording.before.empty() ? 0 : opening.tokens.size()};
}

void Judge::Advance(Cursor& cursor, Wording next) {
  const Wording last = std::exchange(cursor.wording, std::move(next));
  const Wording& wording = cursor.wording;
  const bool is_framed_alike = cursor.frame != nullptr && wording.plain == last.plain &&
                               wording.before == last.before && wording.after == last.after &&
                               wording.quoted == last.quoted;
  if (!is_framed_alike) cursor.frame = &FrameOf(wording);
  if (!is_framed_alike || wording.document != last.document)
    cursor.head = DigestOf(wording.document, cursor.frame->key);
}

// Its tokens are there once ReadHeads has been called.
const Judge::Head& Judge::HeadFor(const Wording& wording, const Frame& frame, const Digest& key,
                                  Unread& unread) {
  Head& head = heads_[key];
  if (head.tokens.empty() && unread.seen.insert(&head).second) {
    head = {key, frame.key, frame.brief_tokens};
    unread.heads.push_back(&head);
    unread.wordings.push_back(wording);
  }
  return head;
}

void Judge::ReadHeads(const Unread& unread) {
  for (size_t i = 0; Tokens & tokens : HeadsOf(engine_, unread.wordings, setup_.poll)) {
    remembered_tokens_ += tokens.size();
    unread.heads[i++]->tokens = std::move(tokens);
  }
}

const Judge::Tokens& Judge::TailFor(const std::string& tail, uint64_t key) {
  Tokens& tokens = tails_[key];
  if (tokens.empty()) {
    setup_.poll();
    tokens = TailOf(engine_, tail).tokens;
    remembered_tokens_ += tokens.size();
  }
  return tokens;
}

// Truncates only what is too long, which the tokens at hand usually tell.
Wording Judge::Fit(const Question& question) {
  Wording whole = Word(question);
  const Frame& frame = FrameOf(whole);
  Unread unread;
  const Head& head = HeadFor(whole, frame, DigestOf(whole.document, frame.key), unread);
  ReadHeads(unread);
  const auto tokens =
      std::ssize(head.tokens) + std::ssize(TailFor(whole.tail, DigestOf(whole.tail).low));
  if (tokens + AskingOf(question).room <= engine_.config().context_length) return whole;
  return Word(Truncate(engine_, question, setup_.poll));
}

bool Judge::Fits(int64_t tokens, const Asking& asking) const {
  return tokens + asking.room <= engine_.config().context_length && tokens + asking.pages <= pages_;
}

std::optional<std::string> Judge::WhyNot(const Call& call, const Asking& asking) const {
  const int64_t tokens = std::ssize(call.head->tokens) + std::ssize(*call.tail);
  if (Fits(tokens, asking)) return std::nullopt;
  const int limit = engine_.config().context_length;
  const bool fits_model = tokens + asking.room <= limit;
  const int answer = fits_model ? asking.pages : asking.room;
  return Concatenate("its prompt has ", FormatCount(tokens), " tokens",
                     answer > 0 ? ", its answer can take " + FormatCount(answer) + "," : "",
                     " and ",
                     fits_model ? "kv_memory has room for " : engine_.settings().model + " takes ",
                     FormatCount(fits_model ? pages_ : limit));
}

void Judge::DropTooLong(const Batch& batch, std::vector<Call>& calls) {
  std::erase_if(calls, [&](const Call& call) {
    const Question& question = batch.questions[call.asker];
    std::optional<std::string> cause = WhyNot(call, AskingOf(question));
    if (!cause) return false;
    RowFailure failure = FailureOf(question, std::move(*cause));
    failure.can_be_cut = !Word(question).plain && engine_.config().context_length <= pages_;
    Report(batch, failure);
    return true;
  });
}

bool Judge::PrepareCaller() {
  if (is_prepared_) return false;
  // Another model may have taken memory since the estimate.
  pages_ = caller_->Prepare();
  return is_prepared_ = true;
}

// Fills in the answers that are known, and returns the calls that the others need.
std::vector<Judge::Call> Judge::FindCalls(const Batch& batch, const Desk& desk) {
  const bool merge = setup_.rewrites.Has(Rewrite::kMergeCalls);
  std::vector<Call> calls;
  Unread unread;
  Cursor cursor;
  for (size_t i = 0; i < batch.questions.size(); ++i) {
    const Question& question = batch.questions[i];
    Advance(cursor, batch.truncate ? Fit(question) : Word(question));
    const auto& [wording, frame, head] = cursor;
    const Asking& asking = AskingOf(question);
    const Digest tail = DigestOf(wording.tail);
    const uint64_t key = asking.is_random ? next_random_++ : KeyOf(tail, asking);
    if (merge && !asking.is_random && desk.recall(i, head, key)) continue;
    calls.push_back({&HeadFor(wording, *frame, head, unread), &TailFor(wording.tail, tail.low), key,
                     i, wording.document});
  }
  ReadHeads(unread);
  DropTooLong(batch, calls);
  if (!calls.empty() && PrepareCaller()) DropTooLong(batch, calls);
  if (batch.answered) batch.answered(batch.questions.size() - calls.size());

  std::ranges::sort(calls, [](const Call& a, const Call& b) {
    const bool is_same_prompt = a.head == b.head && (a.tail == b.tail || *a.tail == *b.tail);
    return is_same_prompt ? a.key < b.key : ComesBefore(a, b);
  });
  return calls;
}

void Judge::Ask(std::span<const Call> calls, const Batch& batch, const Desk& desk) {
  // Equal calls are neighbours, and the first is asked for all.
  const bool merge = setup_.rewrites.Has(Rewrite::kMergeCalls);
  std::vector<Caller::Call> asked;
  std::vector<size_t> firsts;
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    if (merge && i > 0 && calls[i - 1].head == call.head && calls[i - 1].key == call.key) continue;
    const Asking& asking = AskingOf(batch.questions[call.asker]);
    asked.push_back(
        {call.head, call.tail, &asking, call.document, asking.is_random ? call.key : asking.seed});
    firsts.push_back(i);
  }
  firsts.push_back(calls.size());
  caller_->Run(asked, batch.visit, [&](size_t index, const Caller::Reply& reply) {
    const auto equals = calls.subspan(firsts[index], firsts[index + 1] - firsts[index]);
    desk.take(equals, reply);
    if (batch.answered) batch.answered(equals.size());
  });
}

void Judge::BoundTokens() {
  if (remembered_tokens_ <= kMostRememberedTokens) return;
  frames_.clear();
  heads_.clear();
  tails_.clear();
  remembered_tokens_ = 0;
  caller_->Forget();
}

std::optional<Caller::Reply> Judge::Peek(const Digest& head, uint64_t key, const Asking& asking) {
  if (!asking.task) {
    const std::optional<double> score = known_.Peek(head, key);
    return score ? std::optional(Caller::Reply{*score}) : std::nullopt;
  }
  const std::optional<std::string> text = known_texts_.Peek(TextKey(head, key));
  if (!text) return std::nullopt;
  return Caller::Reply{0, text->substr(1), !text->starts_with(kWhole)};
}

std::string Judge::Keep(const Call& call, const Asking& asking, const Caller::Reply& reply) {
  if (!asking.task) {
    known_.Add(call.head->key, {call.key, reply.score});
    return {};
  }
  const Digest key = TextKey(call.head->key, call.key);
  if (reply.is_cut && asking.must_end) {
    const int room =
        engine_.config().context_length - int(call.head->tokens.size() + call.tail->size());
    return known_texts_.Remember(key, kFailed + Unfinished(std::min(asking.pages, room)));
  }
  std::string answer = (reply.is_cut ? kCut : kWhole) + reply.text;
  if (!asking.is_random) known_texts_.Add(key, answer);
  return answer;
}

void Judge::Run(const Batch& batch, const Desk& desk) {
  BoundTokens();
  if (const std::vector<Call> calls = FindCalls(batch, desk); !calls.empty())
    Ask(calls, batch, desk);
  if (setup_.store) setup_.store->FlushIfDue();
}

std::vector<std::optional<double>> Judge::Score(const Batch& batch) {
  std::vector<std::optional<double>> scores(batch.questions.size());
  const auto recall = [&](size_t asker, const Digest& head, uint64_t key) {
    return (scores[asker] = known_.Find(head, key)).has_value();
  };
  const auto take = [&](std::span<const Call> equals, const Caller::Reply& reply) {
    Keep(equals[0], AskingOf(batch.questions[equals[0].asker]), reply);
    for (const Call& equal : equals) scores[equal.asker] = reply.score;
  };
  Run(batch, {recall, take});
  return scores;
}

std::vector<std::optional<std::string>> Judge::Answer(const Batch& batch) {
  // Each opens with kWhole, kCut, or before its cause kFailed.
  std::vector<std::optional<std::string>> answers(batch.questions.size());
  const auto recall = [&](size_t asker, const Digest& head, uint64_t key) {
    const std::string* known = known_texts_.Find(TextKey(head, key));
    if (known != nullptr) answers[asker] = *known;
    return known != nullptr;
  };
  const auto take = [&](std::span<const Call> equals, const Caller::Reply& reply) {
    const std::string answer = Keep(equals[0], AskingOf(batch.questions[equals[0].asker]), reply);
    for (const Call& equal : equals) answers[equal.asker] = answer;
  };
  Run(batch, {recall, take});
  for (size_t i = 0; i < answers.size(); ++i) {
    if (!answers[i]) continue;
    if (answers[i]->starts_with(kFailed)) {
      RowFailure failure = FailureOf(batch.questions[i], answers[i]->substr(1));
      failure.was_read = true;
      Report(batch, failure);
      answers[i].reset();
      continue;
    }
    if (answers[i]->starts_with(kCut) && batch.cut) {
      batch.cut(
          FailureOf(batch.questions[i],
                    "its answer was cut at max_tokens, or at the end of the model's context"));
    }
    answers[i]->erase(0, 1);
  }
  return answers;
}

}  // namespace spanwise
