// Questions about documents, in bulk.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/hash.h"
#include "base/poll.h"
#include "engine/engine.h"
#include "engine/known_texts.h"
#include "engine/tally.h"
#include "span/caller.h"
#include "span/wording.h"

namespace spanwise {

// A row that cannot be answered.
struct RowFailure {
  std::string document;  // Its beginning.
  std::string cause;     // A clause.
  bool can_be_cut = false;
  // Whether it is the answer that is too long, and not the prompt.
  bool was_read = false;
};

// Puts one query's questions to one model. It is a prepared span query, the same for every row: a
// head that holds the document, then a tail, then what is asked. For one thread at a time.
class Judge {
 public:
  struct Setup {
    std::shared_ptr<Tally> tally = std::make_shared<Tally>();
    // If there is one, it must outlive the judge.
    AnswerStore* store = nullptr;
    Rewrites rewrites;
    Poll poll = NeverStop;
  };
  struct Batch {
    std::span<const Question> questions;
    // Whether a question that is too long for the model has its longest values cut.
    bool truncate = false;
    // Called for each question that cannot be answered: before any is asked, or if its answer is
    // too long, after all are. It may throw.
    std::function<void(const RowFailure&)> failed;
    // Called as questions are answered, with their number.
    std::function<void(size_t)> answered;
    Visit* visit = nullptr;
    // Called for each text that max_tokens has ended.
    std::function<void(const RowFailure&)> cut;
  };

  // The weights are loaded once a question needs them.
  Judge(Engine& engine, Setup setup);

  // For each question, the probability that its answer is yes, given that it is yes or no. Equal
  // questions are asked once. With no `failed`, one that cannot be answered is an Error. Answers
  // that arrived before an exception are kept.
  std::vector<std::optional<double>> Score(const Batch& batch);

  // The same, for questions whose answers are texts. Samples with no seed are each asked.
  std::vector<std::optional<std::string>> Answer(const Batch& batch);

 private:
  friend class RoutineDraft;
  using Tokens = std::vector<Token>;
  // What the chat layout and a wording put around a document.
  struct Frame {
    Digest key;
    // Its tokens, if it has a brief.
    size_t brief_tokens = 0;
  };
  using Head = Caller::Head;
  // The latest of some wordings, whose neighbours mostly have one head.
  struct Cursor {
    Wording wording;
    const Frame* frame = nullptr;
    Digest head;
  };
  // Heads that have no tokens yet.
  struct Unread {
    std::unordered_set<const Head*> seen;
    std::vector<Head*> heads;
    std::vector<Wording> wordings;
  };
  struct Call {
    const Head* head;
    const Tokens* tail;
    // Of the tail and of what is asked.
    uint64_t key;
    size_t asker = 0;
    std::string_view document;
  };
  // What differs between scores and texts.
  struct Desk {
    // Fills in the answer to a question if it is known, and returns whether it is.
    std::function<bool(size_t asker, const Digest& head, uint64_t key)> recall;
    // The calls are equal.
    std::function<void(std::span<const Call>, const Caller::Reply&)> take;
  };

  static uint64_t KeyOf(const Digest& tail, const Asking& asking);
  Frame& FrameOf(const Wording& wording);
  void Advance(Cursor& cursor, Wording next);
  const Head& HeadFor(const Wording& wording, const Frame& frame, const Digest& key,
                      Unread& unread);
  void ReadHeads(const Unread& unread);
  const Tokens& TailFor(const std::string& tail, uint64_t key);
  Wording Fit(const Question& question);
  bool Fits(int64_t tokens, const Asking& asking) const;
  std::optional<std::string> WhyNot(const Call& call, const Asking& asking) const;
  void DropTooLong(const Batch& batch, std::vector<Call>& calls);
  // Returns whether it had not been, so that `pages_` may have changed.
  bool PrepareCaller();
  std::vector<Call> FindCalls(const Batch& batch, const Desk& desk);
  void Ask(std::span<const Call> calls, const Batch& batch, const Desk& desk);
  // No head or tail outlives this.
  void BoundTokens();
  void Run(const Batch& batch, const Desk& desk);
  // A known answer, which is not counted as used. One that has failed is cut.
  std::optional<Caller::Reply> Peek(const Digest& head, uint64_t key, const Asking& asking);
  // Returns a text as it is kept.
  std::string Keep(const Call& call, const Asking& asking, const Caller::Reply& reply);

  Engine& engine_;
  const Setup setup_;
  // Until the model is loaded, an estimate.
  int pages_;
  const Digest fingerprint_;
  KnownAnswers known_;
  KnownTexts known_texts_;
  uint64_t next_random_;
  // The tokens of recent texts.
  std::unordered_map<Digest, Frame, Digest::Hash> frames_;
  std::unordered_map<Digest, Head, Digest::Hash> heads_;
  std::unordered_map<uint64_t, Tokens> tails_;
  size_t remembered_tokens_ = 0;
  const std::unique_ptr<Caller> caller_;
  bool is_prepared_ = false;
};

}  // namespace spanwise
